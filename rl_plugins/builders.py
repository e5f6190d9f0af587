"""Default networks for TorchRL, sized from an environment's specs.

Each builder returns the policy for the collector, and then what the loss takes. The networks read the entry
``observation``: a vector, an array (which is flattened) or an index. ``build_dqn``, ``build_sac`` and
``build_actor_critic`` also take images of bytes and, where there is no such entry, all that is observed.

Discrete actions follow the mask of the environment's ``ActionMask``, or else its entry ``action_mask``. A
``GymWrapper`` that a builder is given copies observations from then on, so its environment may reuse them.
If it reads ``cost`` or ``reward_observed`` from ``info``, it does so by the readers in ``rl_plugins.data``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from tensordict import NestedKey
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import (
    MLP,
    EGreedyModule,
    IndependentNormal,
    MaskedCategorical,
    MaskedOneHotCategorical,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

from rl_plugins import modules
from rl_plugins._util.plain import plain_arguments
from rl_plugins.functional.acting import valid_actions
from rl_plugins.functional.laplacian import representation_size
from rl_plugins.modules.actor_critic import ACTOR_GAIN
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.meta.context_encoders import LATENT_DIM
from rl_plugins.modules.orthogonal import orthogonal, orthogonal_mlp
from rl_plugins.recipes import DQN
from rl_plugins.recipes.adapter.entries import Entry, part_name
from rl_plugins.recipes.adapter.specs import Specs, read_specs
from rl_plugins.recipes.base.ensemble import EnsembleSettings
from rl_plugins.recipes.gp_bounded_dqn import GP_INTERVAL
from rl_plugins.recipes.parts.ensemble import default_hidden
from rl_plugins.recipes.parts.meta_networks import HIDDEN
from rl_plugins.recipes.pearl import PEARL, PEARLSettings
from rl_plugins.recipes.sac import NET_ARCH
from rl_plugins.recipes.varibad import VariBADSettings

__all__ = [
    "build_actor_critic",
    "build_dqn",
    "build_ensemble",
    "build_gp_bounded",
    "build_option_critic",
    "build_option_dqn",
    "build_pearl",
    "build_sac",
    "build_varibad",
]

_BOUNDED_HIDDEN = default_hidden(bounded=True)


@plain_arguments
def build_option_critic(
    env: EnvBase, n_options: int = 4, *, annealing_num_steps: int = 50_000, **network_kwargs: Any
) -> tuple[modules.OptionCriticActor, TensorDictModule]:
    """The actor, and the network for ``OptionCriticLoss`` or ``ProximalOptionCriticLoss``.

    This builder also takes ``MultiDiscrete`` actions. Their mask holds each part's flags, end to end.
    Options in the environment's ``GivenOptions`` join the ``n_options`` that are learned.

    Args:
        annealing_num_steps: the frames over which ``actor.step`` lowers ε.
        **network_kwargs: for ``OptionCriticNetwork``.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> actor, network = build_option_critic(GymEnv("Pendulum-v1"), n_options=2)
        >>> network.out_keys
        ['option_value', 'termination', 'loc', 'scale']
    """
    specs = read_specs(env, several_parts=True)
    features = _Features(specs.observation)
    network = modules.OptionCriticNetwork(
        features.size,
        specs.sizes if isinstance(specs.action, MultiCategorical | MultiOneHot) else specs.width,
        n_options,
        encoder=features,
        continuous=specs.is_continuous,
        **{"n_given": _count_given(env), "action_scale": _action_scale(specs), **network_kwargs},
    ).to(env.device)
    if specs.mask_key is not None:
        network = _scores(network.module, network.out_keys, specs)
    actor = modules.OptionCriticActor(
        network, specs.action, annealing_num_steps=annealing_num_steps, action_mask_key=specs.mask_key
    )
    return specs.checked(actor), network


@plain_arguments
def build_option_dqn(
    env: EnvBase, n_discovered: int = 0, *, hidden: Sequence[int] = (64, 64), **actor_kwargs: Any
) -> tuple[modules.OptionDQNActor, TensorDictModule, TensorDictModule | None, TensorDictModule | None]:
    """The actor, and the three networks for ``OptionDQNLoss(*networks, n_given=actor.n_given)``.

    The given options are those of the environment's ``GivenOptions``. With no option to discover, the last
    two networks are None.

    Args:
        **actor_kwargs: for ``OptionDQNActor``.
    """
    if n_discovered < 0:
        raise ValueError(f"n_discovered cannot be negative, got {n_discovered}.")
    specs, n_given = read_specs(env, continuous=False), _count_given(env)
    features = _Features(specs.observation)

    def network(key: str, *shape: int) -> TensorDictModule:
        head = modules.q_network(features.size, torch.Size(shape).numel(), hidden)
        layers = nn.Sequential(features, head, nn.Unflatten(-1, shape))
        return TensorDictModule(layers, ["observation"], [key]).to(env.device)

    values, representation, heads = network("option_value", n_given + n_discovered + specs.width), None, None
    if n_discovered:
        representation = network("representation", representation_size(n_discovered))
        heads = network("eigenoption_value", n_discovered, specs.width)
    actor = modules.OptionDQNActor(
        values, specs.action, heads, n_given=n_given, action_mask_key=specs.mask_key, **actor_kwargs
    )
    return specs.checked(actor), values, representation, heads


def _action_scale(specs: Specs) -> modules.ActionScale | None:
    is_bounded = specs.is_continuous and isinstance(specs.action, Bounded)
    return modules.ActionScale(specs.action.low, specs.action.high) if is_bounded else None


def _count_given(env: EnvBase) -> int:
    spec = env.full_observation_spec_unbatched.get("given_termination", None)
    return 0 if spec is None else spec.shape[-1]


@plain_arguments
def build_dqn(
    env: EnvBase, *, annealing_num_steps: int | None = None, noisy: bool = False, **network_kwargs: Any
) -> tuple[nn.Module, QValueActor]:
    """The exploring policy, and the greedy one for ``DQNLoss``.

    Args:
        annealing_num_steps: the frames over which ``policy[-1].step`` lowers ε to 0.05; by default, 10,000.
        noisy: explore by noisy layers, in place of ε.
        **network_kwargs: for ``q_network``.
    """
    if noisy and annealing_num_steps is not None:
        raise ValueError("Noisy layers replace ε, so annealing_num_steps would do nothing.")
    specs = read_specs(env, continuous=False)
    features = _features(specs)
    if isinstance(features, _EntryFeatures):
        network_kwargs["hidden"] = DQN.hidden_sizes(network_kwargs.get("hidden"), features.features)
    head = modules.q_network(features.size, specs.width, noisy=noisy, **network_kwargs)
    network = _scores(_Chain(features, head), ["action_value"], specs)
    actor = specs.checked(QValueActor(network, spec=specs.action)).to(env.device)
    check = [TensorDictModule(valid_actions, [key], ["_"]) for key in specs.mask_keys]
    if noisy:
        return modules.FreshNoise(TensorDictSequential(*check, actor) if check else actor), actor
    frames = 10_000 if annealing_num_steps is None else annealing_num_steps
    return TensorDictSequential(actor, *check, _epsilon_greedy(specs, frames)), actor


@plain_arguments
def build_ensemble(
    env: EnvBase, n_members: int = EnsembleSettings.n_members, **network_kwargs: Any
) -> tuple[TensorDictSequential, TensorDictModule]:
    """A policy that follows one member per episode, and the network for ``EnsembleDQNLoss``.

    Args:
        **network_kwargs: for ``EnsembleQNetwork``.
    """
    specs = read_specs(env, continuous=False)
    features = _Features(specs.observation)
    ensemble: nn.Module = modules.EnsembleQNetwork(
        features.size, specs.width, n_members, index_input=features.is_index, **network_kwargs
    )
    if not features.is_index:
        ensemble = nn.Sequential(features, ensemble)
    network = _scores(ensemble, ["action_value"], specs).to(env.device)
    rule = modules.MemberPerEpisode(specs.action, action_mask_key=specs.mask_key)
    return specs.checked(TensorDictSequential(network, rule)), network


@plain_arguments
def build_gp_bounded(
    env: EnvBase,
    *,
    bound: str = "middle",
    annealing_num_steps: int = 10_000,
    hidden: Sequence[int] = _BOUNDED_HIDDEN,
    **gp_kwargs: Any,
) -> tuple[TensorDictSequential, TensorDictModule, modules.RewardModel]:
    """An ε-greedy policy, three heads for ``EnsembleDQNLoss(bootstrap=False)``, and the reward model.

    Args:
        bound: the head that acts: ``"lower"``, ``"middle"`` or ``"upper"``.
        annealing_num_steps: the frames over which ``policy[-1].step`` lowers ε to 0.05.
        **gp_kwargs: for ``RewardModel``. As in the recipe, the GP is updated every 32 steps.
    """
    specs = read_specs(env, continuous=False)
    features = _Features(specs.observation)
    heads = modules.EnsembleQNetwork(features.size, specs.width, 1, copies=3, hidden=hidden, prior_scale=0.0)
    network = _scores(nn.Sequential(features, heads), ["action_value"], specs)
    rule = modules.MeanPlusStd(specs.action, action_mask_key=specs.mask_key)
    exploration = _epsilon_greedy(specs, annealing_num_steps)
    policy = TensorDictSequential(network, modules.SelectBound(bound), rule, exploration)
    gp_kwargs = {"update_interval": GP_INTERVAL, **gp_kwargs}
    model = modules.RewardModel(features.size, specs.width, features=features, **gp_kwargs)
    return specs.checked(policy).to(env.device), network, model


@plain_arguments
def build_actor_critic(
    env: EnvBase, *, hidden: Sequence[int] = (64, 64)
) -> tuple[ProbabilisticActor, ValueOperator]:
    """The actor and the critic for ``ClipPPOLoss`` or ``A2CLoss``, initialized as in ``recipes.PPO``.

    A continuous action is drawn from an unbounded Gaussian, which the environment must clip.
    """
    specs = read_specs(env)
    features, keys = orthogonal(_features(specs)), list(specs.observed)
    head = orthogonal_mlp(features.size, _actor_outputs(specs), hidden, nn.Tanh, ACTOR_GAIN)
    critic = _Chain(features, orthogonal_mlp(features.size, 1, hidden, nn.Tanh, 1.0))
    actor = _actor(_Chain(features, head), specs, keys, squash=False)
    return actor.to(env.device), ValueOperator(critic, keys).to(env.device)


@plain_arguments
def build_sac(
    env: EnvBase, *, hidden: Sequence[int] = NET_ARCH, latent_dim: int = 0
) -> tuple[ProbabilisticActor, TensorDictModule]:
    """The actor and twin critics for ``SACLoss`` or ``DiscreteSACLoss``, with ``num_qvalue_nets=None``.

    Args:
        latent_dim: the size of ``task_latent``, if the networks are to read that too.
    """
    return _soft_networks(read_specs(env), hidden, latent_dim)


@plain_arguments
def build_pearl(
    env: EnvBase,
    latent_dim: int = LATENT_DIM,
    *,
    hidden: Sequence[int] = HIDDEN,
    **acting_kwargs: Any,
) -> tuple[TensorDictSequential, ProbabilisticActor, TensorDictModule, modules.BeliefEncoder]:
    """The policy, ``build_sac``'s actor and critics, and the encoder for ``PEARLLoss``.

    Args:
        env: an environment over ``TaskCycle``.
        **acting_kwargs: for ``TaskLatent``.
    """
    specs = read_specs(env)
    rows, size = _context_features(specs)
    sizes = (size, specs.width, hidden)
    encoder = PEARL.make_encoder(rows, *sizes, nn.ReLU, PEARLSettings.encoder, latent_dim, True).to(
        env.device
    )
    actor, critics = _soft_networks(specs, hidden, latent_dim)
    policy = TensorDictSequential(modules.TaskLatent(encoder, **acting_kwargs), actor)
    return specs.checked(policy), actor, critics, encoder


@plain_arguments
def build_varibad(
    env: EnvBase,
    latent_dim: int = VariBADSettings.latent_dim,
    *,
    hidden: Sequence[int] = HIDDEN,
    encoder_class: type[modules.TrialEncoder] = modules.FactorEncoder,
    **encoder_kwargs: Any,
) -> tuple[TensorDictSequential, ProbabilisticActor, TensorDictModule, modules.TrialEncoder]:
    """The policy, ``build_sac``'s actor and critics, and the encoder for ``VariBADLoss``.

    Args:
        env: an environment over ``TaskCycle``.
        **encoder_kwargs: for ``encoder_class``, such as ``predicts="dynamics"``.
    """
    specs = read_specs(env)
    rows, size = _context_features(specs)
    encoder = encoder_class(size, specs.width, latent_dim, features=rows, **encoder_kwargs).to(env.device)
    actor, critics = _soft_networks(specs, hidden, 2 * latent_dim)
    return specs.checked(TensorDictSequential(modules.TaskBelief(encoder), actor)), actor, critics, encoder


def _context_features(specs: Specs) -> tuple[modules.ContextFeatures, int]:
    """Those for s, a, r and s' - s, and the width of s."""
    features = _Features(specs.observation)
    n_actions = specs.width if type(specs.action) is Categorical else None
    encoders: Any = {"observation_encoder": features, "action_encoder": _action_scale(specs)}
    return modules.ContextFeatures(True, n_actions=n_actions, **encoders), features.size


