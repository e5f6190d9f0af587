"""A model's settings, its recipe, and the environment and normalization that it is built for."""

import inspect
import weakref
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from rl_plugins._util.formats import FORMAT_VERSION
from rl_plugins._util.plain import plain_scalars
from rl_plugins.learner import Learner
from rl_plugins.learner.graph.cache import Mode, checked_mode
from rl_plugins.modules import Agent
from rl_plugins.modules.safety.action_shield import require_shieldable
from rl_plugins.recipes.base.recipe import Recipe
from rl_plugins.recipes.base.settings import WHOLE_FROM_0
from rl_plugins.recipes.constraints import Limit, constraints_of
from rl_plugins.recipes.parts.constraints import Constraints
from rl_plugins.recipes.parts.units import leave_normalized
from rl_plugins.sb3.common.acting import predicting_agent
from rl_plugins.sb3.common.constraints import take_six_values
from rl_plugins.sb3.common.env import masks
from rl_plugins.sb3.common.env import spaces as tidy
from rl_plugins.sb3.common.env.checks import (
    VecCheckFinite,
    check_action_space,
    check_before_learning,
)
from rl_plugins.sb3.common.env.normalization import (
    normalizers,
    observation_normalizers,
    original_observation,
)
from rl_plugins.sb3.common.env.serving import Served
from rl_plugins.sb3.common.interruption import Interruption
from rl_plugins.sb3.common.io import drop_in
from rl_plugins.sb3.common.io.saved_statistics import (
    Normalization,
    is_unused,
    normalizes_observations,
    require_same_normalization,
)
from rl_plugins.sb3.common.policy import State
from rl_plugins.sb3.common.settings import Setting, check_settings, setting
from rl_plugins.sb3.common.views import NetworksView, RunView


