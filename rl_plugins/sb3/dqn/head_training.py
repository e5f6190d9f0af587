"""Training a safety critic's head from an SB3 replay buffer."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch

from rl_plugins._util.batch import FlatBatch
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.learner.safety import LEARNING_RATE, SafetyLearner
from rl_plugins.modules import SafetyCritic
from rl_plugins.objectives import SafetyLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.sb3.dqn.gp_feeding import raw_tensors
from rl_plugins.sb3.dqn.safe_acting import next_mask

_BATCH_SIZE, _MOST_ACTIONS = 128, 2**17  # the latter in a whole batch
_MOST_INPUTS = 2**20  # numbers prepared at once
_ENOUGH_STEPS = 1000  # to retrain on, however many the head has seen


class HeadTraining:
    """The head's own optimizer and target, which are saved with the model, and its batches."""

    _learner: SafetyLearner | None = None

    def __init__(self, critic: SafetyCritic) -> None:
        assert critic.head is not None
        self.critic, self.head, self.target = critic, critic.head, deepcopy(critic.head).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.head.parameters(), LEARNING_RATE)
        prefer_fast_steps(self.optimizer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_learner"}

    def run(self, model: Any, n_updates: int) -> None:
        learner = self._current_learner(model)
        for batch in self._many_batches(model, n_updates):
            learner.update(batch)

    def retrain(self, model: Any) -> None:
        """After a change of ``cost_limit``, learn the new one from the replay buffer, or raise."""
        buffer = vars(model).get("replay_buffer")
        n_stored = 0 if buffer is None else buffer.size() * buffer.n_envs
        needed = max(min(int(self.critic.n_observed) // 2, model.buffer_size // 2, _ENOUGH_STEPS), 1)
        if n_stored < needed:
            raise ValueError(
                f"cost_limit is now {model.cost_limit}, but the safety head looks ahead for another limit. "
                f"Retraining it takes at least {needed} steps, and the replay buffer holds {n_stored}. Call "
                "load_replay_buffer() or start_from() first, or go back to the old cost_limit."
            )
        with torch.inference_mode(False), torch.enable_grad():  # predict() has turned gradients off
            self._current_learner(model).retrain(partial(next, self._many_batches(model, sys.maxsize)))

    def _current_learner(self, model: Any) -> SafetyLearner:
        if self._learner is None:
            loss = SafetyLoss(LiveNetwork(self.head, ["safety_input"], ["safety_value"], self.target))
            self._learner = SafetyLearner(self.critic, loss, self.optimizer)
        self._learner.compile, self.critic = model._update_mode(), model._critic
        return self._learner

    def _many_batches(self, model: Any, n: int) -> Iterator[FlatBatch]:
        costs = self.critic.costs
        n_actions = costs.require_action_bounds()
        size = min(_BATCH_SIZE, max(_MOST_ACTIONS // n_actions, 1))
        together = max(_MOST_INPUTS // (size * n_actions * costs.gp.input_dim), 1)
        for done in range(0, n, together):
            yield from self._batches(model, min(together, n - done), size)

    def _batches(self, model: Any, n: int, size: int) -> list[FlatBatch]:
        """Single steps, drawn uniformly. The GP is asked once about each, however often it is drawn."""
        buffer = model.replay_buffer
        rows, envs = buffer.uniform_slots(n * size)
        slots, places = np.unique(rows * buffer.n_envs + envs, return_inverse=True)
        index = np.divmod(slots, buffer.n_envs)
        observation, following = (
            raw_tensors(model, buffer.observations_at(*index, is_next), slots.shape)
            for is_next in (False, True)
        )
        action, cost = torch.from_numpy(buffer.actions[index]).long(), torch.from_numpy(buffer.costs[index])
        terminated = torch.from_numpy(buffer.dones[index] > buffer.timeouts[index])
        leaves = self.critic.loss_inputs(observation, following, cost)
        leaves |= {"action": action, ("next", "done"): terminated, ("next", "terminated"): terminated}
        if (mask := next_mask(model, following, *index)) is not None:
            leaves["next", "action_mask"] = mask
        return [
            FlatBatch({key: leaf.index_select(0, drawn) for key, leaf in leaves.items()}, (size,))
            for drawn in torch.from_numpy(places).split(size)
        ]
