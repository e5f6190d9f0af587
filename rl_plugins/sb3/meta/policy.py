"""The networks of PEARL and VariBAD, as an SB3 policy."""

from typing import Any, ClassVar

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import upgrade_task_policy, upgrade_task_state
from rl_plugins.modules import BeliefEncoder, StepPredictor
from rl_plugins.modules.agents.belief import LatentPolicy, TaskAgent
from rl_plugins.recipes.base.meta import MetaRecipe
from rl_plugins.recipes.parts.meta_networks import make_networks, make_optimizer
from rl_plugins.sb3.common.arguments import split_arguments
from rl_plugins.sb3.common.env.masks import check_mask_key
from rl_plugins.sb3.common.policy import AgentPolicy, Features, State, scale_for, set_mode


class TaskPolicy(AgentPolicy):
    """An ``encoder``, a ``critic`` and, for SAC, an ``actor``, each with its own features extractor."""

    recipe_class: ClassVar[type[MetaRecipe]]
    default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    epsilon = 0.0
    encoder: BeliefEncoder
    actor: nn.Module | None
    critic: nn.Module
    predictor: StepPredictor | None
    log_alpha: nn.Parameter

    def _build(self, owner: type, given: dict[str, Any]) -> None:
        """The body of ``owner``'s constructor, from its ``locals()``."""
        self.is_discrete = isinstance(given["action_space"], spaces.Discrete)
        extractor = given["features_extractor_class"] or self.default_extractor
        settings, inherited = split_arguments(owner, given | {"features_extractor_class": extractor})
        lr_schedule = settings.pop("lr_schedule")  # it may be a lambda, which would not pickle
        self._settings = settings
        AgentPolicy.__init__(self, **inherited, squash_output=not self.is_discrete)
        self.action_mask_key = settings["action_mask_key"]
        check_mask_key(self.observation_space, self.action_space, self.action_mask_key)
        parts = make_networks(self.recipe_class, self._make_features, self.action_space, settings)
        for name, part in parts.items():
            setattr(self, name, part)
        options = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = make_optimizer(parts, self.optimizer_class, **options)

    def _make_features(self) -> Features:
        space = self.observation_space
        return Features(space, self.make_features_extractor(), self.normalize_images, scale_for(self, space))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_task_policy(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def agent(self) -> TaskAgent:
        policy = LatentPolicy(self.actor, self.critic, self.is_discrete, self.epsilon)
        return self.recipe_class.agent_class(self.encoder, policy, self.predictor)

    def _read_state(self, agent: Any, state: State | None, n: int) -> tuple[Tensor, ...]:
        return super()._read_state(agent, None if state is None else upgrade_task_state(agent, state), n)

    def set_training_mode(self, mode: bool) -> None:
        if self.training != mode:
            for part in self.children():
                set_mode(part, mode and part is not self.critic_target)
            vars(self)["training"] = mode
