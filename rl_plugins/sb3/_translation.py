"""Training on tidy spaces, while the user deals in the environment's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import (
    VecEnv,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from rl_plugins.sb3._normalized_integers import store_as_floats
from rl_plugins.sb3._tidy_spaces import (
    ARRAY_SPACES,
    VecTidySpaces,
    only_lacks_axes,
    original_action,
    parts_of,
    tidy_action_space,
    tidy_observation,
    tidy_observation_space,
)

_TAKE_OBSERVATIONS = ("predict", "q_bounds", "reward_bounds", "action_probability_bounds")
_FLATTEN = "wrap the environment in gymnasium.wrappers.FlattenObservation"
# Not an attribute, because SB3 wraps a loaded model's environment before there is a model.
_KEPT: ContextVar[bool] = ContextVar("observations_kept", default=False)


@contextmanager
def keeping_observations(space: spaces.Space | None) -> Iterator[None]:
    """If networks were made for ``space`` although it is untidy, environments are left as they are."""
    token = _KEPT.set(_KEPT.get() or (space is not None and tidy_observation_space(space) is not space))
    try:
        yield
    finally:
        _KEPT.reset(token)


class TranslatedAlgorithm(BaseAlgorithm):
    """Where a space needs tidying, wraps the environment and the methods that take an observation.

    The methods are wrapped on the instance, so that other models pay nothing.
    """

    _original_spaces: tuple[spaces.Space, spaces.Space] | None = None
    _translated: Any = None

    if not TYPE_CHECKING:  # type checkers keep each class's own signature

        def __init__(self, policy: Any, env: Any, *args: Any, **kwargs: Any) -> None:
            space = getattr(env, "observation_space", None)
            extractor = (kwargs.get("policy_kwargs") or {}).get("features_extractor_class", FlattenExtractor)
            # A user's own extractor was written for the environment's scalars.
            is_own = not getattr(extractor, "__module__", "").startswith("stable_baselines3.")
            with keeping_observations(space if is_own and only_lacks_axes(space) else None):
                super().__init__(policy, env, *args, **kwargs)

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:  # type: ignore[override]
        if isinstance(space := getattr(env, "observation_space", None), spaces.Space):
            _check_observation_space(space)
        wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        tidy = (
            tidy_observation_space(wrapped.observation_space),
            cls._tidy_action_space(wrapped.action_space),
        )
        if (_KEPT.get() or tidy[0] is wrapped.observation_space) and tidy[1] is wrapped.action_space:
            return wrapped
        if tidy[0] is not wrapped.observation_space and unwrap_vec_normalize(wrapped) is not None:
            raise ValueError(
                f"VecNormalize would hand the model {wrapped.observation_space} unconverted. Under "
                f"VecNormalize, {_FLATTEN} first."
            )
        return BaseAlgorithm._wrap_env(VecTidySpaces(wrapped, *tidy), verbose)  # transposes a Tuple's images

    @classmethod
    def _tidy_action_space(cls, space: spaces.Space) -> spaces.Space:
        return tidy_action_space(space, rescaled=issubclass(cls, OffPolicyAlgorithm))

    def _tidy_env(self) -> VecTidySpaces | None:
        return None if self.env is None else unwrap_vec_wrapper(self.env, VecTidySpaces)  # type: ignore[return-value]

    def _follow_env_spaces(self) -> None:
        """Translate for the present environment or, without one, for that of the saved model."""
        if (tidy := self._tidy_env()) is not None:
            self._original_spaces = tidy.original_spaces
        elif self.env is not None:
            vars(self).pop("_original_spaces", None)
        for name in _TAKE_OBSERVATIONS:
            if self._original_spaces is not None and hasattr(self, name):
                setattr(self, name, Translating(self, name))
            elif isinstance(vars(self).get(name), Translating):
                delattr(self, name)

    def get_env(self) -> VecEnv | None:
        """The vectorized environment, under its own spaces."""
        return self.env if (tidy := self._tidy_env()) is None else tidy.venv

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        with keeping_observations(self.observation_space):
            super().set_env(env, force_reset)
        self._follow_env_spaces()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, OnPolicyAlgorithm) and self._vec_normalize_env is not None:
            store_as_floats(self.rollout_buffer, self._vec_normalize_env)
        return super()._setup_learn(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_TAKE_OBSERVATIONS, "_translated"]


class Translating:
    """A method of ``model`` that takes the environment's own observations, and returns its own actions."""

    def __init__(self, model: TranslatedAlgorithm, name: str) -> None:
        self.model, self.name = model, name

    def __call__(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        model, method = self.model, getattr(type(self.model), self.name)
        # What comes from the model itself, or from its own wrapper, is tidy already.
        known = (model._last_obs, model._translated, getattr(model._tidy_env(), "latest_observation", None))
        if any(observation is each for each in known):
            return method(model, observation, *args, **kwargs)
        assert model._original_spaces is not None
        observation_space, action_space = model._original_spaces
        model._translated = tidy_observation(observation, observation_space)
        try:
            result = method(model, model._translated, *args, **kwargs)
        finally:
            del model._translated
        return (original_action(result[0], action_space), result[1]) if self.name == "predict" else result


def _check_observation_space(space: spaces.Space) -> None:
    for part in (parts_of(space) or {None: space}).values():
        if parts_of(part) is not None:
            raise ValueError(f"No SB3 algorithm takes the nested observation space {space}: {_FLATTEN}.")
        if not isinstance(part, ARRAY_SPACES):
            raise ValueError(
                f"No SB3 algorithm takes {part} as an observation. Turn it into arrays of a fixed shape, as "
                "with gymnasium.wrappers.TransformObservation."
            )
