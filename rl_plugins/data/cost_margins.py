"""The replay-buffer transform that feeds a safety critic and reads margins from it."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from rl_plugins._util.observations import ObservationKey, read_observation
from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.info_readers import may_be_filled_in
from rl_plugins.data.layout import is_n_step
from rl_plugins.data.next_states import next_observation
from rl_plugins.data.padding import real_steps
from rl_plugins.functional.tensors import require_shape

_SUSPICIOUS_ZEROS = 1000
_TRUST = " If the costs do not come from a Gymnasium info, pass trust_zeros=True."


def require_reported(n_zeros: int, costs: Tensor, key: NestedKey, advice: str = "") -> None:
    """Raise if ``costs``, after ``n_zeros`` like them, make 1,000 that could all stand for missing ones."""
    if n_zeros < _SUSPICIOUS_ZEROS <= n_zeros + costs.numel() and may_be_filled_in(costs):
        raise ValueError(
            f"The first {_SUSPICIOUS_ZEROS} values of {key!r} are all 0, which is what TorchRL fills in "
            "for a cost that is missing from info. Read it with "
            "env.set_info_dict_reader(rl_plugins.data.CostReader(key)), which tells the two apart."
            f"{advice} Nothing was stored."
        )


class CostMargins(Transform):
    """Teaches a ``SafetyCritic`` the costs of what is stored, and adds its margins to what is sampled.

    A sample gains what ``SafetyLoss`` reads, and ``("next", "safe_actions")``: the actions that a ``Shield``
    would allow there, for a value loss's ``action_mask_key``. The critic is saved with the buffer.

    Args:
        critic: a ``SafetyCritic``.
        cost_key: the step's cost, under ``next``.
        observation_key: one entry, or a list of those that make up an observation.
        action_mask_key: the valid actions, if the data have that entry.
        trust_zeros: take it as true if the first 1,000 costs are all 0. By default that is an error unless a
            ``CostReader`` read them, since TorchRL's own reader gives 0 for a cost that is missing.
    """

    @plain_arguments
    def __init__(
        self,
        critic: Any,
        *,
        cost_key: NestedKey = "cost",
        observation_key: ObservationKey = "observation",
        action_key: NestedKey = "action",
        action_mask_key: NestedKey = "action_mask",
        trust_zeros: bool = False,
    ) -> None:
        super().__init__()
        self.critic, self.cost_key = critic, ("next", cost_key)
        self.observation_key, self.action_key = observation_key, action_key
        self.action_mask_key, self.trust_zeros = action_mask_key, trust_zeros

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        cost, real = self._cost(tensordict), real_steps(tensordict)
        observation = read_observation(tensordict, self.observation_key)
        inputs = self.critic.costs.inputs(observation, tensordict[self.action_key], None, cost.shape)
        n_before, known = int(self.critic.n_observed), self.critic.costs
        if not self.trust_zeros and (not n_before or known.least == known.greatest == 0):
            require_reported(n_before, cost[real], self.cost_key, _TRUST)
        self.critic.observe(inputs[real], cost[real])
        return tensordict

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        cost, real = self._cost(tensordict), real_steps(tensordict)
        observation = read_observation(tensordict, self.observation_key)
        following = next_observation(tensordict, self.observation_key)
        mask = tensordict.get(("next", self.action_mask_key), None)
        verdict = self.critic(following, cost.shape, None if mask is None else mask.bool(), acting=False)
        tensordict.set(("next", "safe_actions"), verdict.allowed)
        if self.critic.head is not None:
            cost = torch.where(real, cost, 0)
            for key, value in self.critic.loss_inputs(observation, following, cost).items():
                tensordict.set(key, value)
        return tensordict

    def _cost(self, data: TensorDictBase) -> Tensor:
        if is_n_step(data):
            raise ValueError("CostMargins needs single steps: give it a buffer without NStep.")
        if (cost := data.get(self.cost_key, None)) is None:
            raise KeyError(
                f"{self.cost_key!r} is missing. To get a cost from a Gymnasium environment's info, give the "
                "GymEnv an info reader: env.set_info_dict_reader(rl_plugins.data.CostReader(key))."
            )
        require_shape(self.cost_key, cost, (*data.shape, 1), data.shape)
        return cost.reshape(data.shape).float()
