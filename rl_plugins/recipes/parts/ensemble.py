"""An ensemble's network and its ways of acting, for the networks of either host."""

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import spaces
from torch import nn

from rl_plugins.functional.bounds import BOUNDS
from rl_plugins.learner.graph.internals import set_mode
from rl_plugins.modules.agents.values import EnsembleAgent
from rl_plugins.modules.units import IsImage, ObservationScale, has_three_dimensions
from rl_plugins.modules.values.ensemble import WithPrior, ensemble_head
from rl_plugins.modules.values.q_layout import ObservationLayout, QNetwork
from rl_plugins.modules.values.scales import Scales

MEMBER_RULES = ("member", "vote", "mean")
SAFE_RULES = ("safe", "shield")
# The bound whose heads act, under each rule of an ensemble that has three heads for each member.
BOUND_RULES = {"mean": "middle", "optimistic": "upper", "pessimistic": "lower"}
BOUND_RULES |= dict.fromkeys(SAFE_RULES, "middle")


def check_rule(rule: str, kappa: float, bounded: bool) -> None:
    known = tuple(BOUND_RULES) if bounded else MEMBER_RULES
    if rule not in known:
        raise ValueError(f"act must be one of {known}, got {rule!r}.")
    if kappa and (bounded or rule != "mean"):
        raise ValueError("kappa weighs the members' spread, and only BootstrappedDQN's act='mean' uses it.")


def ensemble_agent(q_net: nn.Module, rule: str, kappa: float, bounded: bool) -> EnsembleAgent:
    """How ``q_net``'s heads choose under ``rule``, among the actions that they are offered."""
    check_rule(rule, kappa, bounded)
    if bounded:
        return EnsembleAgent(q_net, True, "mean", bound=BOUND_RULES[rule])
    return EnsembleAgent(q_net, rule == "member", "mean" if rule == "mean" else "vote", kappa)


def default_hidden(bounded: bool, index_dim: int | None = None) -> tuple[int, ...]:
    """Members need hidden layers of their own to differ, even on top of a CNN."""
    return (64, 64) if bounded or index_dim else (50, 50)


def ensemble_network(
    layout: ObservationLayout,
    make_features: Callable[[], Any],
    hidden: Sequence[int],
    activation: type[nn.Module],
    *,
    n_members: int,
    bounded: bool,
    prior_scale: float | str,
    scales: Scales | None,
    input_scale: ObservationScale | None,
    noisy: bool,
    optimism: float = 1.0,
    **head_options: Any,
) -> WithPrior:
    """From an observation to ``[*, heads, actions]``. The priors have frozen features of their own.

    Args:
        bounded: whether each member has a lower, a middle and an upper head.
        input_scale: for an ensemble without priors, which has no ``scales``.
        **head_options: ``dueling``, ``index_input`` and ``index_dim``, for ``ensemble_head``.
    """

    def build(noisy: bool) -> nn.Module:
        def make_head(size: int) -> nn.Module:
            shape = (size, layout.n_outputs, n_members, hidden, activation)
            return ensemble_head(*shape, noisy=noisy, copies=len(BOUNDS) if bounded else 1, **head_options)

        return QNetwork(layout, make_features(), make_head, input_scale)

    return WithPrior(build(noisy), build(False) if prior_scale else None, prior_scale, scales, optimism)


def ensemble_scales(
    space: spaces.Space,
    layout: ObservationLayout,
    index_dim: int | None,
    is_image: IsImage | None = has_three_dimensions,
) -> Scales:
    """The units for ``prior_scale="auto"``. With no ``is_image``, only candidates are normalized."""
    key = layout.candidate_key
    candidates = {} if key is None else {key: (layout.candidate_dim,)}
    # A candidate's value must not depend on the others.
    shrinks_gaps = key is None and index_dim is None
    if is_image is None:
        return Scales(candidates, (key, layout.mask_key), shrinks_gaps)
    return Scales(space, (key, layout.mask_key), shrinks_gaps, is_image)


def set_ensemble_mode(q_net: nn.Module, mode: bool) -> None:
    """As ``q_net.train(mode)``, which is too slow to call twice for each update. Priors never train."""
    if q_net.training == mode:
        return
    if isinstance(q_net, WithPrior):
        set_mode(q_net.network, mode)
        vars(q_net)["training"] = mode
    else:
        q_net.train(mode)
