"""``VecNormalize``'s statistics belong to a model's weights: they are saved with them, and restored."""

from copy import copy, deepcopy
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rl_plugins.sb3.common.env.normalization import normalizers, observation_normalizers
from rl_plugins.sb3.common.env.spaces import SpacesOnly

_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
# Several models may share an environment. This says whose statistics each wrapper holds at present.
_OWNERS: WeakKeyDictionary[VecNormalize, object] = WeakKeyDictionary()


class Normalization:
    """A model's statistics. They are those of its environment's wrappers, for as long as it trains there.

    Args:
        saved: what ``state`` gave.
        space: the model's observations.
    """

    def __init__(self, saved: list[dict[str, Any]], space: spaces.Space) -> None:
        self._token = object()
        self._live: list[VecNormalize] = []
        self._kept = [_from_state(layer, space) for layer in saved]

    @property
    def layers(self) -> list[VecNormalize]:
        """One for each ``VecNormalize``, outermost first. Empty if the statistics are not known."""
        is_live = self._live and all(_OWNERS.get(layer) is self._token for layer in self._live)
        return self._live if is_live else self._kept

    def attach(self, env: Any) -> None:
        """Put the statistics into ``env``'s wrappers, and follow those from now on."""
        if wrappers := normalizers(env):
            self.copy_to(env)
            # The shallow copies share the running moments, and keep them if another model takes over.
            self._live, self._kept = wrappers, [_detached(layer) for layer in wrappers]
            _OWNERS.update(dict.fromkeys(wrappers, self._token))

    def copy_to(self, env: Any) -> bool:
        """Make ``env`` normalize as the model expects. Returns whether its observations change."""
        own, wrappers = self.layers, normalizers(env)
        pairs = list(zip([x for x in own if x.norm_obs], observation_normalizers(env), strict=False))
        for source, wrapper in pairs:
            if _shapes(source) != _shapes(wrapper):
                raise ValueError(
                    f"This model normalized observations of the shape {_shapes(source)}, but this "
                    f"VecNormalize takes {_shapes(wrapper)}. Wrap the environment as it was in training."
                )
        # Equal moments are left in place, since the user may share them between environments.
        pairs = [pair for pair in pairs if not same_observation_statistics(*pair)]
        for source, wrapper in pairs:
            _OWNERS.pop(wrapper, None)
            wrapper.obs_rms = deepcopy(source.obs_rms)
            wrapper.clip_obs, wrapper.epsilon = source.clip_obs, source.epsilon
        for source, wrapper in zip(own, wrappers, strict=False):
            if _moments_state(source.ret_rms) != _moments_state(wrapper.ret_rms):
                _OWNERS.pop(wrapper, None)
                wrapper.ret_rms = deepcopy(source.ret_rms)
        return bool(pairs)

    def state(self, env: Any) -> list[dict[str, Any]]:
        """Plain data, which opens without a pickle. A model that has no statistics yet takes ``env``'s."""
        return [_state(layer) for layer in self.layers or normalizers(env)]


def normalizes_observations(model: Any) -> bool | None:
    """Whether any SB3 model trained on normalized observations; None if its file does not tell.

    SB3's own files show only that there may have been a ``VecNormalize``: they keep an original observation
    under one, and in every off-policy model.
    """
    return vars(model).get("_normalizes_observations", False if model._last_original_obs is None else None)


def require_same_normalization(normalized: bool | None, has_trained: bool, env: Any) -> None:
    """Raise if ``env`` gives raw observations to weights that expect normalized ones, or the reverse."""
    normalizes = bool(observation_normalizers(env))
    if normalized and not normalizes:
        raise ValueError(
            "This model trained on normalized observations, and this environment gives raw ones. Wrap it in "
            "VecNormalize, which then gets the model's statistics."
        )
    if normalized is False and has_trained and normalizes:
        raise ValueError(
            "This model trained on raw observations, and this environment normalizes them. Pass "
            "norm_obs=False to VecNormalize, or train a new model."
        )


def same_observation_statistics(first: VecNormalize, second: VecNormalize) -> bool:
    if (first.clip_obs, first.epsilon) != (second.clip_obs, second.epsilon):
        return False
    ours, theirs = _moments(first), _moments(second)
    return ours.keys() == theirs.keys() and all(
        np.array_equal(x.mean, theirs[key].mean) and np.array_equal(x.var, theirs[key].var)
        for key, x in ours.items()
    )


def is_unused(normalizer: VecNormalize) -> bool:
    """Whether it has yet to see an observation."""
    return all(x.count < 1 for x in _moments(normalizer).values())


def _moments(layer: VecNormalize) -> dict[str, RunningMeanStd]:
    """By the key of each normalized part; an observation that is no dict has the key ``""``."""
    if not layer.norm_obs:
        return {}
    return layer.obs_rms if isinstance(layer.obs_rms, dict) else {"": layer.obs_rms}


def _shapes(layer: VecNormalize) -> Any:
    shapes = {key: x.mean.shape for key, x in _moments(layer).items()}
    return shapes.get("", shapes)


def _moments_state(moments: RunningMeanStd) -> dict[str, Any]:
    return {name: np.asarray(getattr(moments, name), float).tolist() for name in ("mean", "var", "count")}


def _state(layer: VecNormalize) -> dict[str, Any]:
    settings = {name: np.asarray(getattr(layer, name)).tolist() for name in _SETTINGS}
    observations = {key: _moments_state(x) for key, x in _moments(layer).items()}
    return {"settings": settings, "observations": observations, "returns": _moments_state(layer.ret_rms)}


def _from_state(state: dict[str, Any], space: Any) -> VecNormalize:
    """A ``VecNormalize`` without an environment."""
    moments = {key: _running_moments(**x) for key, x in state["observations"].items()}
    boxes = {key: spaces.Box(-np.inf, np.inf, x.mean.shape) for key, x in moments.items()}
    if boxes:
        space = boxes[""] if "" in boxes else spaces.Dict({**getattr(space, "spaces", {}), **boxes})
    stand_in = DummyVecEnv([lambda: SpacesOnly(space, spaces.Discrete(1))])
    layer = VecNormalize(stand_in, training=False, **state["settings"])
    layer.obs_rms = cast(Any, moments.get("", moments))
    layer.ret_rms = _running_moments(**state["returns"])
    return _detached(layer)


def _detached(layer: VecNormalize) -> VecNormalize:
    """A shallow copy without the environment. Unlike an unpickled one, it can be copied and saved again."""
    detached = copy(layer)
    detached.class_attributes, detached.returns = {}, np.zeros(layer.num_envs)
    return detached


def _running_moments(mean: Any, var: Any, count: float) -> RunningMeanStd:
    moments = RunningMeanStd(count)
    moments.mean, moments.var = np.array(mean), np.array(var)
    return moments
