"""SB3's side of a recipe's constraints: from a ``VecEnv``'s steps to what the shield and the prices read."""

import time
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from rl_plugins._util.six_values import with_cost_in_info
from rl_plugins._util.tensors import as_array, as_tensor
from rl_plugins.modules import Alarm
from rl_plugins.recipes.parts.shielding import TakenStep
from rl_plugins.sb3.common.env.normalization import (
    observation_normalizers,
    original_observation,
    original_reward,
    with_finals,
)
from rl_plugins.sb3.common.io.statistics import normalization_statistics, unnormalized
from rl_plugins.sb3.common.policy import clip_actions, mask_for


class ConstrainedStep:
    """One step of ``learn``. It is made before the environments step, and holds the ``actions`` for them.

    Args:
        actions: those that the agent drew, from its ``state``.

    Attributes:
        proposed: the same, but for the environments that are in a budget's ``deterministic`` episode.
    """

    def __init__(self, model: Any, actions: np.ndarray, state: Any) -> None:
        constraints = model._constraints
        self.model, self.shielding, self.prices = model, constraints.shielding, constraints.prices
        self.deterministic = self.prices and self.prices.deterministic_envs(len(actions))
        if self.deterministic is not None:
            actions = _where(
                self.deterministic, model._deterministic_actions(state).reshape(actions.shape), actions
            )
        self.actions = self.proposed = self.taken = actions
        self.observation = self.alarm = None
        if self.shielding is not None:
            self.observation = original_observation(model._vec_normalize_env, model._last_obs)
        if constraints.shield is not None:
            self.actions, self.taken, self.alarm = shielded(
                model, self.observation, actions, model._present_mask(), exploring=True
            )

    def to_replay(self, drawn: np.ndarray) -> np.ndarray:
        """The proposed actions for a replay buffer, given the ``drawn`` ones in its form."""
        if self.deterministic is None:
            return drawn
        squashes, proposed = self.model.recipe.squashes_actions, self.proposed
        return _where(
            self.deterministic, self.model.policy.scale_action(proposed) if squashes else proposed, drawn
        )

    def finish(self, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> None:
        """Have the constraints learn what came of the step."""
        model, normalizer = self.model, self.model._vec_normalize_env
        following: Any = None
        terminated, next_mask = dones, None
        if self.shielding is not None:
            following = original_observation(normalizer, new_obs)
            if any(dones.tolist()):
                terminated = dones & ~np.array([info.get("TimeLimit.truncated", False) for info in infos])
                following = with_finals(following, infos, normalizer)
            if model._masks_from_env:
                next_mask = model._checked_env.next_masks(dones, infos).numpy()
        outcome = (original_reward(normalizer, rewards), following, terminated, dones, next_mask, self.alarm)
        step = TakenStep(self.observation, self.taken, *outcome, None, self.deterministic)  # type: ignore[arg-type]
        start = time.perf_counter()
        model.recipe.keep_constraints(step, infos)
        model._seconds["optimizing"] += time.perf_counter() - start


def _where(envs: np.ndarray, chosen: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(envs.reshape(-1, *[1] * (others.ndim - 1)), chosen, others)


def shielded(
    model: Any, observation: Any, actions: np.ndarray, mask: Any, exploring: bool
) -> tuple[np.ndarray, Any, Alarm]:
    """For a batch of proposed actions: those to take, the same in the agent's form, and the alarm."""
    policy, squashes = model.policy, model.recipe.squashes_actions
    proposed = policy.scale_action(actions) if squashes else actions
    mode = model.compile if exploring else False
    taken, alarm = model._constraints.shielding.act(observation, proposed, mask, exploring, mode)
    if any(alarm.intervened.tolist()):
        others = clip_actions(policy.unscale_action(taken) if squashes else taken, model.action_space)
        actions = _where(alarm.intervened, others, actions)
    return actions, taken, alarm


def alarmed(model: Any, observation: Any, actions: np.ndarray, action_masks: Any) -> tuple[np.ndarray, Alarm]:
    """For ``predict``: the actions to take, and the alarm. Both are single if ``observation`` is."""
    tensors, is_batch = model.policy.obs_to_tensor(observation)
    raw, mask = true_observation(model, tensors), mask_for(model.policy, tensors, action_masks)
    actions = actions if is_batch else actions[None]
    if model._constraints is not None and model._constraints.shield is not None:
        actions, _, alarm = shielded(model, raw, actions, mask, exploring=False)
    else:
        with torch.no_grad():
            found = model.recipe.agent_alarm(tensors, raw, mask, as_tensor(actions, model.device))
        alarm = Alarm(*map(as_array, found))
    return (actions, alarm) if is_batch else (actions.squeeze(0), Alarm(*(x.item() for x in alarm)))


def priced_rewards(model: Any, rewards: np.ndarray, infos: Any) -> np.ndarray:
    """A step's ``rewards`` less its priced costs. Prices are in the units from before ``VecNormalize``."""
    normalizer = model._vec_normalize_env
    if (priced := model._constraints.priced(given := original_reward(normalizer, rewards), infos)) is given:
        return rewards
    return priced if normalizer is None else normalizer.normalize_reward(priced).astype(np.float32)


def true_observation(model: Any, tensors: Any) -> Any:
    """A batch of the policy's tensors, as arrays from before ``VecNormalize``. Raises if one was clipped."""
    parts: Any = tensors if isinstance(tensors, dict) else {None: tensors}
    raw = {key: as_array(part) for key, part in parts.items()}
    source = next(iter(observation_normalizers(model._served_env())), None)  # it keeps its latest raw batch
    if (normalizer := source or model.get_normalizer()) is not None:
        raw, lost = unnormalized(raw, normalization_statistics(normalizer, model.observation_space), source)
        if lost:
            raise ValueError(
                f"VecNormalize has clipped this observation at clip_obs={normalizer.clip_obs}, so the model "
                "cannot know how extreme it is. Call predict() within `with model.masks_from(env):`, which "
                "reads the true one from env; or act through model.export(), which takes raw ones; or raise "
                "clip_obs."
            )
    elif model._normalizes_observations:
        raise ValueError("This model trained on normalized observations: load it with its VecNormalize env.")
    return raw.get(None, raw)


def take_six_values(env: Any) -> None:
    """Let the environments of this process step as Safety-Gymnasium's do, which ``Monitor`` cannot."""
    if isinstance(inner := env.unwrapped, DummyVecEnv):
        inner.envs[:] = [with_cost_in_info(member, Monitor) for member in inner.envs]
