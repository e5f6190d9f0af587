"""``VecNormalize``'s statistics, applied to observations and undone."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.sb3.common.env.spaces import parts_of

# An observation that is not a dict has one part, whose key is None.
Parts = dict[str | None, np.ndarray]
Statistics = dict[str | None, tuple[Any, Any, float]]


def normalization_statistics(normalizer: VecNormalize | None, space: Any) -> Statistics:
    """The mean, the standard deviation and the clipping of each normalized part."""
    if normalizer is None or not normalizer.norm_obs:
        return {}
    moments: Any = normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}
    parts = parts_of(space) or {None: space}
    if any(key not in parts or parts[key].shape != x.mean.shape for key, x in moments.items()):
        raise ValueError(
            f"VecNormalize's statistics are for {normalizer.observation_space}, but the model reads {space}. "
            "To export a model, or use it with options, train it with VecNormalize outside any wrapper that "
            "changes observations."
        )
    return {
        key: (x.mean.copy(), np.sqrt(x.var + normalizer.epsilon), float(normalizer.clip_obs))
        for key, x in moments.items()
    }


def normalized(observation: Any, statistics: Statistics, key: str | None = None) -> Any:
    """What ``VecNormalize`` makes of a batch of tensors, given its ``normalization_statistics``."""
    if isinstance(observation, dict):
        return {name: normalized(part, statistics, name) for name, part in observation.items()}
    if key not in statistics:
        return observation
    (mean, std, clip), dtype = statistics[key], torch.promote_types(observation.dtype, torch.float32)
    mean, std = (torch.tensor(x, dtype=dtype) for x in (mean, std))
    return ((observation.to(dtype) - mean) / std).float().clamp(-clip, clip)


def unnormalized(seen: Parts, statistics: Statistics, normalizer: VecNormalize | None) -> tuple[Parts, Parts]:
    """A batch as it was before ``normalizer``, and where its values are lost: ±1 at either end of clipping.

    The batch that ``normalizer`` gave last comes back exactly, and loses nothing.
    """
    found, lost, latest = dict(seen), {}, getattr(normalizer, "old_obs", ())
    for key, (mean, std, clip) in statistics.items():
        part, raw = seen[key], latest[key] if isinstance(latest, dict) else np.asarray(latest)
        is_latest = raw.shape == part.shape and np.allclose(
            ((raw - mean) / std).clip(-clip, clip), part, 0, 1e-6, equal_nan=True
        )
        if not is_latest:
            raw = part * std + mean
            # A whole number, such as a cell, must not come back a rounding error short.
            raw = np.where(abs(raw - raw.round()) <= 4e-7 * (abs(part) * std + abs(mean)), raw.round(), raw)
            if (is_clipped := abs(part) >= np.float32(clip)).any():
                lost[key] = np.sign(part) * is_clipped
        found[key] = raw.copy()
    return found, lost
