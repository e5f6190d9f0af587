"""The acting step of training, eager or compiled."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor, nn

from rl_plugins._torch_internals import is_tracing, without_distribution_checks
from rl_plugins.learner.recorder import Pack, Recorder
from rl_plugins.learner.stock import is_library_code
from rl_plugins.sb3._bridge import as_tensor
from rl_plugins.sb3._translation import Translating

_REPLAY_AFTER = 500  # recording takes about as long as this many steps


class DirectActing(BaseAlgorithm):
    """Acts on a ``VecEnv``'s observations, which need none of the checks and reshaping of ``predict``."""

    compile: bool
    _acting_recorder: Recorder | None = None

    def _acting_step(self, observation: Any, *state: Tensor) -> Sequence[Tensor]:
        """The actions for a batch of observations, and whatever else collecting needs."""
        raise NotImplementedError

    def _acting_module(self) -> nn.Module:
        """The module that holds everything that ``_acting_step`` reads."""
        return self.policy

    def _is_acting_traceable(self) -> bool:
        """gSDE keeps its noise outside the policy's modules, and a user's policy might do anything."""
        return not self.use_sde and self._has_stock_acting()

    def _has_stock_acting(self) -> bool:
        """Whether the user has left ``predict`` and the policy's class alone."""
        return (
            is_library_code(type(self.policy))
            and is_library_code(type(self).predict)
            and ("predict" not in vars(self) or isinstance(self.predict, Translating))
            and "predict" not in vars(self.policy)
        )

    def _act(self, observation: Any, *state: np.ndarray | Tensor) -> Sequence[Tensor]:
        if self.policy.training:
            self.policy.set_training_mode(False)
        parts = (
            map(observation.get, self._observation_keys()) if isinstance(observation, dict) else [observation]
        )
        # Arrays are copied, since a features extractor may work in place on what is yet to be stored.
        tensors = [
            as_tensor(x if isinstance(x, Tensor) else np.array(x), self.device) for x in (*parts, *state)
        ]
        if not self._is_acting_traceable():
            return self._act_on_parts(tensors)[0]
        module, recorder = self._acting_module(), self._acting_recorder
        if recorder is None or recorder.module is not module or recorder.compile != self.compile:
            recorder = Recorder(module, self.compile, patience=0 if self.compile else _REPLAY_AFTER)
            self._acting_recorder = recorder
        return recorder(
            self._act_on_parts, list(map(Tensor.contiguous, tensors)) if self.compile else tensors
        )

    def _act_on_parts(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Pack]:
        keys = self._observation_keys()
        observation = dict(zip(keys, tensors, strict=False)) if keys else tensors[0]
        with torch.no_grad(), without_distribution_checks():
            decision = self._acting_step(observation, *tensors[len(keys) or 1 :])
        if is_tracing():
            self._take_distribution()  # a graph would never renew it
        return decision, tuple

    def _take_distribution(self) -> Any:
        """Remove and return the torch distribution that SB3 keeps from the policy's last pass."""
        holder = getattr(self._acting_module(), "action_dist", None)
        return None if holder is None else vars(holder).pop("distribution", None)

    def _observation_keys(self) -> Sequence[str]:
        return list(getattr(self.observation_space, "spaces", ()))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_acting_recorder"]
