"""Acting through options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_plugins.functional import continue_or_switch, log_prob_and_entropy
from rl_plugins.functional.option_critic import mask_logits
from rl_plugins.modules.agents.protocol import Agent, Decision, Layout, Mask, State


@dataclass(unsafe_hash=True)
class OptionAgent(Agent):
    """Follows an option until it ends, then picks the next ε-greedily (call-and-return).

    Args:
        network: gives Q, β and the action logits or, for continuous actions, Q, β, the means and σ.
        with_log_prob: whether to add the column ``action_log_prob``.
        action_sizes: the number of choices in each part, if an action has several. It is then ``[*, parts]``.
    """

    network: Callable[[Any], Sequence[Tensor]]
    epsilon: Tensor
    with_log_prob: bool = False
    action_sizes: tuple[int, ...] | None = None

    @property
    def column_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("option", "option_switched", "option_epsilon", *["action_log_prob"] * self.with_log_prob)

    def state_layout(self) -> Layout:
        return {"previous_option": ((), torch.long)}

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        values, termination, logits, *gaussian = self.network(observation)
        logits, scale, sizes = mask_logits(logits, mask), gaussian[0] if gaussian else None, self.action_sizes
        action, option, switched = continue_or_switch(
            values, termination, logits, state[0], is_first, self.epsilon, deterministic, scale, sizes
        )
        columns = [option, switched, self.epsilon.expand_as(option) * (not deterministic)]
        if self.with_log_prob:
            columns.append(log_prob_and_entropy(logits, option, action, scale, sizes)[0])
        return Decision(action, (option,), dict(zip(self.column_keys, columns, strict=True)))
