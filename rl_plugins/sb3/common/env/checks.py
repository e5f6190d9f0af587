"""What an algorithm refuses of an environment: action spaces, and NaN or infinite data."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from rl_plugins._util.spaces import WIDEST_ACTIONS
from rl_plugins.recipes.base.run import Needs
from rl_plugins.sb3.common.env.normalization import FINAL, ORIGINAL_FINAL
from rl_plugins.sb3.common.env.stepping import VecTrueSteps

Padding = tuple[str | None, str | None]
_FEW = 64  # up to about this many numbers, Python's sum is faster than a NumPy reduction


def check_action_space(name: str, space: spaces.Space, kinds: tuple[type, ...], advice: str) -> None:
    """SB3's own checks are bare assertions."""
    if not isinstance(space, kinds):
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            advice = "PPO and A2C take it" + ", as do both Option-Critics" * hasattr(space, "nvec") + "."
        elif not isinstance(space, spaces.Box | spaces.Discrete):
            advice = (
                "No SB3 algorithm takes it. Map it to a Box or a MultiDiscrete, which PPO takes, as with "
                "gymnasium.wrappers.TransformAction."
            )
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{name} needs a {names} action space, got {space}. {advice}")
    if isinstance(space, spaces.Box) and not space.is_bounded():
        raise ValueError(
            f"{name} needs finite bounds on its actions, got {space}. Give it a bounded "
            "space, as with gymnasium.wrappers.TransformAction."
        )


def check_before_learning(policy: BasePolicy, normalizer: VecNormalize | None, mask_key: str | None) -> None:
    if normalizer and normalizer.norm_obs and mask_key in (normalizer.norm_obs_keys or ()):
        raise ValueError(f"VecNormalize would rescale the mask: leave {mask_key!r} out of norm_obs_keys.")
    if policy.squash_output and isinstance(policy.action_space, spaces.Box):
        _check_action_width(policy.action_space)


def _check_action_width(space: spaces.Box) -> None:
    """For a policy that stretches [-1, 1] over the bounds."""
    if np.max(space.high.astype(float) / 2 - space.low.astype(float) / 2) * 2 > WIDEST_ACTIONS:
        raise ValueError(
            f"The policy spreads its actions over the whole of {space}, which is unbounded in practice. Give "
            "it the range that matters, as with gymnasium.wrappers.TransformAction."
        )


