"""Training a safety critic's head from a replay buffer."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from rl_plugins._util.batch import FlatBatch
from rl_plugins.data.transitions import Transitions
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.learner.safety import LEARNING_RATE, SafetyLearner
from rl_plugins.modules import SafetyCritic
from rl_plugins.objectives import SafetyLoss
from rl_plugins.objectives.base.networks import LiveNetwork
from rl_plugins.recipes.base.networks import target_of
from rl_plugins.recipes.parts.gp_inputs import GPInputs

_BATCH_SIZE, _MOST_ACTIONS_IN_A_BATCH = 128, 2**17
_NUMBERS_AT_ONCE = 2**20
_ENOUGH_TO_RETRAIN = 1000  # steps, however many the head has seen


class HeadTraining:
    """The head's own ``optimizer`` and ``target``, and its batches."""

    _learner: SafetyLearner | None = None

    def __init__(self, critic: SafetyCritic) -> None:
        assert critic.head is not None
        self.critic, self.head, self.target = critic, critic.head, target_of(critic.head)
        self.optimizer = prefer_fast_steps(torch.optim.Adam(self.head.parameters(), LEARNING_RATE))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_learner"}

    def run(self, replay: Transitions, inputs: GPInputs, mode: Mode, n_updates: int) -> None:
        """Take ``n_updates``, each on a new sample."""
        learner = self._learner_in(mode)
        for batch in self._many_batches(replay, inputs, n_updates):
            learner.update(batch)

    def retrain(self, replay: Transitions, inputs: GPInputs, mode: Mode) -> None:
        """After a change of the limit, learn the new one from the replay buffer, or raise."""
        n_stored, capacity = replay.size() * replay.n_envs, replay.buffer_size * replay.n_envs
        needed = max(min(int(self.critic.n_observed) // 2, capacity // 2, _ENOUGH_TO_RETRAIN), 1)
        if n_stored < needed:
            raise ValueError(
                f"cost_limit is now {self.critic.costs.limit}, but the safety head looks ahead for another "
                f"limit. Retraining it takes at least {needed} steps, and the replay buffer holds "
                f"{n_stored}. Call load_replay_buffer() or learn_offline() first, or go back to the old "
                "cost_limit."
            )
        with torch.inference_mode(False), torch.enable_grad():  # acting has turned gradients off
            self._learner_in(mode).retrain(partial(next, self._many_batches(replay, inputs, sys.maxsize)))

    def _learner_in(self, mode: Mode) -> SafetyLearner:
        if self._learner is None:
            loss = SafetyLoss(LiveNetwork(self.head, ["safety_input"], ["safety_value"], self.target))
            self._learner = SafetyLearner(self.critic, loss, self.optimizer)
        self._learner.compile = mode
        return self._learner

    def _many_batches(self, replay: Transitions, inputs: GPInputs, n: int) -> Iterator[FlatBatch]:
        costs = self.critic.costs
        n_actions = costs.require_action_bounds()
        size = min(_BATCH_SIZE, max(_MOST_ACTIONS_IN_A_BATCH // n_actions, 1))
        together = max(_NUMBERS_AT_ONCE // (size * n_actions * costs.gp.input_dim), 1)
        for done in range(0, n, together):
            yield from self._batches(replay, inputs, min(together, n - done), size)

    def _batches(self, replay: Any, inputs: GPInputs, n: int, size: int) -> list[FlatBatch]:
        """Single steps, drawn uniformly. The GP is asked once about each, however often it is drawn."""
        drawn_rows, drawn_envs = replay.uniform_slots(n * size)
        slots, places = np.unique(drawn_rows * replay.n_envs + drawn_envs, return_inverse=True)
        rows, envs = index = np.divmod(slots, replay.n_envs)
        observation, following = (inputs.observations_at(replay, rows, envs, x) for x in (False, True))
        action, cost = inputs.tensor(replay.actions[index]).long(), inputs.tensor(replay.costs[index])
        terminated = inputs.tensor(replay.dones[index] > replay.timeouts[index])
        leaves = self.critic.loss_inputs(observation, following, cost)
        leaves |= {"action": action, ("next", "done"): terminated, ("next", "terminated"): terminated}
        if (mask := inputs.next_mask(replay, following, rows, envs)) is not None:
            leaves["next", "action_mask"] = mask
        return [
            FlatBatch({key: leaf.index_select(0, drawn) for key, leaf in leaves.items()}, (size,))
            for drawn in inputs.tensor(places).split(size)
        ]
