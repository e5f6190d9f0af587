"""Default networks for TorchRL, sized from an environment's specs.

Each builder returns the policy for the collector, and then what the loss takes. The networks read the entry
``observation``: a vector, an array (which is flattened) or an index. For images or several entries, build the
same parts from ``rl_plugins.modules``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec
from torchrl.envs import EnvBase
from torchrl.modules import (
    MLP,
    EGreedyModule,
    IndependentNormal,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

from rl_plugins import modules

__all__ = [
    "build_actor_critic",
    "build_dqn",
    "build_ensemble",
    "build_gp_bounded",
    "build_option_critic",
    "build_pearl",
    "build_sac",
]


def build_option_critic(
    env: EnvBase, n_options: int = 4, *, annealing_num_steps: int = 50_000, **network_kwargs: Any
) -> tuple[modules.OptionCriticActor, modules.OptionCriticNetwork]:
    """The actor, and the network for ``OptionCriticLoss`` or ``ProximalOptionCriticLoss``.

    Args:
        annealing_num_steps: the frames over which ``actor.step`` lowers ε.
        **network_kwargs: for ``OptionCriticNetwork``.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> actor, network = build_option_critic(GymEnv("Pendulum-v1"), n_options=2)
        >>> network.out_keys
        ['option_value', 'termination', 'loc', 'scale']
    """
    features, spec = _Features(env), _action_spec(env)
    network = modules.OptionCriticNetwork(
        features.size,
        _width(spec),
        n_options,
        encoder=features,
        continuous=_is_continuous(spec),
        **network_kwargs,
    ).to(env.device)
    return modules.OptionCriticActor(network, spec, annealing_num_steps=annealing_num_steps), network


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
    features, spec = _Features(env), _discrete_spec(env)
    head = modules.q_network(features.size, _width(spec), noisy=noisy, **network_kwargs)
    actor = QValueActor(nn.Sequential(features, head), spec=spec).to(env.device)
    if noisy:
        return modules.FreshNoise(actor), actor
    frames = 10_000 if annealing_num_steps is None else annealing_num_steps
    exploration = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=frames, device=env.device)
    return TensorDictSequential(actor, exploration), actor


def build_ensemble(
    env: EnvBase, n_members: int = 20, **network_kwargs: Any
) -> tuple[TensorDictSequential, TensorDictModule]:
    """A policy that follows one member per episode, and the network for ``EnsembleDQNLoss``.

    Args:
        **network_kwargs: for ``EnsembleQNetwork``.
    """
    features, spec = _Features(env), _discrete_spec(env)
    ensemble: nn.Module = modules.EnsembleQNetwork(
        features.size, _width(spec), n_members, index_input=features.is_index, **network_kwargs
    )
    if not features.is_index:
        ensemble = nn.Sequential(features, ensemble)
    network = TensorDictModule(ensemble, ["observation"], ["action_value"]).to(env.device)
    return TensorDictSequential(network, modules.MemberPerEpisode(spec)), network


def build_gp_bounded(
    env: EnvBase,
    *,
    bound: str = "middle",
    annealing_num_steps: int = 10_000,
    hidden: Sequence[int] = (64, 64),
    **gp_kwargs: Any,
) -> tuple[TensorDictSequential, TensorDictModule, modules.RewardModel]:
    """An ε-greedy policy, three heads for ``EnsembleDQNLoss(bootstrap=False)``, and the reward model.

    Args:
        bound: the head that acts: ``"lower"``, ``"middle"`` or ``"upper"``.
        annealing_num_steps: the frames over which ``policy[-1].step`` lowers ε to 0.05.
        **gp_kwargs: for ``RewardModel``.
    """
    features, spec = _Features(env), _discrete_spec(env)
    heads = modules.EnsembleQNetwork(features.size, _width(spec), 1, copies=3, hidden=hidden, prior_scale=0.0)
    network = TensorDictModule(nn.Sequential(features, heads), ["observation"], ["action_value"])
    exploration = EGreedyModule(spec, eps_end=0.05, annealing_num_steps=annealing_num_steps)
    policy = TensorDictSequential(network, modules.SelectBound(bound), modules.MeanPlusStd(spec), exploration)
    model = modules.RewardModel(features.size, _width(spec), features=features, **gp_kwargs)
    return policy.to(env.device), network, model


def build_actor_critic(
    env: EnvBase, *, hidden: Sequence[int] = (64, 64)
) -> tuple[ProbabilisticActor, ValueOperator]:
    """The actor and the critic for ``ClipPPOLoss`` or ``A2CLoss``.

    A continuous action is drawn from an unbounded Gaussian, which the environment must clip.
    """
    features = _Features(env)
    actor = _actor(features, _action_spec(env), ["observation"], hidden, nn.Tanh, squash=False)
    critic = ValueOperator(nn.Sequential(features, MLP(features.size, 1, num_cells=list(hidden))))
    return actor.to(env.device), critic.to(env.device)


def build_sac(
    env: EnvBase, *, hidden: Sequence[int] = (256, 256), latent_dim: int = 0
) -> tuple[ProbabilisticActor, TensorDictModule]:
    """The actor and twin critics for ``SACLoss`` or ``DiscreteSACLoss``, with ``num_qvalue_nets=None``.

    Args:
        latent_dim: the size of ``task_latent``, if the networks are to read that too.
    """
    features, spec = _Features(env, latent_dim), _action_spec(env)
    state = ["observation", "task_latent"] if latent_dim else ["observation"]
    actor = _actor(features, spec, state, hidden, nn.ReLU, squash=True)
    if _is_continuous(spec):
        head = modules.StackedCritics(features.size + _width(spec), hidden=hidden)
        critics = TensorDictModule(_Chain(features, head), [*state, "action"], ["state_action_value"])
    else:
        head = modules.StackedCritics(features.size, _width(spec), hidden=hidden)
        critics = TensorDictModule(_Chain(features, head), state, ["action_value"])
    return actor.to(env.device), critics.to(env.device)


def build_pearl(
    env: EnvBase, latent_dim: int = 5, *, hidden: Sequence[int] = (128, 128), **acting_kwargs: Any
) -> tuple[TensorDictSequential, ProbabilisticActor, TensorDictModule, modules.GaussianContextEncoder]:
    """The policy, ``build_sac``'s actor and critics, and the encoder for ``PEARLLoss``.

    Args:
        env: an environment over ``TaskCycle``.
        **acting_kwargs: for ``TaskLatent``.
    """
    features, spec = _Features(env), _action_spec(env)
    n_actions = _width(spec) if type(spec) is Categorical else None
    rows = modules.ContextFeatures(next_observation=True, n_actions=n_actions, observation_encoder=features)
    row_size = 2 * features.size + _width(spec) + 1
    encoder = modules.GaussianContextEncoder(row_size, latent_dim, hidden, features=rows).to(env.device)
    actor, critics = build_sac(env, hidden=hidden, latent_dim=latent_dim)
    return TensorDictSequential(modules.TaskLatent(encoder, **acting_kwargs), actor), actor, critics, encoder


class _Features(nn.Module):
    """The observation as a vector of floats, followed by any other inputs."""

    def __init__(self, env: EnvBase, extra_size: int = 0) -> None:
        super().__init__()
        specs = _torchrl_env(env).full_observation_spec_unbatched
        spec = specs.get("observation", None)
        if spec is None or spec.dtype is None or (spec.dtype == torch.uint8 and spec.ndim == 3):
            raise ValueError(
                "The builders read one entry, 'observation', that is not an image. "
                f"The environment has {list(specs.keys(True, True))}. "
                "Join the entries with TorchRL's CatTensors, or build the networks from rl_plugins.modules."
            )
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


class _Chain(nn.Sequential):
    """A ``Sequential`` whose first module takes several inputs."""

    def forward(self, *inputs: Tensor) -> Any:
        first, *others = self
        output = first(*inputs)
        for module in others:
            output = module(output)
        return output


def _actor(
    features: _Features,
    spec: TensorSpec,
    in_keys: list[str],
    hidden: Sequence[int],
    activation: type[nn.Module],
    squash: bool,
) -> ProbabilisticActor:
    names = ["loc", "scale"] if _is_continuous(spec) else ["logits"]
    mlp = MLP(features.size, len(names) * _width(spec), num_cells=list(hidden), activation_class=activation)
    layers, bounds = _Chain(features, mlp), {}
    if not _is_continuous(spec):
        distribution = OneHotCategorical if isinstance(spec, OneHot) else torch.distributions.Categorical
    else:
        layers.append(NormalParamExtractor())
        distribution = TanhNormal if squash else IndependentNormal
        if squash:
            if not (isinstance(spec, Bounded) and (spec.high - spec.low).isfinite().all()):
                raise ValueError(f"SAC needs finite bounds on the action, got {spec}.")
            bounds = {"low": spec.low, "high": spec.high}
    return ProbabilisticActor(
        TensorDictModule(layers, in_keys, names),
        names,
        distribution_class=distribution,
        distribution_kwargs=bounds,
        return_log_prob=not squash,
    )


def _action_spec(env: EnvBase) -> TensorSpec:
    spec = _torchrl_env(env).full_action_spec_unbatched.get("action", None)
    if (type(spec), getattr(spec, "ndim", None)) in ((Categorical, 0), (OneHot, 1)):
        return spec
    if spec is None or spec.dtype is None or not _is_continuous(spec) or spec.ndim != 1:
        raise ValueError(
            "The builders need one entry 'action' that is a choice or a vector of floats, "
            f"got {env.full_action_spec_unbatched}."
        )
    return spec


def _discrete_spec(env: EnvBase) -> TensorSpec:
    if _is_continuous(spec := _action_spec(env)):
        raise ValueError(
            "The DQN family needs discrete actions. Add TorchRL's ActionDiscretizer, or use SAC."
        )
    return spec


def _is_continuous(spec: TensorSpec) -> bool:
    return bool(spec.dtype.is_floating_point) and not isinstance(spec, OneHot)


def _width(spec: TensorSpec) -> int:
    return int(spec.shape[-1] if _is_continuous(spec) else spec.space.n)


def _torchrl_env(env: EnvBase) -> EnvBase:
    if not hasattr(env, "full_action_spec_unbatched"):
        raise TypeError(
            f"The builders take a TorchRL environment, got {type(env).__name__}. "
            "Wrap a Gymnasium one in torchrl.envs.GymWrapper."
        )
    return env
