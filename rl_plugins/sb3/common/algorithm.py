"""What every class adds to its SB3 base: a recipe, and the agent and the updates that it gives."""

import inspect
import json
import os
import time
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import Tensor, nn

from rl_plugins._migrations.models import upgrade_settings
from rl_plugins._util.formats import FORMAT_VERSION
from rl_plugins._util.library_code import are_library_code, is_untouched
from rl_plugins._util.plain import plain_scalars
from rl_plugins.learner import Learner
from rl_plugins.learner.gradients import members
from rl_plugins.learner.graph.cache import Mode, checked_mode
from rl_plugins.modules import Agent, Alarm
from rl_plugins.modules.safety.action_shield import require_shieldable
from rl_plugins.recipes.base.recipe import Recipe, in_group
from rl_plugins.recipes.base.settings import WHOLE_FROM_0
from rl_plugins.recipes.constraints import Limit, constraints_of
from rl_plugins.recipes.parts.constraints import Constraints, require_shield_for
from rl_plugins.recipes.parts.units import leave_normalized
from rl_plugins.recording import flush_recordings
from rl_plugins.sb3.common.acting import Actor, Choice, predicting_agent
from rl_plugins.sb3.common.constraints import alarmed, take_six_values
from rl_plugins.sb3.common.env import masks
from rl_plugins.sb3.common.env import spaces as tidy
from rl_plugins.sb3.common.env.checks import (
    VecCheckFinite,
    check_action_space,
    check_before_learning,
    require_finite_observation,
)
from rl_plugins.sb3.common.env.normalization import (
    normalizers,
    observation_normalizers,
    original_observation,
    with_finals,
)
from rl_plugins.sb3.common.env.serving import Served, evaluated_env, watching
from rl_plugins.sb3.common.interruption import Interruption
from rl_plugins.sb3.common.io import drop_in, files
from rl_plugins.sb3.common.io.export import ExportedPolicy, exported
from rl_plugins.sb3.common.io.saved_statistics import (
    Normalization,
    is_unused,
    normalizes_observations,
    require_same_normalization,
)
from rl_plugins.sb3.common.policy import AgentPolicy, Observation, State, predict
from rl_plugins.sb3.common.settings import Setting, check_settings, setting
from rl_plugins.sb3.common.views import NetworksView, RunView


