"""Stopping NaN and infinite data from the environment before it is stored."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

_FINAL = "terminal_observation"
_FEW = 64  # up to about this many numbers, Python's sum is faster than a NumPy reduction


class FiniteAlgorithm(BaseAlgorithm):
    """Checks each step at a glance, and looks closer only at one that fails that."""

    def _check_step(self, observation: Any, rewards: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Runs on each result of ``env.step``, before it is stored."""
        if not _seems_finite(observation):
            self._check_observation(observation)
        if not math.isfinite(sum(rewards.tolist())):
            self._check_rewards(rewards, infos)
        for info in infos:
            if _FINAL in info and not _seems_finite(info[_FINAL]):
                self._check_final_observation(info)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._setup_learn(*args, **kwargs)
        self._check_observation(self._last_obs)
        return result

    def _check_observation(self, observation: Any) -> None:
        if (fault := self._fault(observation)) is None:
            return
        if (normalizer := self._vec_normalize_env) is not None:  # it spreads one NaN over all environments
            fault = self._fault(normalizer.get_original_obs()) or fault
        name, index, value = fault
        raise self._not_finite(
            "an observation", f"{name}{list(index[1:])} is {value} in environment {index[0]}"
        )

    def _check_rewards(self, rewards: np.ndarray, infos: list[dict[str, Any]]) -> None:
        fills_in, normalizer = hasattr(self, "reward_model"), self._vec_normalize_env
        for given in ([] if normalizer is None else [normalizer.get_original_reward()]) + [rewards]:
            for env, (reward, info) in enumerate(zip(given.tolist(), infos, strict=True)):
                if not math.isfinite(reward) and (info.get("reward_observed", True) or not fills_in):
                    raise self._not_finite("a reward", f"{reward} in environment {env}")

    def _check_final_observation(self, info: dict[str, Any]) -> None:
        if (fault := self._fault(_map(lambda x: np.asarray(x)[None], info[_FINAL]))) is None:
            return
        name, index, value = fault
        where = f"{name}{list(index[1:])} is {value} at the end of an episode"
        if info.get("TimeLimit.truncated", False) or self._reads_terminal_observations():
            raise self._not_finite("an observation", where)
        # Simulators often end an episode because it diverged, and no target reads that state.
        warnings.warn(f"The terminal {where}. It is stored as 0, and not trained on.", stacklevel=2)
        info[_FINAL] = _map(lambda x: np.nan_to_num(x, posinf=0, neginf=0), info[_FINAL])

    def _reads_terminal_observations(self) -> bool:
        return getattr(self, "gp_inputs", None) == "next_state"

    def _fault(self, observations: Any) -> tuple[str, tuple[int, ...], float] | None:
        """The name, index and value of a batch's first entry that is not finite and would reach a network."""
        parts = observations if isinstance(observations, dict) else {None: observations}
        candidate_key = getattr(self, "candidate_key", None)
        for key, part in parts.items():
            bad = ~np.isfinite(part)
            is_candidates = key is not None and key == candidate_key
            if is_candidates:  # padding may hold anything
                bad &= parts[self.action_mask_key][..., None] != 0  # type: ignore[attr-defined]
            if bad.any() and (is_candidates or not self._extractor_copes_with(observations)):
                index = tuple(np.argwhere(bad)[0].tolist())
                return "observation" if key is None else f"observation[{key!r}]", index, float(part[index])
        return None

    @torch.no_grad()
    def _extractor_copes_with(self, observations: Any) -> bool:
        """A user's own features extractor may give NaN a meaning, such as a missing reading."""
        extractor = next((x for x in self.policy.modules() if isinstance(x, BaseFeaturesExtractor)), None)
        if extractor is None or type(extractor).__module__.startswith("stable_baselines3."):
            return False
        tensors = self.policy.obs_to_tensor(observations)[0]
        was_training = extractor.training
        features = extractor.eval()(
            preprocess_obs(tensors, self.observation_space, self.policy.normalize_images)
        )
        extractor.train(was_training)
        return bool(features.isfinite().all())

    def _not_finite(self, what: str, where: str) -> ValueError:
        message = f"The environment gave {what} that is not finite: {where}. Nothing of that step was stored."
        if self._vec_normalize_env is not None and self._vec_normalize_env.training:
            message += " VecNormalize saw it first: reload its statistics before going on."
        return ValueError(message)


def _seems_finite(observation: Any) -> bool:
    """Never true in error. It can be false in error, if a sum overflows."""
    if type(observation) is not np.ndarray:
        if isinstance(observation, dict):
            return all(map(_seems_finite, observation.values()))
        observation = np.asarray(observation)
    if observation.size <= _FEW:
        return math.isfinite(sum(observation.ravel().tolist()))
    return observation.dtype.kind != "f" or bool(np.isfinite(observation).all())


def _map(function: Any, observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: function(part) for key, part in observation.items()}
    return function(observation)