class _Features(nn.Module):
    """The observation as a vector of floats, followed by any other inputs."""

    def __init__(self, spec: TensorSpec, extra_size: int = 0) -> None:
        super().__init__()
        self.is_index, self.ndim = type(spec) is Categorical and spec.ndim == 0, spec.ndim
        self.width = int(spec.space.n if self.is_index else spec.shape.numel())
        self.size = self.width + extra_size

    def forward(self, observation: Tensor, *others: Tensor) -> Tensor:
        if self.is_index:
            observation = nn.functional.one_hot(observation.long(), self.width)
        elif self.ndim != 1:
            observation = observation.reshape(*observation.shape[: observation.ndim - self.ndim], self.width)
        joined = torch.cat([observation, *others], -1) if others else observation
        return joined.to(torch.get_default_dtype())


class _EntryFeatures(nn.Module):
    """The recipes' features of an image or of several entries, followed by any other inputs."""

    def __init__(self, observed: dict[NestedKey, TensorSpec], extra_size: int) -> None:
        super().__init__()
        self.entries = {part_name(key): Entry(key, spec) for key, spec in observed.items()}
        parts = {name: entry.space for name, entry in self.entries.items()}
        self.features = ObservationFeatures(
            spaces.Dict(parts) if len(parts) > 1 else next(iter(parts.values()))
        )
        self.size = self.features.size + extra_size

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = {
            name: entry.decode(x, x.shape[: x.ndim - len(entry.shape)])
            for (name, entry), x in zip(self.entries.items(), inputs, strict=False)
        }
        features = self.features(parts if len(parts) > 1 else next(iter(parts.values())))
        others = inputs[len(parts) :]
        return torch.cat([features, *others], -1).to(features.dtype) if others else features


