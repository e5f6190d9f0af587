"""The shield with a Gaussian process in it."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor

from rl_plugins._util.observations import count_observations
from rl_plugins._util.tensors import as_array, as_tensor, as_tensors
from rl_plugins.data.shield_steps import Columns
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import SafetyCritic
from rl_plugins.objectives.shield import SafetyHeadLoss
from rl_plugins.recipes.base.run import Problem
from rl_plugins.recipes.constraints import Limit
from rl_plugins.recipes.parts.shielding import COSTS, BatchRows, Shielding, TakenStep

_MOST_ACTIONS_IN_A_BATCH = 2**17
_ENOUGH_TO_RETRAIN = 1000  # steps, however many the head has seen


class GPShielding(Shielding):
    """A ``SafetyCritic`` judges, and the agent chooses among the actions that it allows.

    It trains the critic's head, if there is one. The GP learns from the replay buffer, as the reward's does.
    """

    def __init__(self, key: str, critic: SafetyCritic, problem: Problem, mask_part: str | None) -> None:
        shape = (problem.observation_space, problem.action_space, mask_part, critic.error.device)
        super().__init__([Limit(key, critic.costs.limit)], *shape)
        self.critic: Any = critic
        self.batch_size = min(
            self.batch_size, max(_MOST_ACTIONS_IN_A_BATCH // int(problem.action_space.n), 1)
        )
        if critic.head is not None:
            self.trains(critic.head, critic.head)

    def features(self, observation: Any) -> np.ndarray:
        """What the GP sees, which of an image is far less."""
        seen = as_tensors(deepcopy(observation), self.device)  # a user's feature map may work in place
        return as_array(self.critic.costs.summary(seen, torch.Size([count_observations(seen)])))

    def loss_inputs(self, steps: Columns) -> dict[NestedKey, Tensor]:
        batch = {key: as_tensor(x, self.device) for key, x in steps.items()}
        seen = (self.critic.costs.inputs_from(batch[key]) for key in ("observation", ("next", "observation")))
        found = self.critic.loss_inputs_at(*seen, batch.pop(COSTS).squeeze(-1))
        found["observation"] = found.pop("safety_input")
        found["next", "observation"] = found.pop(("next", "safety_input"))
        found["next", "margin"] = found["next", "margin"].squeeze(-1)
        return batch | found | {"action": batch["action"].squeeze(-1).long()}

    def make_loss(self) -> SafetyHeadLoss:
        return SafetyHeadLoss(self.critic.head, self.target)

    def adapt_reserve(self, outputs: dict[str, Tensor], rows: BatchRows) -> None:
        """It follows the head's error, which the steps before violations would overstate."""
        self.critic.note_errors(outputs["error"][rows.uniform])

    def logs(self) -> dict[str, float]:
        figures = {"reserve": float(self.critic.reserve), "error": float(self.critic.error)}
        return super().logs() | ({} if self.critic.head is None else figures)

    def set_limit(self, limit: float) -> None:
        """The head is then stale, until ``retrain`` or enough updates have taught it the new limit."""
        if self.limits[0] != np.float32(limit):
            self.limits[0] = limit
            if len(self.steps):
                self.on_new_limits()

    def retrain(self, buffer_size: int, mode: Mode) -> None:
        """Learn a new limit, or raise if even a replay buffer of ``buffer_size`` steps would teach more."""
        n_seen = int(self.critic.n_observed)
        if self.steps.n_added < (needed := max(min(n_seen // 2, buffer_size // 2, _ENOUGH_TO_RETRAIN), 1)):
            raise ValueError(
                f"cost_limit is now {self.critic.costs.limit}, but the safety head looks ahead for another "
                f"limit. Retraining it takes at least {needed} steps, and the shield holds "
                f"{self.steps.n_added}. Call load_replay_buffer() or learn_offline() first, or go back to "
                "the old cost_limit."
            )
        self.relearn(n_seen, mode)

    def adopt(self, replay: Any, mode: Mode) -> None:
        """Store the steps of a replay buffer that has over twice as many. An untrained head learns them."""
        if self.optimizer is None or replay.size() * replay.n_envs <= 2 * self.steps.n_added:
            return
        rows, envs = replay.newest_steps(replay.size() - (replay.optimize_memory_usage and replay.full))
        for start in range(0, len(rows), self.batch_size):
            at = rows[start : start + self.batch_size], envs[start : start + self.batch_size]
            before, after = (replay.observations_at(*at, following) for following in (False, True))
            mask = replay.next_action_masks[at] if "next_action_masks" in replay.columns else None
            ends = (replay.dones[at] > replay.timeouts[at], replay.dones[at] > 0)
            step = TakenStep(before, replay.actions[at], replay.rewards[at], after, *ends, mask)
            self.store(step._replace(episodes=at[1].tolist()), replay.costs[at][:, None])
        self.steps.cut(range(replay.n_envs))
        if self.critic.trained_limit.isnan():
            self.relearn(len(rows), mode)
