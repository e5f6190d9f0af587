"""Policies over many Q heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule

from rl_plugins.modules import Agent, RewardScale
from rl_plugins.modules.agents.values import EnsembleAgent
from rl_plugins.recipes.bootstrapped_dqn import BootstrappedDQNSettings as Settings
from rl_plugins.recipes.parts import ensemble
from rl_plugins.sb3.common.policy import AgentPolicy, State, images_of, require_indices, scale_for
from rl_plugins.sb3.dqn import policies


class MlpPolicy(AgentPolicy, policies.MlpPolicy):
    """``q_net`` gives ``[batch, heads, actions]``. The state of ``predict`` is the episode's member.

    With ``bounded``, each member has three heads, and ``rule`` says which bound to act on.
    """

    find_model: Callable[[], Any] | None = None  # a weak reference, which the model sets
    action_mask = policies.MlpPolicy.action_mask

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        net_arch: list[int] | None = None,
        *,
        n_members: int = Settings.n_members,
        prior_scale: float | str = Settings.prior_scale,
        has_scales: bool = False,
        index_dim: int | None = None,
        optimism: float = Settings.optimism,
        bounded: bool = False,
        rule: str = Settings.act,
        kappa: float = Settings.kappa,
        **kwargs: Any,
    ) -> None:
        self.n_members = n_members
        self.prior_scale, self.bounded, self.index_dim = prior_scale, bounded, index_dim
        self.has_scales, self.optimism = has_scales or prior_scale == "auto", optimism
        self.set_rule(rule, kappa)
        hidden = list(ensemble.default_hidden(bounded, index_dim)) if net_arch is None else net_arch
        super().__init__(observation_space, action_space, lr_schedule, hidden, **kwargs)
        self.reward_units = RewardScale()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "find_model"}

    def set_rule(self, rule: str, kappa: float = 0.0) -> None:
        """Change how the heads' values become an action, for a policy that acts without a model."""
        ensemble.check_rule(rule, kappa, self.bounded)
        self.rule, self.kappa = rule, kappa

    def set_training_mode(self, mode: bool) -> None:
        ensemble.set_ensemble_mode(self.q_net, mode)
        vars(self)["training"] = mode

    def make_q_net(self) -> Any:
        is_discrete = isinstance(self.observation_space, spaces.Discrete)
        as_index = is_discrete and self.features_extractor_class is FlattenExtractor
        space, layout, scales, input_scale = self.observation_space, self.layout, None, None
        if self.has_scales:
            scales = ensemble.ensemble_scales(space, layout, self.index_dim, images_of(self))
        elif not self.prior_scale:
            input_scale = scale_for(self, space, (layout.candidate_key, layout.mask_key))
        names = ("n_members", "bounded", "prior_scale", "noisy", "dueling", "index_dim", "optimism")
        return ensemble.ensemble_network(
            self.layout,
            partial(self._make_features, as_index),
            self.net_arch,
            self.activation_fn,
            scales=scales,
            input_scale=input_scale,
            index_input=as_index,
            **{name: getattr(self, name) for name in names},
        )

    def chooser(self, rule: str, kappa: float = 0.0) -> EnsembleAgent:
        """How the heads choose under ``rule``."""
        return ensemble.ensemble_agent(self.q_net, rule, kappa, self.bounded)

    @property
    def agent(self) -> Agent:
        """That of the model's recipe or, for a policy on its own, that of ``rule``."""
        if self.find_model is not None and (model := self.find_model()) is not None:
            return model._recipe_agent()
        if self.rule in ensemble.SAFE_RULES:
            raise RuntimeError("Safe acting needs the GP: load the whole GPBoundedDQN, not its policy alone.")
        return self._with_noise(self.chooser(self.rule, self.kappa))

    def _check_state(self, state: State) -> None:
        require_indices(state[0], self.n_members)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "n_members",
            "prior_scale",
            "has_scales",
            "index_dim",
            "optimism",
            "bounded",
            "rule",
            "kappa",
        )
        return {**super()._get_constructor_parameters(), **{name: getattr(self, name) for name in names}}


class CnnPolicy(MlpPolicy):
    """For images. The members share one torso, and their priors share a frozen one."""

    default_extractor = NatureCNN


class MultiInputPolicy(MlpPolicy):
    """For Dict observations."""

    default_extractor = CombinedExtractor
