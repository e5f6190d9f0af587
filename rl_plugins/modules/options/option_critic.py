"""The Option-Critic network, and the module that acts with it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import TensorSpec

from rl_plugins._migrations.state_dicts import upgrade_option_critic, without_part
from rl_plugins.functional.options import ADVICE_KEYS
from rl_plugins.modules.agents.adapter import keys_named, set_next, sibling
from rl_plugins.modules.agents.options import OptionAgent
from rl_plugins.modules.agents.protocol import as_given
from rl_plugins.modules.options.actor import OptionActor
from rl_plugins.modules.options.option import (
    Frozen,
    Head,
    KeyedOutputs,
    Option,
    learned_policy,
    learned_termination,
)
from rl_plugins.modules.orthogonal import orthogonal_mlp
from rl_plugins.modules.units import ActionScale

HEAD_KEYS = ("option_value", "termination", "action_logits")
GAUSSIAN_HEAD_KEYS = ("option_value", "termination", "loc", "scale")
# Adam moves every parameter at about the same pace; this lets the gain cover decades in a few hundred steps.
_GAIN_SPEED = 10.0


class _ValueActivation(nn.Module):
    """ReLU, or tanh once weights that were trained with tanh have been loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.is_tanh = nn.Buffer(torch.tensor(False))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(self.is_tanh, x.tanh(), x.relu())


