"""What TorchRL does for every recipe: read a collector's batches, count steps and episodes, and evaluate."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.envs import EnvBase
from torchrl.trainers import Trainer

from rl_plugins._util.plain import plain_scalars
from rl_plugins.data.finite import require_finite
from rl_plugins.modules import Alarm
from rl_plugins.recipes.adapter.entries import Entries
from rl_plugins.recipes.adapter.infos import CostEntries, take_six_values
from rl_plugins.recipes.adapter.policy import (
    ALARM,
    DRAWN_ACTION,
    EPISODE,
    IS_DETERMINISTIC,
    PROPOSED_ACTION,
    RecipePolicy,
    StatefulRecipePolicy,
)
from rl_plugins.recipes.adapter.specs import inspect_env, require_torchrl_env
from rl_plugins.recipes.adapter.trainer import make_trainer, require_frames_left
from rl_plugins.recipes.base.run import Problem
from rl_plugins.recipes.base.settings import COUNT, require, value_at
from rl_plugins.recipes.offline.updates import OfflinePlan
from rl_plugins.recipes.parts.shielding import TakenStep

_LOGGED_EPISODES = 100


class Host:
    """Runs one recipe on a TorchRL environment. A subclass stores the steps, and asks for the updates."""

    buffer: Any = None
    left_out: tuple[str, ...] = ()  # entries of the observation spec that the networks do not read

    def __init__(
        self,
        env: EnvBase,
        recipe: Any,
        settings: Any,
        observation_keys: Sequence[NestedKey] | None,
        device: torch.device | str | None,
        seed: int | None,
        total_frames: int | None,
    ) -> None:
        require_torchrl_env(env)
        uses_masks, mask_part = (
            getattr(settings, "use_masking", False),
            getattr(settings, "action_mask_key", None),
        )
        self.costs = CostEntries(env, recipe.cost_keys(settings))
        left_out = (*self.left_out, *self.costs.from_info)
        self.entries = Entries(
            env, observation_keys, recipe.squashes_actions, uses_masks, mask_part, left_out
        )
        if not isinstance(actions := self.entries.action.space, recipe.action_spaces):
            names = " or ".join(kind.__name__ for kind in recipe.action_spaces)
            raise ValueError(f"{type(recipe).__name__} needs {names} actions, got {actions}.")
        if (seed := plain_scalars(seed)) is not None:
            torch.manual_seed(seed)
            np.random.seed(seed)
            env.set_seed(seed)
        has_masks, device = self.entries.mask_key is not None, torch.device(device or env.device or "cpu")
        self.problem = Problem(
            self.entries.observation_space, actions, env.batch_size.numel(), has_masks, device
        )
        self.env, self.recipe, self.total_frames = env, recipe, total_frames
        self.episodes: deque[tuple[float, int]] = deque(maxlen=_LOGGED_EPISODES)
        self._returns = self._lengths = np.zeros(0)
        self._is_env_lent = False
        self._latest: TensorDictBase | None = None

    # What a subclass defines

    def replay(self) -> Any:
        """What the recipe samples."""
        raise NotImplementedError

    def check_sizes(self) -> None:
        """Raise ``MemoryError`` for settings that cannot fit, before anything large is allocated."""

    def steps_per_batch(self) -> int:
        """How many steps of each environment the default collector takes between two weight updates."""
        raise NotImplementedError

    def learn(self, steps: TensorDictBase) -> None:
        """Store ``steps``, ``[time, env]``, ``advance`` for each, and take the updates that are due."""
        raise NotImplementedError

    def learn_offline(self, data: Any, plan: OfflinePlan, logger: Any) -> None:
        raise TypeError(
            f"{type(self.recipe).__name__} cannot learn offline. The DQN family, SAC and XQC can."
        )

    def finish(self) -> None:
        """Runs when a trainer stops."""

    def make_policy(self) -> RecipePolicy:
        kind = StatefulRecipePolicy if self.recipe.agent().state_layout() else RecipePolicy
        return kind(self.recipe, self.entries)

    # Learning

    def start(self) -> None:
        """Runs once the recipe has its networks."""
        self._follow_schedules()
        self.policy = self.make_policy().to(self.problem.device)

    def learn_from(self, batch: TensorDictBase) -> None:
        if self.total_frames is None:
            raise ValueError("Schedules need the length of training: pass total_frames to the recipe.")
        require("total_frames", self.total_frames, COUNT)
        steps = self.read(batch)
        self.learn(steps)
        self._latest = steps[-1]["next"].select("observation", "done").clone()
        self.policy.publish_progress()

    def read(self, batch: TensorDictBase) -> TensorDictBase:
        """A collector's batch as ``[time, env]`` steps on the CPU, with the agent's state and columns.

        ``is_init`` marks an episode's first step. ``is_cut`` marks a step that does not follow the one
        before it although no episode ended, as when batches come from several workers in turn.
        """
        if not isinstance(batch, TensorDictBase) or "next" not in batch:
            raise TypeError("learn_from takes a collector's batch: a TensorDict with the entry 'next'.")
        if (
            not (batch.ndim and batch.numel())
            or (batch.get(("collector", "mask"), torch.tensor(True)) == 0).any()
        ):
            raise ValueError("learn_from takes a collector's batch, [*environments, time], without padding.")
        batch = batch.reshape(-1, batch.shape[-1]).transpose(0, 1).cpu()
        batch.names = None
        steps, needs = self.entries.transitions(batch), self.recipe.needs()
        for key in (*self.policy.state_keys, *self.policy.column_keys):
            if key not in batch:
                raise KeyError(f"The batch has no {key!r}. Collect it with recipe.policy.")
            steps[key] = batch[key]
        for key in (*needs.info_keys, "reward_observed"):
            if (value := batch.get(("next", key), None)) is not None:
                steps["next", key] = value
            elif key != "reward_observed":
                raise KeyError(
                    f"The batch has no {('next', key)!r}. Give the environment an info reader for it."
                )
        if self.recipe.constraints is not None and (ids := batch.get(EPISODE, None)) is not None:
            steps["episode"] = ids
        if self.policy.has_budget:
            steps.update(batch.select(DRAWN_ACTION, IS_DETERMINISTIC, strict=False))
        if self.policy.shield is not None:
            steps.update(batch.select(ALARM, strict=False))
            steps["taken_action"], steps["action"] = (
                steps["action"],
                batch.get(PROPOSED_ACTION, steps["action"]),
            )
        self._check(steps, needs)
        self.costs.check(steps)
        self._set_n_envs(steps.shape[1])
        self._mark_starts(steps)
        return steps

    def _check(self, steps: TensorDictBase, needs: Any) -> None:
        following = steps["next"]
        observed = following.get("reward_observed", torch.tensor(True)).bool()
        if not observed.all() and needs.fills_rewards is not None:
            if not needs.fills_rewards:
                raise ValueError(
                    f"The batch marks rewards as not observed, and {type(self.recipe).__name__} would learn "
                    "them as real ones. Use GPBoundedDQN, which fills them in."
                )
            following["reward"] = following["reward"].where(observed.reshape(following["reward"].shape), 0)
        padded, mask = needs.padding
        for group in (steps, following) if padded is not None else ():
            is_real = group["observation", mask].bool().unsqueeze(-1)
            group["observation", padded] = group["observation", padded].where(is_real, 0)
        require_finite(steps)

    def _set_n_envs(self, n_envs: int) -> None:
        if n_envs != self.problem.n_envs and self.recipe.progress.steps:
            raise ValueError(
                f"Earlier batches had {self.problem.n_envs} environments, and this has {n_envs}."
            )
        if len(self._returns) != n_envs:
            self.problem.n_envs, self._returns, self._lengths = (
                n_envs,
                np.zeros(n_envs),
                np.zeros(n_envs, int),
            )

    def _mark_starts(self, steps: TensorDictBase) -> None:
        reached = steps["next"].select("observation", "done")
        first = reached[0] if self._latest is None else self._latest
        previous: Any = torch.cat([first.unsqueeze(0), reached[:-1]])
        ended, differs = previous["done"].squeeze(-1), torch.zeros(steps.shape, dtype=torch.bool)
        for key, part in steps.select("observation").items(True, True):
            differs |= (part != previous[key]).reshape(*steps.shape, -1).any(-1)
        if self._latest is None:
            ended[0], differs[0] = False, True
        steps["is_cut"], steps["is_init"] = differs & ~ended, differs | ended

    def infos_of(self, step: dict[str, Any]) -> list[dict[str, Any]]:
        """For one of ``read``'s steps as arrays, each environment's info as SB3 would have it."""
        following = step["next"]
        keys = [key for key in (*self.recipe.needs().info_keys, "reward_observed") if key in following]
        if several := [key for key in keys if following[key][0].size != 1]:
            raise ValueError(
                f"{several[0]!r} must be one number, but has the shape {following[several[0]].shape[1:]}."
            )
        timeouts = (following["done"] & ~following["terminated"])[:, 0]
        return [
            {"TimeLimit.truncated": timeout, **{key: following[key][env].item() for key in keys}}
            for env, timeout in enumerate(timeouts)
        ]

    def keep_constraints(self, step: dict[str, Any], infos: list[dict[str, Any]]) -> None:
        """Show any constraints such a step."""
        if (constraints := self.recipe.constraints) is None:
            return
        following, episodes = step["next"], step["episode"].tolist() if "episode" in step else None
        if episodes is None and step["is_cut"].any():
            constraints.on_reset(np.flatnonzero(step["is_cut"]).tolist())
        reward, terminated, done = (following[key][:, 0] for key in ("reward", "terminated", "done"))
        taken: Any = step.get("taken_action", step["action"])
        outcome = (reward, following["observation"], terminated, done, following.get("action_mask"))
        alarm = Alarm(**step[ALARM]) if ALARM in step else None
        whole = TakenStep(step["observation"], taken, *outcome, alarm, episodes, step.get(IS_DETERMINISTIC))
        self.recipe.keep_constraints(whole, infos)

    def advance(self, reward: np.ndarray, done: np.ndarray, is_init: np.ndarray) -> None:
        """Count one step of every environment."""
        progress = self.recipe.progress
        progress.steps += self.problem.n_envs
        progress.vector_steps += 1
        progress.remaining = max(1 - progress.steps / self.total_frames, 0.0)  # type: ignore[operator]
        self._follow_schedules()
        self._returns, self._lengths = self._returns * ~is_init + reward, self._lengths * ~is_init + 1
        self.episodes.extend(zip(self._returns[done].tolist(), self._lengths[done].tolist(), strict=True))

    def _follow_schedules(self) -> None:
        if (schedule := self.recipe.exploration_schedule()) is not None:
            self.recipe.progress.epsilon = schedule(self.recipe.progress.remaining)

    def set_learning_rates(self) -> None:
        recipe = self.recipe
        recipe.set_learning_rates(value_at(recipe.settings.learning_rate, recipe.progress.remaining))

    def logs(self) -> dict[str, float]:
        figures = self.recipe.logs() | {"train/n_updates": self.recipe.progress.updates}
        if self.episodes:
            figures["rollout/ep_rew_mean"], figures["rollout/ep_len_mean"] = np.mean(self.episodes, 0)
        return {name: float(value) for name, value in figures.items() if value is not None}

    def trainer(self, total_frames: int | None, collector: Any, logger: Any, **kwargs: Any) -> Trainer:
        if (
            total_frames := plain_scalars(self.total_frames if total_frames is None else total_frames)
        ) is None:
            raise ValueError("Pass total_frames, the length of training.")
        require("total_frames", total_frames, COUNT)
        require_frames_left(self.recipe, total_frames)
        self.total_frames = total_frames
        return make_trainer(self, total_frames, collector, logger, **kwargs)

    def lend_env(self, is_lent: bool) -> None:
        """Note whether a trainer is collecting from the recipe's environment."""
        self._is_env_lent = is_lent

    def prepare_evaluation(self, env: EnvBase) -> None:
        mask_key = self.entries.mask_key
        if not isinstance(env, EnvBase) or (
            mask_key is not None and mask_key not in env.full_observation_spec
        ):
            inspect_env(env, reads_masks=True)
        if self.recipe.cost_keys(self.recipe.settings):
            take_six_values(env)
        if self._is_env_lent and env is self.env:
            raise ValueError(
                "The trainer is in the middle of this environment's episodes. Evaluate on another."
            )

    # Evaluating

    @torch.no_grad()
    def evaluate(self, env: EnvBase, n_episodes: int) -> np.ndarray:
        """Each environment of a batch plays its share of the episodes, so short ones do not count more."""
        require("n_episodes", n_episodes, COUNT)
        n, policy, agent = env.batch_size.numel(), self.policy, self.recipe.agent()
        wanted, returns, so_far = (n_episodes + np.arange(n)) // n, [], np.zeros(n)
        data, state, is_first = (
            env.reset(),
            agent.initial_state(n),
            torch.ones(n, dtype=torch.bool),
        )
        while wanted.any():
            state, _ = policy.act(data, state, is_first, True)
            step, data = env.step_and_maybe_reset(data)
            if agent.observes:
                state = tuple(part.to(self.problem.device) for part in state)
                state = agent.observe(
                    state, self.entries.transitions(step.reshape(-1)).to(self.problem.device)
                )
            is_first = step["next", self.entries.done_key].reshape(n).cpu()
            so_far += step["next", self.entries.reward_key].reshape(n).numpy(force=True)
            counted = is_first.numpy() & (wanted > 0)
            returns += so_far[counted].tolist()
            wanted, so_far = wanted - counted, so_far * ~is_first.numpy()
        return np.array(returns)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        return {
            "n_envs": self.problem.n_envs,
            "episodes": [list(x) for x in self.episodes],
            "under_way": [self._returns.tolist(), self._lengths.tolist()],
            "latest": None if self._latest is None else self._latest.to_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The episodes that were under way go on, if the next batch starts where they stood."""
        self.problem.n_envs = n_envs = state["n_envs"]
        self._latest = state["latest"] and TensorDict(state["latest"], [n_envs]).cpu()
        self._returns, self._lengths = np.array(state["under_way"][0]), np.array(state["under_way"][1], int)
        self.episodes = deque(map(tuple, state["episodes"]), _LOGGED_EPISODES)
        self.policy.publish_progress()
