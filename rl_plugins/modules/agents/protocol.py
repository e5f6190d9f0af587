"""What every agent offers to the two host libraries."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

State = tuple[Tensor, ...]
Mask = Tensor | None  # the valid actions, ``[*, actions]``; None allows all
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


class Decision(NamedTuple):
    """An action, the state for the next step, and by name whatever else the loss needs of this one."""

    action: Tensor
    state: State
    columns: dict[str, Tensor]


class Agent:
    """A way of acting, on tensors with any leading dimensions.

    What lasts an episode or a trial is ``state``: a tuple that is passed in and out, and never an attribute.
    An agent only refers to its networks and settings, so it is cheap to build one for each step.

    Attributes:
        column_keys: the names of the columns that ``act`` returns.
        traceable: whether ``act`` is tensor operations alone, and so can become a graph.
    """

    column_keys: tuple[str, ...] = ()
    traceable = True

    def state_layout(self) -> Layout:
        """The name of each part of the state, in order, with its shape and dtype in one environment."""
        return {}

    def initial_state(self, *shape: int, device: torch.device | str | None = None) -> State:
        """Zeros, for a batch of ``shape``. ``act`` sets anything else where ``is_first`` holds."""
        layout = self.state_layout().values()
        return tuple(torch.zeros((*shape, *own), dtype=dtype, device=device) for own, dtype in layout)

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        """Choose an action that ``mask`` allows. ``is_first`` marks the first step of an episode."""
        raise NotImplementedError

    def observe(self, state: State, transition: TensorDictBase) -> State:
        """The state after ``transition``, which is in TorchRL's layout. Most agents learn nothing from it."""
        return state

    @property
    def observes(self) -> bool:
        """Whether ``observe`` does anything. If not, a host need not build the transition."""
        return type(self).observe is not Agent.observe


def as_given(values: Any) -> Any:
    """The network of an agent whose observation is a network's output already."""
    return values