class OptionCriticHeads(nn.Module):
    """Maps features to Q(s, ·), β(s, ·) and each option's action logits, or its Gaussian's mean and σ.

    Q has its own hidden layers, so that the size of the returns cannot swamp the policies' gradient.
    It also has a learned gain. Without one, returns near 100 saturate those layers, Q goes flat, and the
    policies, left without a useful advantage, drift away from what they had learned.

    Without an ``activation``, the policies have tanh and Q has ReLU. With tanh, Q stays almost linear for
    thousands of updates and misses a peak, such as a set point, so the policies run past it.

    For an action of several parts, ``n_actions`` lists their sizes, and their logits lie end to end.
    Q has ``n_given`` more entries than β and the policies, for options that are given.
    """

    action_sizes: tuple[int, ...] | None = None
    n_given = 0

    def __init__(
        self,
        in_features: int,
        n_actions: int | Sequence[int],
        n_options: int = 4,
        hidden: Sequence[int] = (64, 64),
        activation: type[nn.Module] | None = None,
        continuous: bool = False,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        n_given: int = 0,
        action_scale: ActionScale | None = None,
    ) -> None:
        if not continuous and (log_std_init or state_dependent_std):
            raise ValueError("log_std_init and state_dependent_std need continuous actions.")
        if n_options < 1:
            raise ValueError(f"n_options must be at least 1, got {n_options}.")
        super().__init__()
        sizes = checked_sizes(n_actions)
        if torch.as_tensor(n_actions).ndim:
            if continuous:
                raise ValueError(f"A continuous action has one size, got n_actions={sizes}.")
            self.action_sizes = sizes
        self.n_options = n_options = int(n_options)
        self.n_actions = n_actions = sum(sizes)
        self.n_given = int(n_given)
        n_values = n_options + self.n_given
        self.critic = orthogonal_mlp(in_features, n_values, hidden, activation or _ValueActivation, 0.1)
        self.log_gain = nn.Parameter(torch.zeros(()))
        per_option = 1 + n_actions * (2 if state_dependent_std else 1)
        self.actor = orthogonal_mlp(in_features, n_options * per_option, hidden, activation or nn.Tanh, 0.01)
        self.state_dependent_std, self.action_scale = state_dependent_std, action_scale
        self.log_std = (
            nn.Parameter(torch.full((n_options, n_actions), float(log_std_init))) if continuous else None
        )
        self.out_keys = GAUSSIAN_HEAD_KEYS if continuous else HEAD_KEYS

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_part(state, "action_scale"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_option_critic(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, features: Tensor, critic_features: Tensor | None = None) -> tuple[Tensor, ...]:
        features = features.to(self.log_gain.dtype)
        critic_features = features if critic_features is None else critic_features
        actor = self.actor(features).unflatten(-1, (self.n_options, -1))
        values = self.critic(critic_features) * (_GAIN_SPEED * self.log_gain).exp()
        termination, policy = actor[..., 0].sigmoid(), actor[..., 1 : 1 + self.n_actions]
        if self.log_std is None:
            return values, termination, policy
        log_std = (
            self.log_std + actor[..., 1 + self.n_actions :] if self.state_dependent_std else self.log_std
        )
        gaussian = policy, log_std.exp().expand_as(policy)
        return (
            values,
            termination,
            *(gaussian if self.action_scale is None else self.action_scale.stretched(*gaussian)),
        )


def checked_sizes(sizes: Any) -> tuple[int, ...]:
    """One size or a row of them, as Python's integers."""
    given = torch.as_tensor(sizes)
    if given.ndim > 1 or given.is_floating_point() or not (given > 0).all():
        raise ValueError(f"The action's sizes must be one row of positive integers, got {sizes}.")
    return tuple(given.reshape(-1).tolist())


def fitting_sizes(network: nn.Module, sizes: tuple[int, ...] | None, infer: bool) -> tuple[int, ...] | None:
    """``sizes``, if ``network``'s heads were built for them. With ``infer``, None stands for the heads'."""
    for heads in network.modules():
        if isinstance(heads, OptionCriticHeads) and heads.action_sizes != sizes:
            if infer and sizes is None:
                return heads.action_sizes
            raise ValueError(
                f"The network was built for action sizes {heads.action_sizes or heads.n_actions}, but the "
                f"action has {f'sizes {sizes}' if sizes else 'one part'}. See its n_actions."
            )
    return sizes


def count_given(network: nn.Module, stated: int | None) -> int:
    """``stated``, or else the number of given options that ``network``'s heads were built for."""
    found = (heads.n_given for heads in network.modules() if isinstance(heads, OptionCriticHeads))
    return next(found, 0) if stated is None else stated


class OptionCriticNetwork(TensorDictModule):
    """Reads an observation and writes ``option_value``, ``termination`` and ``action_logits``.

    The outputs go into the same group as ``in_key``. ``encoder``, if given, maps the observation to
    ``in_features`` features that all heads share. For an action of several discrete parts, ``n_actions``
    lists their sizes, and their logits lie end to end.

    With ``continuous=True`` the action has ``n_actions`` dimensions, and ``loc`` and ``scale`` replace the
    logits. Each option's log σ starts at ``log_std_init``, and ignores the state unless
    ``state_dependent_std`` is set. With an ``action_scale``, both are in half the width of the bounds.

    Without an ``activation``, the policies have tanh and Q has ReLU.

    ``n_given`` is the number of options in the environment's ``GivenOptions``, whose values come last.

    See Bacon, Harb and Precup (2017), https://arxiv.org/abs/1609.05140.

    Examples:
        >>> from tensordict import TensorDict
        >>> network = OptionCriticNetwork(in_features=4, n_actions=2, n_options=3)
        >>> network(TensorDict(observation=torch.zeros(5, 4), batch_size=[5]))["action_logits"].shape
        torch.Size([5, 3, 2])
    """

    def __init__(
        self,
        in_features: int,
        n_actions: int | Sequence[int],
        n_options: int = 4,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: type[nn.Module] | None = None,
        encoder: nn.Module | None = None,
        in_key: NestedKey = "observation",
        continuous: bool = False,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        n_given: int = 0,
        action_scale: ActionScale | None = None,
    ) -> None:
        heads = OptionCriticHeads(
            in_features,
            n_actions,
            n_options,
            hidden,
            activation,
            continuous,
            log_std_init,
            state_dependent_std,
            n_given,
            action_scale,
        )
        module = heads if encoder is None else nn.Sequential(encoder, heads)
        super().__init__(module, [in_key], [sibling(in_key, name) for name in heads.out_keys])


class OptionCriticActor(OptionActor):
    """Follows an option until it ends, then picks the next ε-greedily (call-and-return).

    The option travels in the TensorDict: the environment needs an ``InitTracker`` and this module's
    ``make_tensordict_primer()``, which a ``Collector`` adds given ``auto_register_policy_transforms=True``.
    It writes the action, ``option``, ``option_switched``, ``option_epsilon`` and ``action_log_prob``.
    A continuous action is clipped to the spec's bounds, and the draw is kept as ``unclipped_action``.

    See Bacon, Harb and Precup (2017), https://arxiv.org/abs/1609.05140.

    Args:
        network: writes ``option_value``, ``termination`` and ``action_logits`` or, for a continuous spec,
            ``loc`` and ``scale``. What it writes under ``next``, such as a hidden state, is passed on.
        spec: the environment's action spec.
        eps_init: ε at the start. ``step`` moves it to ``eps_end`` over ``annealing_num_steps`` frames.
        action_key: where to write the action. The option's keys go into the same group.
        action_mask_key: the boolean mask of valid actions, laid out as one option's logits. By default,
            ``action_mask`` if it is there.
        agent_shape: dimensions beyond the environment's batch size, when agents share the policy. By
            default, those of the action's group.
        head_keys: where the network writes any head that it names otherwise: ``{"option_value": "q"}``.
        n_given: the number of given options. By default, what an ``OptionCriticNetwork`` was built for.

    Examples:
        >>> from torchrl.envs import GymEnv, InitTracker
        >>> env = GymEnv("CartPole-v1").append_transform(InitTracker())
        >>> actor = OptionCriticActor(OptionCriticNetwork(in_features=4, n_actions=2), env.action_spec)
        >>> env.append_transform(actor.make_tensordict_primer()).rollout(5, actor)["option"].shape
        torch.Size([5])
    """

    head_keys: Mapping[str, NestedKey] | None = None

    def __init__(
        self,
        network: TensorDictModuleBase,
        spec: TensorSpec,
        *,
        eps_init: float = 1.0,
        eps_end: float = 0.3,
        annealing_num_steps: int = 50_000,
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
        is_init_key: NestedKey = "is_init",
        agent_shape: Sequence[int] = (),
        head_keys: Mapping[str, NestedKey] | None = None,
        n_given: int | None = None,
    ) -> None:
        super().__init__(network, spec, action_key, action_mask_key, eps_init, eps_end, annealing_num_steps)
        self.head_keys = self._find_heads(head_keys or {})
        fitting_sizes(network, self.action_sizes, infer=False)
        self.is_init_key, self.agent_shape = is_init_key, tuple(agent_shape)
        self.n_given = count_given(network, n_given)
        self._declare_keys(
            *network.in_keys, *(sibling(action_key, name) for name in ADVICE_KEYS if self.n_given)
        )
        self.out_keys += self._carried_keys()

    def option(self, index: int) -> Option:
        """A frozen copy of a learned option. A continuous one takes its mean action."""
        counts = [heads.n_options for heads in self.network.modules() if isinstance(heads, OptionCriticHeads)]
        if index < 0 or any(index >= n for n in counts):
            raise IndexError(f"Option {index} is not one that this actor has learned.")
        source = Frozen(KeyedOutputs(self.network, list((self.head_keys or self._find_heads({})).values())))
        policy = Head(source, partial(learned_policy, index, self.action_sizes))
        return Option(policy, Head(source, partial(learned_termination, index)))

    def _agent(self) -> OptionAgent:
        return OptionAgent(as_given, self.epsilon, True, self.action_sizes, self.n_given > 0, self._forced())

    def _observation(self, data: TensorDictBase) -> list[Any]:
        output = self._outputs(self.network, data)
        for key in self._carried_keys():
            set_next(data, key[1:], output[key])
        heads = [output[key] for key in (self.head_keys or self._find_heads({})).values()]
        self._require_actions(heads[2].shape[-1])
        return heads if (advice := self._advice(data)) is None else [*heads, advice]

    def _carried_keys(self) -> list[NestedKey]:
        return [key for key in self.network.out_keys if not isinstance(key, str) and key[0] == "next"]

    def _find_heads(self, given: Mapping[str, NestedKey]) -> dict[str, NestedKey]:
        """The key of each head, in the order that the agent takes them."""
        names, written = GAUSSIAN_HEAD_KEYS if self.continuous else HEAD_KEYS, self.network.out_keys
        if unknown := set(given) - set(names):
            raise ValueError(f"head_keys takes {names} with this action spec, not {sorted(unknown)}.")
        heads = {}
        for name in names:
            own = given.get(name, sibling(self.action_key, name))
            found = [own] if own in written else [] if name in given else keys_named(written, name)
            if len(found) != 1:
                raise TypeError(
                    f"The network writes {written}, but this spec needs one {given.get(name, name)!r}. "
                    f"Build it with continuous={self.continuous}, or name its outputs in head_keys."
                )
            heads[name] = found[0]
        return heads