class VecCheckFinite(VecTrueSteps):
    """Checks each step at a glance, and looks closer only at one that fails that.

    Args:
        policy: its features extractor may give NaN a meaning, such as a missing reading.
        needs: says which values may be anything.
    """

    def __init__(
        self,
        venv: VecEnv,
        policy: BasePolicy,
        needs: Needs,
        reads_masks: bool,
        mask_key: str | None,
        stores_originals: bool,
    ) -> None:
        super().__init__(venv, reads_masks, mask_key, stores_originals, needs.keeps_finals)
        self.policy, self.padding = policy, needs.padding
        self.reads_terminal, self.fills_rewards = needs.reads_terminal, needs.fills_rewards

    def after_reset(self, observation: Any) -> Any:
        self.check_observation(observation := super().after_reset(observation))
        return observation

    def _settled(self, observation: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> Any:
        observation, rewards, dones, infos = super()._settled(observation, rewards, dones, infos)
        if not _seems_finite(observation):
            self.check_observation(observation)
        if not math.isfinite(sum(rewards.tolist())):
            self._check_rewards(rewards, infos)
        for info in infos:
            if self.fills_rewards is False and not info.get("reward_observed", True):
                raise ValueError(
                    "The environment marks a reward as not observed, and this algorithm would learn it as a "
                    "real one. Use GPBoundedDQN, which fills such rewards in, or drop "
                    "info['reward_observed'] in a wrapper. Nothing of that step was stored."
                )
            if FINAL in info and not _seems_finite(info[FINAL]):
                self._check_final_observation(info)
        return observation, rewards, dones, infos

    def check_observation(self, observation: Any) -> None:
        if (fault := self._fault(observation)) is None:
            return
        if (normalizer := self.normalizer) is not None:  # it spreads one NaN over all environments
            fault = self._fault(normalizer.get_original_obs()) or fault
        name, index, value = fault
        raise self._not_finite(
            "an observation", f"{name}{list(index[1:])} is {value} in environment {index[0]}"
        )

    def _check_rewards(self, rewards: np.ndarray, infos: list[dict[str, Any]]) -> None:
        normalizer = self.normalizer
        for given in ([] if normalizer is None else [normalizer.get_original_reward()]) + [rewards]:
            for env, (reward, info) in enumerate(zip(given.tolist(), infos, strict=True)):
                if not math.isfinite(reward) and (
                    info.get("reward_observed", True) or not self.fills_rewards
                ):
                    raise self._not_finite("a reward", f"{reward} in environment {env}")

    def _check_final_observation(self, info: dict[str, Any]) -> None:
        if (fault := self._fault(_map(lambda x: np.asarray(x)[None], info[FINAL]))) is None:
            return
        name, index, value = fault
        where = f"{name}{list(index[1:])} is {value} at the end of an episode"
        if info.get("TimeLimit.truncated", False) or self.reads_terminal:
            raise self._not_finite("an observation", where)
        # Simulators often end an episode because it diverged, and no target reads that state.
        warnings.warn(f"The terminal {where}. It is stored as 0, and not trained on.", stacklevel=2)
        info.pop(ORIGINAL_FINAL, None)
        info[FINAL] = _map(lambda x: np.nan_to_num(x, posinf=0, neginf=0), info[FINAL])

    def _fault(self, observations: Any) -> tuple[str, tuple[int, ...], float] | None:
        return _first_non_finite(self.policy, observations, self.padding)

    def _not_finite(self, what: str, where: str) -> ValueError:
        message = f"The environment gave {what} that is not finite: {where}. Nothing of that step was stored."
        if self.normalizer is not None and self.normalizer.training:
            message += " VecNormalize saw it first: reload its statistics before going on."
        return ValueError(message)


def require_finite_observation(policy: BasePolicy, observation: Any, padding: Padding) -> None:
    """For ``predict``, where a NaN would choose an action in silence."""
    if isinstance(observation, tuple) or _seems_finite(observation):  # SB3 explains what a tuple is
        return
    if (fault := _first_non_finite(policy, _map(np.asarray, observation), padding)) is not None:
        name, index, value = fault
        raise ValueError(f"predict() needs a finite observation, but {name}{list(index)} is {value}.")


def _first_non_finite(
    policy: BasePolicy, observations: Any, padding: Padding
) -> tuple[str, tuple[int, ...], float] | None:
    """The name, index and value of the first entry that is not finite and would reach a network."""
    parts = observations if isinstance(observations, dict) else {None: observations}
    padded_key, mask_key = padding
    for key, part in parts.items():
        bad = ~np.isfinite(part)
        is_padded = key is not None and key == padded_key
        if is_padded:
            bad &= parts[mask_key][..., None] != 0
        if bad.any() and (is_padded or not _extractor_copes_with(policy, observations)):
            index = tuple(np.argwhere(bad)[0].tolist())
            return "observation" if key is None else f"observation[{key!r}]", index, float(part[index])
    return None


@torch.no_grad()
def _extractor_copes_with(policy: BasePolicy, observations: Any) -> bool:
    extractor = next((x for x in policy.modules() if isinstance(x, BaseFeaturesExtractor)), None)
    if extractor is None:
        return False
    tensors, was_training = policy.obs_to_tensor(observations)[0], extractor.training
    features = extractor.eval()(preprocess_obs(tensors, policy.observation_space, policy.normalize_images))
    extractor.train(was_training)
    return bool(features.isfinite().all())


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
