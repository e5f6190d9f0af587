"""From what ``VecNormalize`` gives, back to what the environment gave."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

Extremes = dict[str | None, tuple[np.ndarray, np.ndarray]]


def widen(extremes: Extremes, observations: Any, normalizer: VecNormalize) -> None:
    """Keep the least and the greatest of each normalized entry of a batch of raw ``observations``."""
    for key, part in _normalized_parts(observations, normalizer).items():
        low, high = extremes.get(key, (np.inf, -np.inf))
        extremes[key] = np.fmin(low, np.fmin.reduce(part)), np.fmax(high, np.fmax.reduce(part))


def unnormalized(observations: Any, normalizer: VecNormalize, extremes: Extremes) -> Any:
    """A batch as it was before ``normalizer``. What that clipped is lost, unless it is its latest batch."""
    raw = normalizer.unnormalize_obs(observations)
    seen, found = (_normalized_parts(x, normalizer) for x in (observations, raw))
    clip = np.float32(normalizer.clip_obs)
    if not any((abs(part) >= clip).any() for part in seen.values()):
        return raw
    if _is_latest(seen, normalizer):
        found = _normalized_parts(normalizer.get_original_obs(), normalizer)
    else:
        warnings.warn(
            f"VecNormalize has clipped this observation at clip_obs={normalizer.clip_obs}, so the GP is "
            "asked about the most extreme value seen in training. Raise clip_obs, or act through "
            "model.export(), which takes raw observations.",
            stacklevel=2,
        )
        for key in found.keys() & extremes.keys():
            part, (low, high) = found[key], extremes[key]
            part = np.where(seen[key] >= clip, np.fmax(part, high), part)
            found[key] = np.where(seen[key] <= -clip, np.fmin(part, low), part)
    return raw | found if isinstance(raw, dict) else found[None]


def _is_latest(seen: dict[str | None, np.ndarray], normalizer: VecNormalize) -> bool:
    latest: Any = getattr(normalizer, "old_obs", ())
    if not len(latest):
        return False
    expected = _normalized_parts(normalizer.normalize_obs(latest), normalizer)
    return all(np.array_equal(part, expected[key], equal_nan=True) for key, part in seen.items())


def _normalized_parts(observations: Any, normalizer: VecNormalize) -> dict[str | None, np.ndarray]:
    if not normalizer.norm_obs:
        return {}
    keys = normalizer.norm_obs_keys
    return (
        {key: observations[key] for key in keys or ()}
        if isinstance(observations, dict)
        else {None: observations}
    )
