"""From a model's observations back to the environment's own, which are what an option is written for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage

from rl_plugins._util.spaces import module_name
from rl_plugins.modules.options.given import for_each
from rl_plugins.sb3.common.env.normalization import observation_normalizers
from rl_plugins.sb3.common.env.spaces import VecTidySpaces, parts_of
from rl_plugins.sb3.common.io.statistics import normalization_statistics, unnormalized


class OwnUnits:
    """Undoes what SB3 and ``VecNormalize`` do to an observation. A saved one keeps the statistics."""

    _acting: VecNormalize | None = None

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.model_space = self.observation_space = observation_space
        self.action_space = action_space
        self._normalizer: VecNormalize | None = None
        self._saved_statistics: dict[Any, Any] = {}

    def follow(self, env: Any) -> None:
        if env is None:
            return
        if len(normalizers := observation_normalizers(env)) > 1:
            raise ValueError("Given options cannot see through more than one VecNormalize.")
        if not normalizers and self._statistics():
            raise ValueError("This model trained under VecNormalize, and this environment has none.")
        self._normalizer, self._saved_statistics = next(iter(normalizers), None), {}
        self._statistics()  # raises now if they do not fit
        while isinstance(env, VecTransposeImage | VecTidySpaces):
            env = env.venv
        self.observation_space, self.action_space = env.observation_space, env.action_space

    @contextmanager
    def acting_in(self, env: Any) -> Iterator[None]:
        """Within this, the latest observation of ``env`` comes back exactly, and not that of training."""
        previous, self._acting = self._acting, next(iter(observation_normalizers(env)), None)
        try:
            yield
        finally:
            self._acting = previous

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_normalizer": None, "_acting": None, "_saved_statistics": self._statistics()}

    def _statistics(self) -> dict[Any, Any]:
        return self._saved_statistics or normalization_statistics(self._normalizer, self.model_space)

    def of_raw(self, observation: Any) -> Any:
        """A batch of tensors that ``VecNormalize`` has not changed."""
        return _env_observation(observation, self.observation_space, self.model_space)

    def unnormalized(self, observation: Any) -> Any:
        """Exact for the batch that ``VecNormalize`` gave last. Any other must not be clipped."""
        if not (statistics := self._statistics()):
            return observation
        is_dict = isinstance(observation, dict)
        seen = for_each(observation if is_dict else {None: observation}, lambda x: x.numpy(force=True))
        raw, lost = unnormalized(seen, statistics, self._acting or self._normalizer)
        if lost:
            raise ValueError(
                f"VecNormalize has clipped this observation at clip_obs={statistics[next(iter(lost))][-1]}, "
                "so the given options cannot be told the true one. Reset, step and predict within "
                "`with model.masks_from(env):`, so that the model can ask that VecNormalize, or train with "
                "clip_obs=numpy.inf."
            )
        return for_each(raw if is_dict else raw[None], torch.from_numpy)


def _env_observation(observation: Any, space: Any, model_space: Any) -> Any:
    """The inverse of ``model_observation``."""
    if (parts := parts_of(space)) is not None:
        names = {key: module_name(key) for key in parts}
        found = {
            key: _env_observation(observation[x], parts[key], model_space[x]) for key, x in names.items()
        }
        return tuple(found.values()) if isinstance(space, spaces.Tuple) else found
    if is_image_space(model_space) and space.shape != model_space.shape:
        observation = observation.permute(0, 2, 3, 1)
    observation = observation.reshape(-1, *space.shape)
    if space.dtype.kind != "f" and observation.is_floating_point():
        observation = observation.round()
    if np.any(start := getattr(space, "start", 0)):
        observation = observation.cpu().long() + torch.tensor(start)
    return observation.to(getattr(torch, space.dtype.name))
