"""The replay-buffer transform that feeds a reward model and reads bounds from it."""

from typing import Any, Protocol

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from rl_plugins._util.observations import ObservationKey, as_keys, read_observation
from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.layout import is_n_step
from rl_plugins.data.next_states import next_observation
from rl_plugins.data.padding import real_steps
from rl_plugins.data.transforms import GP_INPUT_KEY, GP_OBSERVED_KEY, STEPS_KEY
from rl_plugins.functional import bounded_rewards
from rl_plugins.functional.bounds import BOUNDS, DEFAULT_BETA, head_rewards, require_beta


class RewardPosterior(Protocol):
    """What the transform needs of ``rl_plugins.modules.RewardModel``."""

    gp: Any

    def inputs(
        self, observation: Any, action: Tensor, next_observation: Any, shape: torch.Size
    ) -> Tensor: ...


def posterior_bounds(gp: Any, inputs: Tensor, beta: float, reward: Tensor, observed: Tensor) -> Tensor:
    """``[*, 3]``: μ - βσ, the reward (μ where it was not observed) and μ + βσ, under ``gp`` as it is now."""
    mean, std = gp.predict(inputs)
    return bounded_rewards(mean.to(reward), std.to(reward), beta, reward, observed)


class GPRewardBounds(Transform):
    """Trains a reward GP on what is stored, and replaces the reward of what is sampled by its bounds.

    Bounds are computed at sampling time, so they follow the current GP. Where ``("next", observed_key)`` is
    false, the stored reward is ignored and the GP's mean stands in. The GP is saved with the buffer.

    Args:
        model: a ``RewardModel``.
        beta: the bounds are μ ± βσ.
        bound: ``"lower"``, ``"middle"`` or ``"upper"`` gives an ordinary ``[*, 1]`` reward, for any loss.
            ``"all"`` gives ``[*, 3 * n_members]``, for an ``EnsembleDQNLoss``.
        n_members: members per bound.
        threshold: that of a ``SafeAction``. A sample then gains ``("next", "safe_actions")``, for the loss's
            ``action_mask_key``. Without that, Q leads to shortcuts that the agent may not take.
        observation_key: one entry, or a list of those that make up an observation.

    With ``NStep``, use ``Compose(NStep(...), GPRewardBounds(...))``: storing runs from right to left.
    """

    @plain_arguments
    def __init__(
        self,
        model: RewardPosterior,
        beta: float = DEFAULT_BETA,
        *,
        bound: str = "all",
        n_members: int = 1,
        threshold: float | None = None,
        observation_key: ObservationKey = "observation",
        action_key: NestedKey = "action",
        reward_key: NestedKey = "reward",
        observed_key: NestedKey = "reward_observed",
        action_mask_key: NestedKey = "action_mask",
    ) -> None:
        if bound not in ("all", *BOUNDS):
            raise ValueError(f"bound must be 'all' or one of {BOUNDS}, got {bound!r}.")
        if n_members < 1 or (n_members > 1 and bound != "all"):
            raise ValueError(f"n_members must be at least 1, and is only for bound='all'; got {n_members}.")
        super().__init__()
        self.model = model
        self.beta = require_beta(beta)
        self.bound, self.n_members = bound, n_members
        self.threshold, self.action_mask_key = threshold, action_mask_key
        self.observation_key, self.action_key = observation_key, action_key
        self.reward_key, self.observed_key = ("next", reward_key), ("next", observed_key)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if is_n_step(tensordict):
            raise ValueError("The GP must see single steps: use Compose(NStep(...), GPRewardBounds(...)).")
        reward, flag = self._reward(tensordict), tensordict.get(self.observed_key, None)
        observed = torch.ones_like(reward).bool() if flag is None else flag.reshape(reward.shape).bool()
        real = real_steps(tensordict).to(reward.device)
        observed = observed & real.reshape(*real.shape, *[1] * (reward.ndim - real.ndim))
        key, following = self.observation_key, None
        if all(tensordict.get(("next", part), None) is not None for part in as_keys(key)):
            following = read_observation(tensordict["next"], key)
        with torch.no_grad():
            inputs = self.model.inputs(
                read_observation(tensordict, key), tensordict[self.action_key], following, reward.shape
            )
        self.model.gp.observe(inputs[observed], reward[observed])
        return tensordict.set(GP_INPUT_KEY, inputs).set(GP_OBSERVED_KEY, observed)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        steps = None  # single steps may have an observation of that name
        if is_n_step(tensordict) and (steps := tensordict.get(STEPS_KEY, None)) is None:
            raise ValueError("Bounds on an n-step reward need each step: use rl_plugins.data.NStep.")
        source = tensordict if steps is None else steps
        reward, observed = self._reward(source), source[GP_OBSERVED_KEY]
        bounds = posterior_bounds(self.model.gp, source[GP_INPUT_KEY], self.beta, reward, observed)
        heads = head_rewards(bounds, None if steps is None else steps["weight"], self.n_members)
        if self.threshold is not None:
            following, mask = tensordict["next"], tensordict.get(("next", self.action_mask_key), None)
            following["safe_actions"] = self.model.allowed_actions(  # type: ignore[attr-defined]
                next_observation(tensordict, self.observation_key),
                self.beta,
                self.threshold,
                heads.shape[:-1],
                None if mask is None else mask.bool(),
            )
        return tensordict.set(
            self.reward_key, heads if self.bound == "all" else heads[..., BOUNDS.index(self.bound), None]
        )

    def _reward(self, data: TensorDictBase) -> Tensor:
        reward = data[self.reward_key]
        if reward.shape[-1:] != (1,):
            raise ValueError(f"{self.reward_key!r} has shape {tuple(reward.shape)}; expected [*, 1].")
        return reward.squeeze(-1)
