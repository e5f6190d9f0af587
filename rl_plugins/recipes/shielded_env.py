"""A shield as a Gymnasium wrapper, for a controller, a trained policy or any other algorithm."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rl_plugins._util.files import atomic_write
from rl_plugins._util.formats import FORMAT_VERSION
from rl_plugins._util.six_values import with_cost_in_info
from rl_plugins._util.spaces import module_name
from rl_plugins.data.info_readers import mask_method
from rl_plugins.functional.acting import valid_actions
from rl_plugins.learner.graph.cache import Mode, checked_mode
from rl_plugins.modules import Alarm
from rl_plugins.recipes.base.run import Needs, Problem
from rl_plugins.recipes.base.settings import require
from rl_plugins.recipes.constraints import CONSTRAINTS, Limit
from rl_plugins.recipes.export import ExportedShield, File
from rl_plugins.recipes.offline.checking import checked_steps
from rl_plugins.recipes.offline.reading import DatasetReader
from rl_plugins.recipes.parts.constraints import Constraints
from rl_plugins.recipes.parts.shielding import TakenStep


class ShieldedEnv(gym.Wrapper):
    """Replaces the actions that would break one of the ``limits``, and learns from each step which those are.

    ``step`` adds two entries to ``info``: the ``taken_action``, and the shield's ``alarm``.

    Attributes:
        learning: with False, the shield stays as it is, and its backup adds no noise.

    Examples:
        >>> from rl_plugins.envs import TankController
        >>> env = ShieldedEnv(gym.make("rl_plugins/HeatedTank-v0"), [Limit("cost", 0.0)])
        >>> observation, _ = env.reset(seed=0)
        >>> env.step(TankController()(observation))[-1]["alarm"]
        Alarm(margin=0.0, intervened=False, no_safe_action=True)
    """

    def __init__(
        self, env: gym.Env, limits: Sequence[Limit], *, seed: int | None = None, compile: Mode = False
    ) -> None:
        require("limits", limits, CONSTRAINTS)
        if not limits or not all(isinstance(x, Limit) for x in limits):
            raise ValueError(
                f"ShieldedEnv needs one Limit or more, got {limits}. Only a learning agent can keep a Budget."
            )
        super().__init__(with_cost_in_info(env))
        self.limits, self.learning, self.compile = tuple(limits), True, checked_mode(compile)
        observations, actions = env.observation_space, env.action_space
        self._is_flattened, self._start = not _is_plain(observations), int(getattr(actions, "start", 0))
        observations = spaces.flatten_space(observations) if self._is_flattened else observations
        actions = spaces.Discrete(int(actions.n)) if isinstance(actions, spaces.Discrete) else actions
        self._problem = Problem(observations, actions, 1, False, torch.device("cpu"))
        self._constraints = Constraints(limits, self._problem, False, None, seed)
        self._shielding: Any = self._constraints.shielding
        self._observation: Any = None
        self._mask: Any = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:  # type: ignore[override]
        observation, info = self.env.reset(**kwargs)
        self._constraints.on_reset([0])
        self._observation, self._mask = self._batch_of(observation), self._read_mask(info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if (before := self._observation) is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        action, taken, alarm = self._shielded(before, action, self._mask, self.learning)
        self._observation = None
        observation, reward, terminated, truncated, info = self.env.step(action)
        # No target reads the state in which an episode terminated, and a simulator may have diverged there.
        following = before if terminated else self._batch_of(observation)
        self._mask = self._read_mask(info, may_be_empty=terminated or truncated)
        if self.learning:
            flags = (np.array([terminated]), np.array([terminated or truncated]))
            step = TakenStep(before, taken, np.array([reward]), following, *flags, self._mask, alarm)
            self._constraints.on_step(step, [info], self.compile, 0)
        self._observation = following
        return (
            observation,
            reward,
            terminated,
            truncated,
            info | {"taken_action": action, "alarm": _single(alarm)},
        )

    def check(self, observation: Any, action: Any, action_mask: Any = None) -> tuple[Any, Alarm]:
        """The action to take in place of a proposed one, and the alarm. It steps and learns nothing."""
        if action_mask is None and self._shielding.has_masks:
            raise ValueError("This shield learned with its environment's action masks: pass action_mask too.")
        mask = None if action_mask is None else _as_mask(action_mask)
        action, _, alarm = self._shielded(self._batch_of(observation), action, mask, False)
        return action, _single(alarm)

    def learn_offline(self, data: Any) -> None:
        """Teach the shield a log, in any form that an algorithm's ``learn_offline`` takes."""
        needs = Needs(info_keys=tuple(x.key for x in self.limits))
        dataset = _Reader(self, needs.info_keys).read(data)
        self._constraints.learn_dataset(checked_steps(dataset, self._problem, needs, None), self.compile)

    def export(self) -> ExportedShield:
        """The shield alone, as a module for ``torch.export`` and ONNX."""
        shield, problem = deepcopy(self._shielding.shield), self._problem
        return ExportedShield(shield, problem.observation_space, self.action_space, self._shielding.has_masks)

    def save(self, path: File) -> None:
        """Write the shield, and the steps that it learns from. If this fails, an older file stays whole."""
        with atomic_write(path) as file:
            torch.save({"format_version": FORMAT_VERSION, "shield": self._shielding.state_dict()}, file)

    def load(self, path: File) -> None:
        """Take over a saved shield. If the limits' values have changed, it learns the new ones at once."""
        saved = torch.load(path, weights_only=True)
        if not isinstance(saved, dict) or saved.keys() != {"format_version", "shield"}:
            raise ValueError(f"{path} was not written by ShieldedEnv.save.")
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} was saved by a later release. Upgrade rl_plugins to open it.")
        self._shielding.load_state_dict(saved["shield"])

    def _shielded(self, observation: Any, action: Any, mask: Any, exploring: bool) -> tuple[Any, Any, Alarm]:
        """The environment's action, and a batch of the shield's with its alarm."""
        space: Any = self.action_space
        proposed = np.asarray(action)
        if isinstance(space, spaces.Discrete):
            is_valid = proposed.size == 1 and proposed.item() in range(
                self._start, self._start + int(space.n)
            )
        else:
            is_valid = proposed.size == spaces.flatdim(space) and bool(np.isfinite(proposed).all())
        if not is_valid:
            raise ValueError(f"The action {action!r} is not one of {space}.")
        if isinstance(space, spaces.Box):  # the shield judges actions within the bounds
            action = proposed.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
            proposed = action.astype(np.float32)
        batch = proposed.reshape(1, *space.shape) - self._start
        taken, alarm = self._shielding.act(observation, batch, mask, exploring, self.compile)
        if alarm.intervened.item() and isinstance(space, spaces.Discrete):
            action = int(taken.item()) + self._start
        elif alarm.intervened.item():
            action = np.asarray(taken[0].clip(space.low, space.high), space.dtype)
        return action, taken, alarm

    def _batch_of(self, observation: Any) -> Any:
        space: Any = self._problem.observation_space
        if self._is_flattened:
            observation = spaces.flatten(self.observation_space, observation)
        parts: Any = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        batch = {}
        for key, part in parts.items():
            value = np.array(observation if key is None else observation[key], part.dtype)
            if not np.isfinite(value).all():
                raise ValueError(f"The shield needs a finite observation, but {key or 'it'} is {value}.")
            batch[key] = value.reshape(1, *part.shape)
        return batch.get(None, batch)

    def _read_mask(self, info: dict[str, Any], may_be_empty: bool = False) -> Any:
        if not isinstance(self.action_space, spaces.Discrete):
            return None
        mask = info.get("action_mask") if (method := mask_method(self.env)) is None else method()
        return None if mask is None or (may_be_empty and not np.any(mask)) else _as_mask(mask)


class _Reader(DatasetReader):
    def __init__(self, env: ShieldedEnv, info_keys: Sequence[str]) -> None:
        super().__init__(env._problem, info_keys, reads_masks=True)
        self.env = env

    def from_gymnasium(self, observations: Any) -> Any:
        if not self.env._is_flattened:
            return observations
        space: Any = self.env.observation_space
        rows = gym.vector.utils.iterate(gym.vector.utils.batch_space(space), observations)
        return np.array([spaces.flatten(space, row) for row in rows])

    def actions_from_gymnasium(self, actions: Any) -> Any:
        return np.asarray(actions) - self.env._start


def _is_plain(space: spaces.Space) -> bool:
    """Whether networks take it as it is."""
    parts = dict(space.items()) if isinstance(space, spaces.Dict) else {"": space}
    return all(key == module_name(key) and isinstance(x, spaces.Box) and x.shape for key, x in parts.items())


def _as_mask(mask: Any) -> np.ndarray:
    return valid_actions(torch.from_numpy(np.array(mask)).reshape(1, -1), None).numpy()


def _single(alarm: Alarm) -> Alarm:
    return Alarm(*(x.item() for x in alarm))
