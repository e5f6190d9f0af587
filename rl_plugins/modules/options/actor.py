"""What the TorchRL policies over options share."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import TensorSpec

from rl_plugins.functional import anneal
from rl_plugins.functional.options import ADVICE_KEYS, Advice
from rl_plugins.modules.agents.adapter import StatefulAdapter, sibling
from rl_plugins.modules.agents.options import OptionReport


class OptionActor(StatefulAdapter):
    """A network, a schedule of ε, and any given options.

    Attributes:
        forced_option: assign an option's index to run it, whatever Q and β say, and None to stop.
    """

    forced_option: int | None = None
    n_given = 0

    def __init__(
        self,
        network: TensorDictModuleBase,
        spec: TensorSpec,
        action_key: NestedKey,
        action_mask_key: NestedKey | None,
        eps_init: float,
        eps_end: float,
        annealing_num_steps: int,
    ) -> None:
        if not (0 <= eps_init <= 1 and 0 <= eps_end <= 1 and annealing_num_steps > 0):
            raise ValueError("eps_init and eps_end must be in [0, 1], and annealing_num_steps positive.")
        super().__init__(spec, action_key, action_mask_key)
        self.network = network
        self.eps_init, self.eps_end, self.annealing_num_steps = eps_init, eps_end, annealing_num_steps
        device = next(network.parameters()).device
        self.epsilon = nn.Buffer(torch.tensor(float(eps_init), device=device))
        self.frames: Tensor = nn.Buffer(torch.tensor(0, device=device))

    def step(self, frames: int = 1) -> None:
        """Advance ε's schedule."""
        self.frames += frames
        self.epsilon.fill_(anneal(self.eps_init, self.eps_end, int(self.frames) / self.annealing_num_steps))

    @torch.no_grad()
    def inspect_options(self, data: TensorDictBase) -> OptionReport:
        """Each option's value, termination, policy and initiation at the observations in ``data``."""
        agent: Any = self._agent()
        return agent.report(self._observation(data.copy()), self._read_mask(data))

    def _forced(self) -> Tensor | None:
        index = self.forced_option
        return None if index is None else torch.tensor(index, device=self.epsilon.device)

    @staticmethod
    def _outputs(network: TensorDictModuleBase, data: TensorDictBase) -> TensorDictBase:
        return network(data.select(*network.in_keys, strict=False).clone(False))

    def _advice(self, data: TensorDictBase) -> Advice | None:
        parts = [data.get(sibling(self.action_key, name), None) for name in ADVICE_KEYS]
        if (found := 0 if parts[1] is None else parts[1].shape[-1]) != self.n_given:
            raise ValueError(
                f"The policy was built for n_given={self.n_given} options, but the observation has {found}. "
                "Append GivenOptions to the environment before building the policy."
            )
        return Advice(*parts) if found else None
