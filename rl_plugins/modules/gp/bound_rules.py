"""Acting on Q's lower, middle and upper heads."""

from operator import itemgetter
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import TensorSpec

from rl_plugins._util.observations import ObservationKey, as_keys, read_observation
from rl_plugins.functional.bounds import BOUNDS, DEFAULT_BETA, require_beta, select_bound
from rl_plugins.modules.agents.adapter import sibling
from rl_plugins.modules.agents.protocol import Agent
from rl_plugins.modules.agents.values import EnsembleAgent, SafeAgent
from rl_plugins.modules.gp.reward_model import RewardModel
from rl_plugins.modules.values.acting_rules import EnsembleRule


class SelectBound(TensorDictModuleBase):
    """Keeps one bound's heads of ``[*, 3 * members, actions]`` values, for an ensemble rule to act on."""

    def __init__(self, bound: str = "middle", action_value_key: NestedKey = "action_value") -> None:
        if bound not in BOUNDS:
            raise ValueError(f"bound must be one of {BOUNDS}, got {bound!r}.")
        super().__init__()
        self.bound = bound
        self.in_keys = [action_value_key]
        self.out_keys = [action_value_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(self.out_keys[0], select_bound(tensordict[self.in_keys[0]], self.bound))


class SafeAction(EnsembleRule):
    """Keeps to actions whose lower reward bound reaches ``threshold``; if none does, takes the highest.

    Among the safe actions it explores the widest reward interval with probability ``epsilon``, a buffer.
    Otherwise, and in evaluation, it takes the best mean value. Put ``SelectBound`` before it.
    It writes the number of safe actions as ``n_safe``.

    Args:
        probe: where the safe actions have little left to teach, explore one that is safe at half of ``beta``.
            That takes a known risk. Without it, the safe set can stop growing for good.
    """

    def __init__(
        self,
        spec: TensorSpec,
        model: RewardModel,
        threshold: float,
        *,
        beta: float = DEFAULT_BETA,
        epsilon: float = 1.0,
        probe: bool = False,
        observation_key: ObservationKey = "observation",
        **keys: Any,
    ) -> None:
        if not 0 <= epsilon <= 1:
            raise ValueError(f"epsilon must be in [0, 1], got {epsilon}.")
        super().__init__(spec, **keys)
        self._require_actions(model.require_action_bounds())
        self.model = model
        self.threshold, self.probe = threshold, probe
        self.beta = require_beta(beta)
        self.observation_key = observation_key
        self.epsilon = nn.Buffer(torch.tensor(float(epsilon)))
        self.in_keys = list(dict.fromkeys([*self.in_keys, *as_keys(observation_key)]))
        self.out_keys = [*self.out_keys, sibling(self.action_key, "n_safe")]

    def _agent(self) -> Agent:
        values = EnsembleAgent(itemgetter(0), False, "mean")
        return SafeAgent(values, self._reward_bounds, self.threshold, self.epsilon, self.probe)

    def _observation(self, data: TensorDictBase) -> Any:
        return super()._observation(data), read_observation(data, self.observation_key)

    def _reward_bounds(self, observed: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
        return self.model.action_bounds(observed[1], self.beta, shape)