class RecipeModel(BaseAlgorithm):
    """Holds the recipe, and sets up the environment for it."""

    recipe_class: ClassVar[type[Recipe]]
    _networks_view: ClassVar[type[NetworksView]] = NetworksView
    _name: ClassVar[str]
    _action_space_advice: ClassVar[str] = ""
    _stores_originals: ClassVar[bool] = False  # whether data is kept as it was before VecNormalize
    _rescales_actions: ClassVar[bool] = False
    _added_policy_kwargs: ClassVar[tuple[str, ...]] = ()  # what SB3's constructor writes into policy_kwargs
    _unsaved: ClassVar[tuple[str, ...]] = (
        "recipe",
        "_actor",
        "_checked_env",
        "_interruption",
        "_is_mid_step",
        "_served",
        "_normalization",
    )

    compile: Mode
    action_mask_key: str | None
    use_masking: bool
    _stats_window_size = setting(WHOLE_FROM_0)

    _last_state: State | None = None
    _original_spaces: tuple[spaces.Space, spaces.Space] | None = None
    _checked_env: VecCheckFinite | None = None
    _interruption = Interruption()
    _is_mid_step = _masks_from_env = False
    _served: Served | None = None
    _constraints: Constraints | None = None
    _normalizes_observations: bool | None  # None for a file of SB3's that does not tell
    _statistics: Any = ()  # as they were saved

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, rule in cls.recipe_class.Settings.rules().items() if "recipe_class" in vars(cls) else ():
            setattr(cls, name, Setting(rule, name))

    def __init__(self, policy: Any, env: Any, **arguments: Any) -> None:
        kind, arguments = self.recipe_class.Settings, plain_scalars(arguments)
        settings = vars(kind(**{name: arguments.pop(name) for name in kind.rules() if name in arguments}))
        for name, value in ({"action_mask_key": None, "use_masking": True} | settings).items():
            setattr(self, name, value)
        self.format_version, self._saved_by = FORMAT_VERSION, self._name
        self._seconds = dict.fromkeys(("acting", "env", "optimizing"), 0.0)
        self._recipe_state: dict[str, Any] = {}
        taken = inspect.signature(super().__init__).parameters
        arguments |= {name: value for name, value in settings.items() if name in taken}
        env = tidy.as_env(env)
        with tidy.keeping_observations(tidy.space_of_own_extractor(env, arguments.get("policy_kwargs"))):
            super().__init__(policy, env, **arguments)

    @cached_property
    def recipe(self) -> Any:
        """The algorithm's procedure, on this model's settings, networks and buffer."""
        model = weakref.proxy(self)  # so that deleting a model frees its buffer at once
        run: Any = RunView(model)
        networks = self._networks_view(model)
        recipe = self.recipe_class.for_host(
            model, networks, run, run, self._recipe_state, lambda: model._replay()
        )
        recipe.constraints = self._constraints
        return recipe

    @property
    def learner(self) -> Learner:
        """The learner, on the model's present networks, optimizer and settings."""
        return self.recipe.learner

    # What a class may define

    def _replay(self) -> Any:
        """What the recipe samples."""
        raise NotImplementedError

    def _agent(self) -> Agent:
        return self.recipe.agent()

    def _acting_module(self) -> nn.Module:
        """The module that holds everything that the agent reads."""
        return self.policy

    def _exported_agent(self, raw_observation: Any) -> Agent:
        """What acts in ``export``, for an agent that also reads what ``VecNormalize`` was given."""
        return predicting_agent(self.policy, self._agent(), self._expects_masks)

    def _unexported(self) -> list[Any]:
        """The model's own modules that ``_exported_agent`` does not read."""
        return []

    def _policy_arguments(self) -> dict[str, Any]:
        """What the policy takes beside ``policy_kwargs``."""
        return {} if self._mask_key is None else {"action_mask_key": self._mask_key}

    # Setting up

    def _check_setup(self) -> None:
        """Every ``_setup_model`` starts with this, before anything large is allocated."""
        if not hasattr(self, "action_space"):
            raise ValueError(f"{type(self).__name__} needs an environment.")
        if np.any(getattr(self.action_space, "start", 0)):  # only SB3's own files can have this
            raise ValueError(f"This model was trained on {self.action_space} as if that started at 0.")
        checked_mode(self.compile)
        drop_in.restore_policy_class(self)
        check_settings(self)
        self._normalizes_observations = normalizes_observations(self)
        self._restore_normalization(self.env)
        self._follow_env_spaces()
        self.recipe.check_settings()
        if self._original_spaces is not None and constraints_of(self, Limit):
            require_shieldable(self._original_spaces[1])
        self._constraints = self.recipe.constraints = self.recipe.build_constraints(self.seed)
        if "action_mask_key" in self.policy_kwargs:
            raise ValueError(f"Pass action_mask_key to {type(self).__name__} itself, not in policy_kwargs.")

    @property
    def _expects_masks(self) -> bool:
        return self._masks_from_env and self.use_masking

    @property
    def _mask_key(self) -> str | None:
        return None if self.action_mask_key is None else tidy.module_name(self.action_mask_key)

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        wrapped = tidy.wrap_env(env, verbose, monitor_wrapper, cls._rescales_actions)
        check_action_space(
            cls.__name__, wrapped.action_space, cls.recipe_class.action_spaces, cls._action_space_advice
        )
        return wrapped

    def _follow_env_spaces(self) -> None:
        """Translate for the present environment or, without one, for that of the saved model."""
        if self.env is not None:
            wrapper = tidy.tidy_wrapper(self.env)
            self._original_spaces = None if wrapper is None else wrapper.original_spaces

    def get_env(self) -> VecEnv | None:
        """The vectorized environment, under its own spaces."""
        return self.env if (wrapper := tidy.tidy_wrapper(self.env)) is None else wrapper.venv

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        self._restore_normalization(env)
        with tidy.keeping_observations(self.observation_space):
            super().set_env(env, force_reset)
        self._follow_env_spaces()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        resets, normalizer = reset_num_timesteps or self._last_obs is None, self._vec_normalize_env
        self._use_normalization()
        if self.recipe.cost_keys(self):
            take_six_values(self.env)
        check_before_learning(self.policy, normalizer, self._mask_key)
        result = super()._setup_learn(
            plain_scalars(total_timesteps), callback, reset_num_timesteps, *args, **kwargs
        )
        self.recipe.on_training_start()
        checked = self._checked(self.env)
        if resets:
            if self._constraints is not None:
                self._constraints.on_reset(range(self.n_envs))
            self._last_state, self._last_obs = None, checked.after_reset(self._last_obs)
            self._last_original_obs = original_observation(normalizer, self._last_obs)
        else:
            checked.continue_from(self._checked_env)
            checked.check_observation(self._last_obs)
        self._checked_env = checked
        if self._expects_masks and not checked.has_masks:
            raise ValueError(masks.NOT_OFFERED)
        self._masks_from_env = checked.has_masks
        return result

    def _checked(self, env: Any) -> VecCheckFinite:
        needs, originals = self.recipe.needs(), self._stores_originals or self._constraints is not None
        return VecCheckFinite(env, self.policy, needs, self.use_masking, self._mask_key, originals)

    def _checked_for(self, env: VecEnv) -> VecCheckFinite:
        if self._checked_env is None or self._checked_env.venv is not env:
            self._checked_env = self._checked(env)
        return self._checked_env

    # Normalization

    @cached_property
    def _normalization(self) -> Normalization:
        return Normalization(self._statistics, self.observation_space)

    def get_normalizer(self) -> VecNormalize | None:
        """The ``VecNormalize`` statistics that belong to the weights, or None if there are none.

        A model that was loaded without an environment has them too. ``predict`` takes what their
        ``normalize_obs`` gives.
        """
        layers = self._normalization.layers or normalizers(self.env)
        if len(found := [layer for layer in layers if layer.norm_obs]) > 1:
            raise ValueError("Observations pass through more than one VecNormalize.")
        return next(iter(found or layers), None)

    def _restore_normalization(self, env: Any) -> None:
        """Raise unless ``env`` normalizes as the weights expect, and give it their statistics."""
        if env is None or isinstance(getattr(env, "envs", [None])[0], tidy.SpacesOnly):
            return
        require_same_normalization(self._normalizes_observations, self._n_updates > 0, env)
        if self._normalization.layers:
            self._normalization.attach(env)

    def _use_normalization(self) -> None:
        """Before training: from here on, the environment's statistics are the model's."""
        require_same_normalization(self._normalizes_observations, self._n_updates > 0, self.env)
        wrappers = observation_normalizers(self.env)
        if self._n_updates and not self._normalization.layers and any(map(is_unused, wrappers)):
            raise ValueError(
                "This model's file holds no statistics, and this VecNormalize is new. Restore the one that "
                "it trained with, by VecNormalize.load."
            )
        self._normalization.attach(self.env)
        self._normalizes_observations = bool(wrappers)
        for layer in normalizers(self.env):
            leave_normalized(self.policy, layer.norm_obs and (layer.norm_obs_keys or True), layer.norm_reward)

    def _normalize_like(self, env: Any) -> bool:
        """Give an environment for evaluation the model's statistics. Returns whether they differed."""
        require_same_normalization(self._normalizes_observations, self._n_updates > 0, env)
        return self._normalization.copy_to(env)
