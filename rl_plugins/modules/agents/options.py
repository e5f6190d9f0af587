"""Acting through options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_plugins.functional import continue_or_switch, log_prob_and_entropy, masked_argmax
from rl_plugins.functional.acting import epsilon_greedy, mask_logits
from rl_plugins.functional.option_critic import option_probabilities
from rl_plugins.functional.options import (
    ADVICE_KEYS,
    Advice,
    all_choices,
    anywhere,
    exploring_choice,
    forcing,
    interrupted,
    joined,
)
from rl_plugins.modules.agents.protocol import Agent, Decision, Layout, Mask, State


class OptionReport(NamedTuple):
    """What each option is worth and would do, at each of some observations.

    Attributes:
        value: ``[*, options]``, Q(s, ω).
        termination: ``[*, options]``, the probability of ending on arrival there.
        policy: ``[*, options, actions]``, each action's probability, or else the mean continuous action.
            It is zero where an option can neither start nor go on.
        initiation: ``[*, options]``, whether it may start there.
    """

    value: Any
    termination: Any
    policy: Any
    initiation: Any


@dataclass(unsafe_hash=True)
class OptionAgent(Agent):
    """Follows an option until it ends, then picks the next ε-greedily (call-and-return).

    Args:
        network: gives Q, β and the action logits or, for continuous actions, Q, β, the means and σ.
        with_log_prob: whether to add the column ``action_log_prob``. It is 0 under a given option.
        action_sizes: the number of choices in each part, if an action has several. It is then ``[*, parts]``.
        advised: whether ``network`` also gives the ``Advice`` of given options, whose Q follow the others'.
        forced: the option to run, whatever Q and β say.
    """

    network: Callable[[Any], Sequence[Any]]
    epsilon: Tensor
    with_log_prob: bool = False
    action_sizes: tuple[int, ...] | None = None
    advised: bool = False
    forced: Tensor | None = None

    @property
    def column_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        own = ("option", "option_switched", "option_epsilon", *["action_log_prob"] * self.with_log_prob)
        return own + ADVICE_KEYS * self.advised

    @property
    def traceable(self) -> bool:  # type: ignore[override]
        return not self.advised

    def state_layout(self) -> Layout:
        return {"previous_option": ((), torch.long)}

    def _heads(self, observation: Any, mask: Mask) -> tuple[Tensor, Tensor, Tensor, Any, Advice | None]:
        values, termination, logits, *rest = self.network(observation)
        advice = rest.pop() if self.advised else None
        return values, termination, mask_logits(logits, mask), rest[0] if rest else None, advice

    def report(self, observation: Any, mask: Mask = None) -> OptionReport:
        values, termination, logits, scale, advice = self._heads(observation, mask)
        policy = option_probabilities(logits, self.action_sizes) if scale is None else logits
        options = joined(anywhere(policy, termination), advice and advice.under(mask, self.action_sizes))
        return OptionReport(values, options.termination, options.policy, options.initiation)

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        values, termination, logits, scale, advice = self._heads(observation, mask)
        n_learned, sizes, successor, allowed = logits.shape[-2], self.action_sizes, None, None
        if advice is not None:
            if values.shape[-1] != (n := n_learned + advice.termination.shape[-1]):
                raise ValueError(
                    f"Q needs an output for each learned and given option: {n}, not {values.shape[-1]}."
                )
            given = advice.under(mask, sizes)
            given = given._replace(policy=(given.policy.log() if scale is None else given.policy).to(logits))
            logits, termination, allowed = joined(anywhere(logits, termination), given)
            if scale is not None:
                scale = torch.cat([scale, torch.zeros_like(given.policy)], -2)
        if self.forced is not None:
            termination, successor = forcing(self.forced, termination, allowed, state[0], is_first)
        elif allowed is not None and deterministic:
            yielding = interrupted(termination, values, allowed)[..., n_learned:]
            termination = torch.cat([termination[..., :n_learned], yielding], -1)
            successor = masked_argmax(values, allowed)
        elif allowed is not None:
            successor = epsilon_greedy(values, self.epsilon, allowed)
        action, option, switched = continue_or_switch(
            values,
            termination,
            logits,
            state[0],
            is_first,
            self.epsilon,
            deterministic,
            scale,
            sizes,
            successor,
        )
        columns = [option, switched, self.epsilon.expand_as(option) * (not deterministic)]
        if self.with_log_prob:
            log_prob = log_prob_and_entropy(logits, option, action, scale, sizes)[0]
            columns.append(torch.where(option < n_learned, log_prob, 0))
        return Decision(
            action, (option,), dict(zip(self.column_keys, [*columns, *(advice or ())], strict=True))
        )


@dataclass(unsafe_hash=True)
class OptionValueAgent(Agent):
    """Call-and-return over given options, discovered ones and then the actions, in that order.

    Args:
        network: gives Q over all three; the given options' ``Advice``; and the discovered options' own action
            values, ``[*, options, actions]``. Either of the last two may be None.
        epsilon: the chance of exploring where an option or an action is to be chosen.
        option_probability: the chance that exploring starts an option, and not an action.
        action_noise_probability: the chance of a random action within an option, if that is under ε.
        discovered_termination: the discovered options' β.
        forced: the option to run, whatever Q and β say.
    """

    network: Callable[[Any], Sequence[Any]]
    epsilon: Tensor
    option_probability: float
    action_noise_probability: float
    discovered_termination: float
    forced: Tensor | None = None
    traceable: bool = True
    column_keys = ("option", "option_switched")

    def state_layout(self) -> Layout:
        return {"previous_option": ((), torch.long)}

    def _choices(self, outputs: Any, mask: Mask) -> tuple[Tensor, Advice]:
        values, given, own_values = outputs
        n_options = sum(x.shape[-2] for x in (given and given.policy, own_values) if x is not None)
        actions = values[..., n_options:]
        return values, all_choices(given, own_values, self.discovered_termination, actions, mask)

    def report(self, observation: Any, mask: Mask = None) -> OptionReport:
        values, (policy, termination, allowed) = self._choices(self.network(observation), mask)
        n = values.shape[-1] - policy.shape[-1]
        return OptionReport(values[..., :n], termination[..., :n], policy[..., :n, :], allowed[..., :n])

    def act(
        self, observation: Any, state: State, is_first: Tensor, deterministic: bool = False, mask: Mask = None
    ) -> Decision:
        return self._decide(self.network(observation), state, is_first, deterministic, mask)

    def _decide(
        self, outputs: Any, state: State, is_first: Tensor, deterministic: bool, mask: Mask
    ) -> Decision:
        values, (policy, termination, allowed) = self._choices(outputs, mask)
        n_options, successor = values.shape[-1] - policy.shape[-1], masked_argmax(values, allowed)
        if self.forced is not None:
            termination, successor = forcing(self.forced, termination, allowed, state[0], is_first)
        elif deterministic:
            termination = interrupted(termination, values, allowed)
        else:
            other = exploring_choice(allowed, n_options, self.option_probability)
            successor = torch.where(happens(self.epsilon, successor), other, successor)
        action, option, switched = continue_or_switch(
            values, termination, policy.log(), state[0], is_first, 0.0, deterministic, successor=successor
        )
        if self.forced is None and not deterministic and n_options:
            slips = happens(self.epsilon.clamp(max=self.action_noise_probability), action)
            random = epsilon_greedy(values[..., n_options:], 1.0, mask)
            action = torch.where(slips & (option < n_options), random, action)
        return Decision(action, (option,), {"option": option, "option_switched": switched})


def happens(chance: float | Tensor, like: Tensor) -> Tensor:
    """True with that chance, for each entry of ``like``."""
    return torch.rand(like.shape, device=like.device) < chance
