"""Learning the way to every state from the replay buffer, and noting which states pay."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.tensors import as_tensor, observation_tensors
from rl_plugins.data.transitions import Transitions
from rl_plugins.functional.goals import delay_loss
from rl_plugins.functional.tensors import pick
from rl_plugins.learner import Learner, TargetUpdate, UpdateResult
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules.options.goals import GOAL_GAMMA
from rl_plugins.modules.options.memory import Moves
from rl_plugins.objectives import GoalDQNLoss
from rl_plugins.objectives.base.networks import LiveNetwork

_BATCH_SIZE, _TAU = 256, 0.05
_LEARNING_RATE, _UPDATES_TO_SLOW = 1e-3, 2000  # the rate falls as 1 / √(1 + updates / this), across tasks
_HINDSIGHT_SHARE, _HINDSIGHT_STEPS, _LONGEST_HINDSIGHT = 0.5, 10, 40
_PAYING_SHARE = 0.2
_UNCLIPPED = 1e-4  # of a worth: a reward that no VecNormalize clips
_CHOICE_COST, _PAYMENTS_TO_HALVE = 0.1, 300
_STEPS_AT_ONCE = 1024
_STEPS_PER_VISIT = 50


class GoalLearning:
    """Trains ``networks.goals``, and keeps ``networks.goal_memory``. Both read the environment's own units.

    Args:
        state: the recipe's, for the counts that are saved.
        mask_key: the part of the observation that marks the valid actions, if any.
    """

    def __init__(self, networks: Any, state: Any, mask_key: str | None) -> None:
        self.networks, self.state, self.mask_key = networks, state, mask_key
        self.goals, self.memory = networks.goals, networks.goal_memory
        network, keys = self.goals.network, ["observation", "goal"]
        loss = GoalDQNLoss(LiveNetwork(network, keys, ["action_value"], networks.goals_target))
        loss.make_value_estimator(gamma=GOAL_GAMMA)
        self.optimizer = prefer_fast_steps(torch.optim.Adam(network.parameters()))
        self.learner = Learner(loss, self.optimizer, target_updater=TargetUpdate(loss, tau=_TAU))
        self.last_update: UpdateResult | None = None

    # Reading the buffer

    def states_at(self, replay: Transitions, rows: np.ndarray, envs: np.ndarray, following: bool) -> Tensor:
        seen = replay.observations_at(rows, envs, following)
        tensors = observation_tensors(seen, replay.observation_space, (-1,), "cpu")
        return self.goals.flatten(self.networks.option_observation(tensors, True))

    def mask_at(self, replay: Transitions, rows: np.ndarray, envs: np.ndarray, following: bool) -> Tensor:
        mask = np.ones((len(rows), self.goals.n_actions), bool)
        if (name := "next_action_masks" if following else "action_masks") in replay.columns:
            mask &= getattr(replay, name)[rows, envs]
        if self.mask_key is not None:
            mask &= replay.observations_at(rows, envs, following)[self.mask_key].astype(bool)
        return as_tensor(mask, self.goals.worth.device)

    def _moves_at(self, replay: Transitions, rows: np.ndarray, envs: np.ndarray) -> Moves:
        device, ends = self.goals.worth.device, (False, True)
        state, next_state = (self.states_at(replay, rows, envs, following) for following in ends)
        action = as_tensor(replay.actions[rows, envs].reshape(-1), device).long()
        terminated = as_tensor(replay.dones[rows, envs] > replay.timeouts[rows, envs], device)
        masks = (self.mask_at(replay, rows, envs, following) for following in ends)
        return Moves(state, action, next_state, terminated, *masks)

    # Remembering

    @torch.no_grad()
    def remember(self, replay: Transitions, gamma: float, unit: Tensor) -> int:
        """Take in the buffer's new steps, and return how many there were. ``unit`` is that of the values."""
        new = replay.read_new_steps()
        rows, envs = new if self.memory.visits.any() else replay.newest_steps(replay.size())
        for start in range(0, len(rows), _STEPS_AT_ONCE):
            index = rows[start : start + _STEPS_AT_ONCE], envs[start : start + _STEPS_AT_ONCE]
            self._note_steps(self._moves_at(replay, *index), torch.tensor(replay.rewards[index]), gamma)
        self.goals.gamma.fill_(gamma)
        if self.goals.worth.any():
            self._plan(replay, gamma, unit)
        return len(rows)

    def _plan(self, replay: Transitions, gamma: float, unit: Tensor) -> None:
        goals, memory = self.goals, self.memory
        probe = _UNCLIPPED * float(best := goals.worth.amax())
        goals.value_scale.copy_(float(replay.as_sampled(np.array([probe]))[0]) / probe / unit)
        share = _CHOICE_COST * 0.5 ** (self.state.n_paid / _PAYMENTS_TO_HALVE)
        goals.choice_cost.copy_(share * best * goals.value_scale)
        penalties = (memory.usual_reward() - memory.rewards).clamp(min=0) * (memory.visits >= 1)
        for i in goals.worth.nonzero()[:, 0]:
            delay = goals.worth[i] * delay_loss(gamma)
            goals.routes[i] = memory.paying_route(goals.paying[i], gamma, penalties / delay)

    def note_trips(self, goal: Tensor) -> None:
        """Heading for a state slowly counts as visiting it, so the search gives up one it cannot reach."""
        self.memory.visits[goal[goal > 0].to(self.memory.visits.device) - 1] += 1 / _STEPS_PER_VISIT

    def _note_steps(self, moves: Moves, rewards: Tensor, gamma: float) -> None:
        """Only payments near the best count, and the count restarts at a far better one."""
        goals, scale = self.goals, self.goals.scale
        scale.measure(moves.next_state if scale.count else torch.cat([moves.state, moves.next_state]))
        self.memory.add(moves, goals.weights, rewards)
        worths = self.memory.worths(rewards.to(goals.worth), moves.action, moves.terminated, gamma)
        rows = pick(self.memory.index(moves.state), moves.action).tolist()
        for row, next_state, worth in zip(rows, moves.next_state, worths.tolist(), strict=True):
            is_known = row >= 0 and goals.is_paying(next_state).any()
            if is_known and self.memory.unpaid_arrivals(next_state, gamma)[row]:
                continue  # this says nothing of what the paying action earns
            best = float(goals.worth.amax())
            self.state.n_paid = 1 if worth > 2 * best else self.state.n_paid + (worth > best / 2)
            goals.note_arrival(next_state, worth)

    # Training

    def update(self, replay: Transitions, n_updates: int, mode: Mode) -> None:
        self.learner.compile = mode
        self.optimizer.param_groups[0]["lr"] = (
            _LEARNING_RATE * (1 + int(self.goals.n_updates) / _UPDATES_TO_SLOW) ** -0.5
        )
        for _ in range(n_updates):
            self.last_update = self.learner.update(self._batch(replay))
        self.goals.n_updates += n_updates

    @torch.no_grad()
    def _batch(self, replay: Transitions) -> FlatBatch:
        """Half of the steps come from the memory, which has the rare ones and those of earlier tasks."""
        goals, memory, n = self.goals, self.memory, _BATCH_SIZE // 2
        rows, envs = replay.uniform_slots(n)
        kept = memory.rows(memory.uniform_rows(n))
        moves = Moves(*map(torch.cat, zip(self._moves_at(replay, rows, envs), kept, strict=True)))
        goal = memory.next_state[memory.uniform_rows(2 * n)]
        if goals.worth.any():
            k = int(_PAYING_SHARE * n)
            goal[n - k : n + k] = goals.paying[torch.multinomial((goals.worth > 0).float(), 2 * k, True)]
        k = int(_HINDSIGHT_SHARE * n)
        later = replay.later_rows(rows[:k], envs[:k], _hindsight_steps(k))
        goal[:k] = self.states_at(replay, later, envs[:k], True)
        k = n // _HINDSIGHT_STEPS
        goal[-k:] = kept.next_state[-k:]
        leaves: dict[Any, Tensor] = {
            "observation": goals.scale(moves.state),
            "goal": goals.scale(goal),
            "action": moves.action,
            "action_mask": moves.mask,
            ("next", "observation"): goals.scale(moves.next_state),
            ("next", "action_mask"): moves.next_mask,
            ("next", "terminated"): moves.terminated.unsqueeze(-1),
            ("next", "done"): moves.terminated.unsqueeze(-1),
        }
        return FlatBatch(leaves, (2 * n,))

    def logs(self) -> dict[str, float]:
        figures = {"remembered": self.memory.size, "paying": int((self.goals.worth > 0).sum())}
        loss = {} if self.last_update is None else {"loss": self.last_update.loss}
        return {f"goals/{name}": value for name, value in (figures | loss).items()}


def _hindsight_steps(n: int) -> np.ndarray:
    return np.random.geometric(1 / _HINDSIGHT_STEPS, n).clip(max=_LONGEST_HINDSIGHT) - 1
