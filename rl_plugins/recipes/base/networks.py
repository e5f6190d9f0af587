"""The module that holds a recipe's networks under TorchRL. Under SB3, the policy holds them."""

from copy import deepcopy
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rl_plugins._migrations.state_dicts import keep_what_a_partial_load_lacks
from rl_plugins.learner.graph.internals import set_mode


class Networks(nn.Module):
    """Networks by name, and their ``optimizer``. Those whose names end in ``_target`` never train."""

    optimizer: Optimizer

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a collector's worker gets, only acts."""
        return {name: value for name, value in super().__getstate__().items() if name != "optimizer"}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        keep_what_a_partial_load_lacks(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def set_training_mode(self, mode: bool) -> None:
        if self.training != mode:
            for name, network in self.named_children():
                set_mode(network, mode and not name.endswith("_target"))
            vars(self)["training"] = mode


def target_of(network: nn.Module) -> nn.Module:
    return deepcopy(network).requires_grad_(False).eval()