class Algorithm(BaseAlgorithm):
    """Runs ``recipe_class`` under SB3. The recipe's settings are the model's arguments and attributes.

    Weights, targets included, belong to the policy. The agent and the loss only refer to them, and are built
    anew when they change.
    """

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

    # Acting

    def predict(
        self,
        observation: Observation,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
        *,
        return_alarm: bool = False,
    ) -> Any:
        """The action, and the ``state`` to pass in at the next step. ``state=None`` starts an episode.

        Args:
            action_masks: marks the valid actions, as in sb3-contrib.
            return_alarm: also return the ``Alarm`` of the model's shield, as a third value.
        """
        served = evaluated_env()
        env = served.env if served is not None and served.is_first_step else None
        if env is not None and self._normalize_like(env) and isinstance(env, VecNormalize):
            observation = env.normalize_obs(env.get_original_obs())
        if env is not None and self.recipe.cost_keys(self):
            take_six_values(env)
        served = served or self._served
        if action_masks is None and served is not None and self.use_masking:
            action_masks = served.read_masks()
        if action_masks is None and self._expects_masks:
            raise ValueError(masks.FORGOTTEN)
        seen = self._tidy(observation)
        require_finite_observation(self.policy, seen, self.recipe.needs().padding)
        with self._serving(served):
            actions, state = self._predict(seen, state, episode_start, deterministic, action_masks)
            alarm: Alarm | None = None
            if return_alarm or (self._constraints is not None and self._constraints.shield is not None):
                actions, alarm = alarmed(self, seen, actions, action_masks)
        if seen is not observation and self._original_spaces is not None:
            actions = tidy.original_action(actions, self._original_spaces[1])
        return (actions, state, alarm) if return_alarm else (actions, state)

    @contextmanager
    def masks_from(self, env: Any) -> Iterator[None]:
        """Within this, ``predict`` obeys the ``action_masks()`` or ``info["action_mask"]`` of ``env``.

        Masks in ``info`` are known from the first ``reset`` or ``step`` within the block.
        """
        with watching(env) as served, self._serving(served):
            yield

    @contextmanager
    def _serving(self, served: Served | None) -> Iterator[None]:
        previous, self._served = self._served, served
        try:
            yield
        finally:
            self._served = previous

    def _served_env(self) -> Any:
        """The environment that ``predict`` is acting in, as far as that is known."""
        return self.env if self._served is None else self._served.env

    def observe(
        self,
        state: State | None,
        observation: Observation,
        action: Any,
        reward: Any,
        next_observation: Observation,
    ) -> State | None:
        """Tell the agent what happened, and get the ``state`` for the next ``predict``.

        Observations and actions are as in ``predict``, single or batched, and rewards as the environment paid
        them. An agent with nothing to learn from a transition returns ``state`` unchanged.
        """
        if not isinstance(self.policy, AgentPolicy):
            return state
        seen = self._tidy(observation)
        if seen is not observation and self._original_spaces is not None:
            action = tidy.tidy_action(action, self._original_spaces[1])
        return self.policy.observe(state, seen, action, reward, self._tidy(next_observation))

    def _predict(
        self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any
    ) -> tuple[np.ndarray, State | None]:
        if action_masks is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        agent = predicting_agent(self.policy, self._agent(), has_mask=True)
        return predict(self.policy, agent, observation, state, episode_start, deterministic, action_masks)

    def _deterministic_actions(self, state: State | None) -> np.ndarray:
        """Those where the environments stand."""
        return self._predict(self._last_obs, state, self._last_episode_starts, True, self._present_mask())[0]

    def _action_mask(self, observation: Any) -> Tensor | None:
        """The valid actions, if the observation says."""
        return None if self.action_mask_key is None else self.policy.action_mask(observation)  # type: ignore[operator]

    def _present_mask(self) -> Tensor | None:
        """The valid actions where the environments stand."""
        if self._masks_from_env and self.env is not None:
            return self._checked_for(self.env).action_masks()
        return self._action_mask(self._last_obs)

    def _tidy(self, observation: Any) -> Any:
        """An observation of the environment's own space, as one of the model's."""
        if self._original_spaces is None or observation is self._last_obs:
            return observation
        if observation is getattr(tidy.tidy_wrapper(self.env), "latest_observation", None):
            return observation
        return tidy.tidy_observation(observation, self._original_spaces[0])

    @cached_property
    def _actor(self) -> Actor:
        return Actor(self.observation_space)

    @property
    def _acting_mode(self) -> Mode:
        """gSDE keeps its noise outside the policy's modules."""
        return False if self.use_sde else self.compile

    def _start_acting(self, callback: BaseCallback) -> bool:
        """At a rollout's start. Returns whether a callback or a subclass may look on, or edit the model."""
        has_callback = not is_untouched(callback, ConvertCallback) or callback.callback is not None  # type: ignore[attr-defined]
        has_user_hooks = has_callback or not are_library_code(type(self))
        self._expect(is_alone=not has_user_hooks)
        return has_user_hooks

    def _expect(self, is_alone: bool) -> None:
        self._actor.expect(is_alone)
        if self._constraints is not None:
            self._constraints.expect(is_alone)

    def _act(self, state: State | None, is_first: Any, agent: Agent | None = None) -> Choice:
        """The agent's choice at the last observation. Any mask is among its columns, as ``action_masks``."""
        if self.policy.training:
            self.policy.set_training_mode(False)
        mode, mask = self._acting_mode, self._present_mask()
        agent, module = agent or self._agent(), self._acting_module()
        choice = self._actor(agent, module, mode, self.device, self._last_obs, state, is_first, mask)
        if mask is not None:
            choice.columns["action_masks"] = mask
        return choice

    def _step_env(self, env: VecEnv, actions: np.ndarray) -> Any:
        """From here until ``_is_mid_step`` is cleared, the model does not know where the environments are."""
        if self._interruption.is_pending:
            raise KeyboardInterrupt
        start, self._is_mid_step = time.perf_counter(), True
        outcome = self._checked_for(env).step(actions)
        self._seconds["env"] += time.perf_counter() - start
        return outcome

    def _observed(
        self, state: State | None, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, infos: Any
    ) -> State | None:
        """The agent's state once it has seen what ``actions`` led to from the last observation."""
        if not (state and self._agent().observes):
            return state
        following = with_finals(new_obs, infos)
        return self.policy.observe(state, self._last_obs, actions, rewards, following)  # type: ignore[operator]

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Around ``learn``: however it ends, the model can be saved and resumed."""
        self._interruption, self._is_mid_step = Interruption(), False
        try:
            with self._interruption.deferred():
                yield
        finally:
            self._expect(is_alone=False)
            if self._is_mid_step:
                self._last_obs = None  # the next learn() resets the environments
            flush_recordings()

    # Training

    @contextmanager
    def _timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[activity] += time.perf_counter() - start

    def _update(self, *arguments: Any) -> Any:
        """The recipe's ``update``, at the scheduled learning rate."""
        start, recipe = time.perf_counter(), self.recipe
        self._update_learning_rate(recipe.networks.optimizer)
        try:
            return recipe.update(*arguments)
        finally:
            self._seconds["optimizing"] += time.perf_counter() - start

    def _update_learning_rate(self, optimizers: Any) -> None:
        """The recipe sets the rates of its own optimizers. Any others get the scheduled one, as in SB3."""
        rate = self.recipe.set_learning_rates(self.lr_schedule(self._current_progress_remaining))
        self.logger.record("train/learning_rate", rate)
        if optimizers is not (own := self.recipe.networks.optimizer):
            for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
                if optimizer not in members(own):
                    update_learning_rate(optimizer, rate)

    # Logs

    def _record_diagnostics(self) -> None:
        """Runs only when logs are written."""
        figures, logger = self.recipe.logs() | in_group("time", self._seconds), self.logger
        if "train/loss" in figures:
            figures["train/loss"] = logger.name_to_value.get(
                "train/loss", figures["train/loss"]
            )  # SB3's holds
            logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in figures.items():
            logger.record(name, value)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        if self.logger.output_formats or self._custom_logger:  # else nobody can see them
            self._record_diagnostics()
        super().dump_logs(*args, **kwargs)

    # Saving

    def save(
        self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """As in SB3. If this fails or is cut short, a file that was at ``path`` is still whole."""
        self._note_statistics()
        with files.replacing(path, "zip") as file:
            super(Algorithm, drop_in.for_saving(self)).save(file, exclude, include)

    def _note_statistics(self) -> None:
        self._statistics = self._normalization.state(self.env)
        if self._statistics:
            self._normalizes_observations = any(layer["observations"] for layer in self._statistics)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        """As in SB3. The weights of a file come with its ``VecNormalize`` statistics."""
        if isinstance(load_path_or_dict, dict):
            return self._set_parameters(load_path_or_dict, exact_match, device)
        with files.reading(load_path_or_dict, "zip", files.MODEL) as file:
            with zipfile.ZipFile(file) as archive:
                saved = json.loads(archive.read("data"))
            normalized = saved.get("_normalizes_observations")
            if self.env is not None:
                require_same_normalization(normalized, bool(saved.get("_n_updates")), self.env)
            self._set_parameters(load_from_zip_file(file, False, device=device)[1], exact_match, device)
        if saved.get("_statistics"):
            self._statistics, self._normalizes_observations = saved["_statistics"], normalized
            vars(self).pop("_normalization", None)
            self._restore_normalization(self.env)

    def _set_parameters(self, parameters: Any, exact_match: bool, device: torch.device | str) -> None:
        """Weights that learned without constraints can go behind new ones."""
        parameters = dict(parameters)
        require_shield_for(saved := parameters.pop("_constraints", None), self._constraints)
        if self._constraints is not None:
            parameters["_constraints"] = saved or {}
        super().set_parameters(parameters, exact_match, device)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names, variables = super()._get_torch_save_params()
        return names + ["_constraints"] * (self._constraints is not None), variables

    def export(self, vec_normalize: VecNormalize | str | os.PathLike[str] | None = None) -> ExportedPolicy:
        """The deterministic policy as a module of its own, with any normalization of observations inside.

        ``vec_normalize``, or the path of a saved one, is needed only for a file that holds no statistics.
        """
        return exported(self, vec_normalize)

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3: ``kwargs`` replace saved settings. The file holds pickles, so it must be trusted."""
        inherited = super().load

        def sb3_load(file: Any, objects: dict[str, Any], /, **settings: Any) -> Any:
            try:
                return inherited(file, env, device, objects, print_system_info, force_reset, **settings)
            except (
                KeyError
            ) as error:  # SB3 answers any ValueError by looking for one optimizer, which SAC lacks
                if error.args == ("policy.optimizer",) and isinstance(error.__context__, ValueError):
                    raise error.__context__ from None
                raise

        return drop_in.load(cls, sb3_load, path, env is not None, custom_objects, kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_constraints", *self._all_unsaved()]

    @classmethod
    def _all_unsaved(cls) -> set[str]:
        """Each class lists its own, so that one base cannot hide another's."""
        return {name for base in cls.__mro__ for name in vars(base).get("_unsaved", ())}

    def __getstate__(self) -> dict[str, Any]:
        self._note_statistics()
        unsaved = self._all_unsaved()
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade_settings(self._name, state)  # an older option holds a whole model
        vars(self).update(state)