def _features(specs: Specs, extra_size: int = 0) -> _Features | _EntryFeatures:
    if specs.is_plain:
        return _Features(specs.observation, extra_size)
    return _EntryFeatures(specs.observed, extra_size)


class _Chain(nn.Sequential):
    """A ``Sequential`` whose first module takes several inputs."""

    def forward(self, *inputs: Tensor) -> Any:
        first, *others = self
        output = first(*inputs)
        for module in others:
            output = module(output)
        return output


class _Critics(_Chain):
    """Features, the critics, and the scale of the action, which is the last input."""

    def forward(self, *inputs: Tensor) -> Tensor:
        features, critics, action_scale = self
        return critics(features(*inputs[:-1], action_scale(inputs[-1])))


class _Masked(nn.Module):
    """Gives forbidden actions the lowest score in the last output, so that no loss needs the mask's key.

    That score is finite, since stock losses multiply it by 0, and a final state may allow nothing.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, mask = self.network(*inputs[:-1]), inputs[-1]
        *others, scores = outputs if isinstance(outputs, tuple) else [outputs]
        mask = mask.unsqueeze(-2) if scores.ndim > mask.ndim else mask  # members or options
        return *others, torch.where(mask.bool(), scores, torch.finfo(scores.dtype).min)


class _MaskedIndex(MaskedCategorical):
    """TorchRL's distribution, for a mask of any dtype. Gymnasium's ``MultiBinary`` gives integers."""

    def __init__(self, logits: Tensor, mask: Tensor) -> None:
        super().__init__(logits, mask=valid_actions(mask))


class _MaskedOneHot(MaskedOneHotCategorical):
    def __init__(self, logits: Tensor, mask: Tensor) -> None:
        super().__init__(logits, mask=valid_actions(mask))


def _scores(network: nn.Module, out_keys: list[str], specs: Specs) -> TensorDictModule:
    """``network``, whose last output scores each action, on the observation and any mask."""
    masked = network if specs.mask_key is None else _Masked(network)
    return TensorDictModule(masked, [*specs.observed, *specs.mask_keys], out_keys)


def _epsilon_greedy(specs: Specs, frames: int) -> EGreedyModule:
    return EGreedyModule(
        specs.action,
        eps_end=0.05,
        annealing_num_steps=frames,
        action_mask_key=specs.mask_key,
        device=specs.device,
    )


def _soft_networks(
    specs: Specs, hidden: Sequence[int], latent_dim: int
) -> tuple[ProbabilisticActor, TensorDictModule]:
    state = [*specs.observed, *["task_latent"] * bool(latent_dim)]
    features = _features(specs, latent_dim)
    head: nn.Module = MLP(
        features.size, _actor_outputs(specs), num_cells=list(hidden), activation_class=nn.ReLU
    )
    actor = _actor(_Chain(features, head), specs, state, squash=True)
    features = _features(specs, latent_dim)
    if specs.is_continuous:
        head = modules.StackedCritics(features.size + specs.width, hidden=hidden)
        critics = TensorDictModule(
            _Critics(features, head, modules.ActionScale(**specs.bounds())),
            [*state, "action"],
            ["state_action_value"],
        )
    else:
        head = modules.StackedCritics(features.size, specs.width, hidden=hidden)
        critics = TensorDictModule(_Chain(features, head), state, ["action_value"])
    return actor.to(specs.device), critics.to(specs.device)


def _actor_outputs(specs: Specs) -> int:
    return (1 + specs.is_continuous) * specs.width


def _actor(layers: _Chain, specs: Specs, in_keys: list[NestedKey], squash: bool) -> ProbabilisticActor:
    """``layers`` give the logits, or what TorchRL's ``NormalParamExtractor`` splits into a mean and σ."""
    names = ["loc", "scale"] if specs.is_continuous else ["logits"]
    is_one_hot = isinstance(specs.action, OneHot)
    if specs.is_continuous:
        layers.append(NormalParamExtractor())
        distribution = TanhNormal if squash else IndependentNormal
    elif specs.mask_key is None:
        distribution = OneHotCategorical if is_one_hot else torch.distributions.Categorical
    else:
        distribution = _MaskedOneHot if is_one_hot else _MaskedIndex
    actor = ProbabilisticActor(
        TensorDictModule(layers, in_keys, names),
        names if specs.mask_key is None else {"logits": "logits", "mask": specs.mask_key},
        distribution_class=distribution,
        distribution_kwargs=specs.bounds() if distribution is TanhNormal else {},
        return_log_prob=not squash,
    )
    return specs.checked(actor)
