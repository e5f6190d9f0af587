"""Option-Critic policies."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from rl_plugins._util.spaces import action_sizes
from rl_plugins.modules import Agent, Decision, Option, OptionReport, growth
from rl_plugins.modules.agents.options import OptionAgent
from rl_plugins.modules.memory import Memory
from rl_plugins.modules.option_critic import HEAD_KEYS, OptionCriticHeads
from rl_plugins.sb3.common.arguments import saved_arguments, split_arguments
from rl_plugins.sb3.common.masks import check_mask_key
from rl_plugins.sb3.common.policy import Features, set_mode
from rl_plugins.sb3.options.features import make_features
from rl_plugins.sb3.options.policy import OptionPolicy
from rl_plugins.sb3.options.units import OwnUnits


class MlpPolicy(OptionPolicy):
    """Q over options, terminations and intra-option policies, on one features extractor.

    ``network(observation)`` returns Q, β and the action logits or, for a Box, the Gaussians' means and σ.
    Q also rates any given ``options``, after the learned ones. The state of ``predict`` is the option.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    head_keys: Sequence[str] = HEAD_KEYS
    input_keys: Sequence[str] = ("observation",)
    action_sizes: tuple[int, ...] | None = None
    memory: Memory | None = None
    epsilon: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete | spaces.MultiDiscrete | spaces.Box,
        lr_schedule: Schedule,
        n_options: int = 4,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        log_std_init: float = 0.0,
        state_dependent_std: bool = False,
        has_target: bool = True,
        action_mask_key: str | None = None,
        options: Sequence[Option] = (),
        units: OwnUnits | None = None,
    ) -> None:
        features_extractor_class = features_extractor_class or self.default_extractor
        super().__init__(**split_arguments(MlpPolicy, locals())[1])
        if isinstance(net_arch, dict):
            raise TypeError("net_arch is one list of layer sizes, which the critic and the actor both use.")
        if net_arch is None:
            net_arch = [] if self.features_extractor_class is NatureCNN else [64, 64]
        self.units = units or OwnUnits(observation_space, action_space)
        self.hold(options)
        self.n_options, self.n_states = n_options, n_options + len(self.options)
        self.net_arch = net_arch
        self.activation_fn = activation_fn
        self.log_std_init, self.state_dependent_std = log_std_init, state_dependent_std
        self.has_target = has_target
        check_mask_key(observation_space, action_space, action_mask_key)
        self.action_mask_key = action_mask_key
        features = make_features(observation_space, self.make_features_extractor(), self)
        self.network = self._make_network(features)
        if has_target:
            self.network_target = deepcopy(self.network).requires_grad_(False).eval()
        self.register_buffer("epsilon", torch.tensor(0.0))
        settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = optimizer_class(self.network.parameters(), **settings)

    def _make_network(self, features: Features) -> nn.Module:
        return nn.Sequential(features, self._make_heads(features.size))

    def _make_heads(self, in_features: int) -> nn.Module:
        space = self.action_space
        self.action_sizes = action_sizes(space) if isinstance(space, spaces.MultiDiscrete) else None
        heads = OptionCriticHeads(
            in_features,
            self.action_sizes or spaces.flatdim(space),
            self.n_options,
            self.net_arch,
            self.activation_fn,
            isinstance(space, spaces.Box),
            self.log_std_init,
            self.state_dependent_std,
            len(self.options),
        )
        self.head_keys = heads.out_keys
        return heads

    def agent_on(self, raw_observation: Any) -> Agent:
        if not self._has_own_act():
            return self._option_agent(raw_observation)
        if self.options or self.forced is not None:
            raise TypeError(
                "A policy's own act() knows of no given or forced option: override agent_on instead."
            )
        return _OwnAct(self.act, self.epsilon)  # type: ignore[arg-type]

    def _has_own_act(self) -> bool:
        return type(self).act is not MlpPolicy.act or "act" in vars(self)

    def _option_agent(self, raw_observation: Any = None) -> OptionAgent:
        network = partial(self._with_advice, raw_observation) if self.options else self.network
        return OptionAgent(network, self.epsilon, False, self.action_sizes, bool(self.options), self.forced)

    def _with_advice(self, raw_observation: Any, observation: Any) -> list[Any]:
        return [*self.network(observation), self.advice_for(observation, raw_observation)]

    def report(self, observation: Any, state: Any, mask: Tensor | None) -> OptionReport:
        return self._option_agent().report(observation, mask)

    def act(self, observation: Any, state: Tensor, is_first: Tensor, deterministic: bool) -> Sequence[Tensor]:
        """The action, the option, and whether the previous option ended. A subclass may act otherwise."""
        action, _, columns = self._option_agent().act(
            observation, (state,), is_first, deterministic, self.action_mask(observation)
        )
        return action, columns["option"], columns["option_switched"]

    def grow(self, n_learned: int, n_given: int) -> None:
        """Make room for more options of each kind, after those of their kind."""
        heads: list[Any] = [x for x in self.modules() if isinstance(x, OptionCriticHeads)]
        optimizer = self.optimizer
        learned, per_option = slice(self.n_options), heads[0].actor[-1].out_features // self.n_options
        for each in heads:
            growth.grow_layer(each.critic[-1], self.n_states, growth.mean_of(learned, n_given), optimizer)
            growth.grow_layer(each.critic[-1], self.n_options, growth.mean_of(learned, n_learned), optimizer)
            zeros = growth.filled(0.0, n_learned * per_option)
            growth.grow_layer(each.actor[-1], self.n_options * per_option, zeros, optimizer)
            if each.log_std is not None:
                growth.insert_rows(
                    each, "log_std", self.n_options, growth.filled(self.log_std_init, n_learned), optimizer
                )
            each.n_options, each.n_given = each.n_options + n_learned, each.n_given + n_given
        self.n_options, self.n_states = self.n_options + n_learned, self.n_states + n_learned + n_given

    def set_training_mode(self, mode: bool) -> None:
        set_mode(self.network, mode)
        if self.has_target and self.network_target.training:
            set_mode(self.network_target, False)
        vars(self)["training"] = mode

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return saved_arguments(MlpPolicy, self)


class CnnPolicy(MlpPolicy):
    """For images."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor


class _OwnAct(OptionAgent):
    """In place of a network, this has a user's ``act``."""

    def act(
        self, observation: Any, state: Any, is_first: Tensor, deterministic: bool = False, mask: Any = None
    ) -> Decision:
        if mask is not None:
            raise TypeError("A policy's own act() is given no action mask: override agent instead.")
        action, option, switched = self.network(observation, state[0], is_first, deterministic)  # type: ignore[call-arg]
        columns = (option, switched, self.epsilon.expand_as(option))
        return Decision(action, (option,), dict(zip(self.column_keys, columns, strict=True)))
