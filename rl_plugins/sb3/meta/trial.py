"""Several episodes on one task, in every environment of a ``VecEnv``: how models collect and adapt."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize
from tensordict import TensorDict, TensorDictBase

from rl_plugins._util.tensors import as_tensors
from rl_plugins.modules.agents.belief import TaskAgent
from rl_plugins.recipes.parts.episode_plan import EpisodePlan
from rl_plugins.sb3.common.env.normalization import original_observation, original_reward, with_finals
from rl_plugins.sb3.common.env.stepping import VecTrueSteps
from rl_plugins.sb3.meta.policy import TaskPolicy
from rl_plugins.sb3.meta.tasks import give_tasks

ENDLESS = "A trial is a number of episodes, so they must end: add gymnasium.wrappers.TimeLimit."
_LONGEST_EPISODE = 20_000


@dataclass(eq=False)
class Trial:
    """Resets each environment to its task, and keeps the agent's state from that one's own data.

    A ``VecEnv`` can only reset all its environments through its wrappers, so they change tasks together.
    One that has finished its episodes goes on until the others have.

    Args:
        make_agent: gives the agent, on the present networks and settings.
        sample_latent: whether z is drawn, or is the posterior's mean.
        store: is given an environment's index, a run of its transitions, and whether they are context.
        info_reward_key: an entry of ``info`` to keep as ``critic_reward``.
        may_change: whether the agent watches for a change of task, as it does when it is deployed.
        start: the belief to go on from, in place of the prior.

    Attributes:
        returns: of each environment's finished episodes.
        successes: of those too: 1, 0, or NaN where ``info`` did not say.
    """

    policy: TaskPolicy
    make_agent: Callable[[], TaskAgent]
    env: VecTrueSteps
    tasks: Sequence[Any]
    plan: EpisodePlan
    sample_latent: bool = True
    store: Callable[[int, TensorDictBase, bool], None] | None = None
    info_reward_key: str | None = None
    may_change: bool = False
    start: torch.Tensor | None = None

    def __post_init__(self) -> None:
        tasks, self.normalizer = self.tasks, unwrap_vec_normalize(self.env)
        self._reset()
        self._adapts_within_episodes = self.agent.adapts_within_episodes
        self.returns: list[list[float]] = [[] for _ in tasks]
        self.successes: list[list[float]] = [[] for _ in tasks]
        self._start = self.agent.beliefs.prior_belief() if self.start is None else self.start
        self.state = self._episode_state(self._start.repeat(len(tasks), 1))
        self._settled = [self._start] * len(tasks)  # the beliefs from before each context
        self._success = np.full(len(tasks), np.nan)
        self._running_return = np.zeros(len(tasks))
        self._pending: list[list[tuple[Any, ...]]] = [[] for _ in tasks]
        self._context: list[list[TensorDictBase]] = [[] for _ in tasks]

    def _reset(self) -> None:
        give_tasks(self.env, self.tasks)
        self._episode_steps = np.zeros(len(self.tasks), int)
        self._see(self.env.reset())

    def _see(self, observation: Any) -> None:
        self.observation = observation
        self._raw = original_observation(self.normalizer, observation)
        self.mask = self.env.action_masks() if self.env.has_masks else self.policy.action_mask(observation)

    def resume(self) -> None:
        """Go on after others may have used the environments. Unfinished episodes count as ended."""
        self.end_episodes(self._episode_steps > 0)
        self._reset()

    @property
    def n_episodes(self) -> int:
        """How many episodes every environment has finished."""
        return min(map(len, self.returns))

    @property
    def n_unfinished_steps(self) -> int:
        """How many steps ``flush`` would hand over."""
        return sum(map(len, self._pending))

    @property
    def agent(self) -> TaskAgent:
        """It acts on ``state``. Any z in that is drawn here, as soon as an episode has ended."""
        agent = self.make_agent().without_redraws()
        return agent if self.may_change else agent.for_one_task()

    @property
    def is_first(self) -> np.ndarray:
        return self._episode_steps == 0

    @torch.no_grad()
    def play(self, deterministic: bool) -> None:
        """Take one step."""
        observation = as_tensors(self.observation, self.policy.device)
        is_first = torch.as_tensor(self.is_first, device=self.policy.device)
        mask = None if self.mask is None else self.mask.to(self.policy.device)
        actions = self.agent.act(observation, self.state, is_first, deterministic, mask).action.cpu().numpy()
        self.record(actions, *self.env.step(self.policy.env_actions(actions)))

    def record(
        self, actions: np.ndarray, observation: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any
    ) -> None:
        """Keep a step: ``actions`` in the buffer's form, and what ``VecEnv.step`` returned."""
        normalizer, before = self.normalizer, self._raw
        masks: Any = [()] * len(infos)
        if self.env.has_masks and self.store is not None:
            masks = np.stack([self.mask, self.env.next_masks(dones, infos)], 1)  # type: ignore[list-item]
        rewards = original_reward(normalizer, rewards)
        if self._adapts_within_episodes:
            self._observe(actions, rewards, with_finals(observation, infos) if dones.any() else observation)
        self._see(observation)
        after = self._raw
        self._running_return += rewards
        self._episode_steps += 1
        if _LONGEST_EPISODE in self._episode_steps:
            warnings.warn(f"An episode has lasted {_LONGEST_EPISODE} steps. {ENDLESS}", stacklevel=2)
        for i, info in enumerate(infos):
            following = info["terminal_observation"] if dones[i] else _row(after, i)
            if dones[i] and normalizer is not None:
                following = normalizer.unnormalize_obs(following)
            terminated = dones[i] and not info.get("TimeLimit.truncated", False)
            self._note_success(i, info)
            paid = (rewards[i], self._critic_reward(info, rewards[i]))
            self._pending[i].append(
                (_row(before, i), actions[i], following, paid, (dones[i], terminated), masks[i])
            )
        self.end_episodes(dones)

    @torch.no_grad()
    def _observe(self, actions: np.ndarray, rewards: np.ndarray, following: Any) -> None:
        after = {"observation": following, "reward": rewards[:, None].astype(np.float32)}
        step = TensorDict({"observation": self.observation, "action": actions, "next": after}, [len(actions)])
        step = self.plan.with_context_marked(step, [len(finished) for finished in self.returns])
        self.state = self.agent.observe(self.state, step.clone())  # an extractor may work in place

    def _note_success(self, i: int, info: dict[str, Any]) -> None:
        """SB3 reads ``is_success`` at an episode's end, and Meta-World counts ``success`` at any step."""
        if "is_success" in info:
            self._success[i] = bool(info["is_success"])
        elif "success" in info:
            self._success[i] = np.fmax(self._success[i], bool(info["success"]))

    def end_episodes(self, dones: np.ndarray) -> None:
        """Hand over the episodes that ended, and make the state for the next."""
        for i in np.flatnonzero(dones).tolist():
            self._hand_over(i)
            self.returns[i].append(float(self._running_return[i]))
            self.successes[i].append(float(self._success[i]))
            self._running_return[i], self._episode_steps[i], self._success[i] = 0, 0, np.nan
            belief = self.belief(i) if self.plan.is_informed(len(self.returns[i])) else self._start
            for part, value in zip(self.state, self._episode_state(belief), strict=True):
                part[i] = value

    def flush(self) -> None:
        """Hand over the steps of unfinished episodes too."""
        for i in range(len(self._pending)):
            self._hand_over(i)

    @torch.no_grad()
    def belief(self, i: int) -> torch.Tensor:
        """From environment ``i``'s whole context, since the encoder may have trained in the meantime."""
        if not self._context[i]:
            return self._settled[i]
        context = normalize_observations(torch.cat(self._context[i]), self.normalizer)  # type: ignore[arg-type]
        belief = self.agent.belief_after(context, self._settled[i])
        if self.may_change:  # nothing trains then, and the test for a change takes its steps one by one
            self._settled[i], self._context[i] = belief, []
        return belief

    @torch.no_grad()
    def _episode_state(self, belief: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.agent.episode_state(belief, not self.sample_latent)

    def _critic_reward(self, info: dict[str, Any], reward: float) -> float:
        if (key := self.info_reward_key) is None:
            return reward
        if key not in info:
            raise KeyError(f"critic_reward_key is {key!r}, but info has only {sorted(info)}.")
        if not math.isfinite(value := float(info[key])):
            raise ValueError(f"The reward in info[{key!r}] is not finite: {value}.")
        return value

    def unfinished(self) -> list[tuple[int, TensorDictBase, bool]]:
        """What ``flush`` would give to ``store``."""
        return [(i, *self._pending_steps(i)) for i, pending in enumerate(self._pending) if pending]

    def _hand_over(self, i: int) -> None:
        if not self._pending[i]:
            return
        steps, is_context = self._pending_steps(i)
        self._pending[i] = []
        if is_context:
            self._context[i].append(steps)
        if self.store is not None:
            self.store(i, steps, is_context)

    def _pending_steps(self, i: int) -> tuple[TensorDictBase, bool]:
        before, actions, after, rewards, ends, masks = zip(*self._pending[i], strict=True)
        # A SubprocVecEnv, and any final observation, gives whichever dtype the environment did.
        is_normalized = self.normalizer is not None and self.normalizer.norm_obs
        space = (self.normalizer.venv if is_normalized else self.env).observation_space  # type: ignore[union-attr]
        paid, flags = torch.from_numpy(np.array(rewards, np.float32)), torch.from_numpy(np.array(ends, bool))
        following = {
            "observation": _stacked(after, space),
            "reward": paid[:, :1],
            "critic_reward": paid[:, 1:],
            "done": flags[:, :1],
            "terminated": flags[:, 1:],
        }
        steps = {"observation": _stacked(before, space), "action": _stacked(actions), "next": following}
        if len(masks[0]):
            steps["action_mask"], following["action_mask"] = _stacked(masks).unbind(1)
        return TensorDict(steps, [len(actions)]), self.plan.is_context(len(self.returns[i]))


def normalize_observations(steps: TensorDictBase, normalizer: VecNormalize | None) -> TensorDictBase:
    """``steps``, with observations as ``normalizer`` gives them now. Rewards stay as they were paid."""
    if normalizer is not None:
        steps = steps.clone(False)
        for key in ("observation", ("next", "observation")):
            steps[key] = normalizer.normalize_obs(steps[key].numpy())
    return steps


def _row(observation: Any, i: int) -> Any:
    if isinstance(observation, dict):
        return {key: part[i] for key, part in observation.items()}
    return observation[i]


def _stacked(items: Sequence[Any], space: Any = None) -> Any:
    if isinstance(items[0], dict):
        return {key: _stacked([item[key] for item in items], space[key]) for key in items[0]}
    array = np.array(items)
    if space is not None:  # undoing VecNormalize leaves whole numbers a little off
        array = (np.rint(array) if array.dtype.kind == "f" != space.dtype.kind else array).astype(space.dtype)
    # torch cannot index the wider unsigned types.
    is_wide = array.dtype == np.float64 or (array.dtype.kind == "u" and array.dtype != np.uint8)
    return torch.from_numpy(array.astype(np.float32) if is_wide else array)
