"""What the algorithms with many Q heads share."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import ExplorationType, set_exploration_type

from rl_plugins._util.batch import as_tensordict
from rl_plugins.data.transitions import single_steps
from rl_plugins.functional.bounds import select_bound
from rl_plugins.modules import Agent
from rl_plugins.objectives import EnsembleDQNLoss
from rl_plugins.recipes.base.settings import COUNT, FINITE, SHARE, WEIGHT, Range
from rl_plugins.sb3.common.arguments import by_name
from rl_plugins.sb3.common.policy import Observation
from rl_plugins.sb3.common.replay_buffers import IndexedReplayBuffer
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.common.sizes import check_replay_sizes
from rl_plugins.sb3.dqn.algorithm import DQN
from rl_plugins.sb3.dqn.ensemble_policies import CnnPolicy, MlpPolicy, MultiInputPolicy

_AUTO_OR_WEIGHT = Range(f"'auto', or {WEIGHT.description}", lambda x: x == "auto" or WEIGHT.holds(x))
_MOST_UNMEASURED, _MEASURED_AT_ONCE = 256, 2**20  # steps; numbers in their observations


class EnsembleDQN(DQN):
    """Trains ``n_members`` members, of ``heads_per_member`` heads each, from one buffer with masks."""

    policy_aliases = by_name(MlpPolicy, CnnPolicy, MultiInputPolicy)
    heads_per_member: ClassVar[int] = 1
    n_members: int = setting(COUNT, fixed=True)
    prior_scale: float | str = setting(_AUTO_OR_WEIGHT, on_change="_rescale_priors")
    mask_probability: float = setting(SHARE)
    act: str = setting()
    kappa: float = setting(FINITE)
    _has_scales = False  # it stays so if a number takes the place of "auto"

    def _policy_additions(self) -> dict[str, Any]:
        self._has_scales = self._has_scales or self.prior_scale == "auto"
        return {
            **super()._policy_additions(),
            **({"has_scales": True} if self._has_scales else {}),
            "n_members": self.n_members,
            "prior_scale": self.prior_scale,
            "bounded": self.heads_per_member > 1,
            "rule": self.act,
            "kappa": self.kappa,
        }

    def _rescale_priors(self, scale: Any) -> None:
        if scale == "auto":
            raise AttributeError("A live model cannot change to prior_scale='auto'. Build a new model.")
        if not (scale and self.prior_scale):
            raise AttributeError(
                "prior_scale=0 means no prior networks, so a live model cannot change to or from it."
            )
        self.policy.prior_scale = self.policy.q_net.scale = self.policy.q_net_target.scale = scale

    def _loss_parts(self) -> dict[str, Any]:
        return {**super()._loss_parts(), "kind": EnsembleDQNLoss}

    @property
    def _scales(self) -> Any:
        """None for a user's own network, which has no use for measurements."""
        return getattr(self.policy.q_net, "scales", None) if self._has_scales else None

    def _train_on_replay(self, gradient_steps: int, batch_size: int) -> list[dict[str, Any]]:
        self._calibrate_if_due()
        return super()._train_on_replay(gradient_steps, batch_size)

    def _start_offline(self, gradient_steps: int) -> None:
        super()._start_offline(gradient_steps)
        self._calibrate(1)

    def _calibrate_if_due(self) -> None:
        self._calibrate(min(_MOST_UNMEASURED, self._n_stored() / 8))

    def _calibrate(self, least: float) -> None:
        """Measure the new steps, if there are at ``least`` so many."""
        if (scales := self._scales) is None:
            return
        if self.prior_scale != "auto":
            scales.is_fixed.fill_(True)
            return
        buffer = self._own_buffer()
        if not scales.count:  # new weights, beside an old buffer
            buffer.n_unmeasured = buffer.size()
        if buffer.n_unmeasured * buffer.n_envs < least:
            return
        rows, envs = buffer.newest_steps(buffer.n_unmeasured)
        size = max(_MEASURED_AT_ONCE // max(spaces.flatdim(self.observation_space), 256), 1)
        for start in range(0, len(rows), size):
            draw = single_steps(rows[start : start + size], envs[start : start + size])
            samples = buffer.samples_at(draw, self._vec_normalize_env)
            batch = as_tensordict(buffer.batch_at(draw))
            is_unknown = torch.from_numpy(~buffer.reward_observed[draw.first]).to(self.device)
            usual = scales.means[0] if is_unknown.all() else samples.rewards[~is_unknown].mean()
            batch["next", "reward"] = torch.where(is_unknown[:, None], usual, samples.rewards)
            self.learner.loss.calibrate(batch)
        buffer.n_unmeasured = 0

    @torch.no_grad()
    def q_mean_std(self, observations: Observation) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of Q over the members, each ``[n_obs, n_actions]``.

        With reward bounds, they are those of the middle heads. Nothing is masked, and any noise is off.
        """
        self.policy.set_training_mode(False)
        with set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True):
            values = self.q_net(self._as_tensors(observations))
        members = select_bound(values, "middle") if self.heads_per_member > 1 else values
        return members.mean(-2).cpu().numpy(), members.std(-2, correction=0).cpu().numpy()

    def _as_tensors(self, observation: Observation) -> Any:
        return self.policy.obs_to_tensor(self._tidy(observation))[0]

    def _agent(self) -> Agent:
        self._pass_on_rule()
        return self.policy.agent

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        """As ``DQN.predict``, by the rule that ``act`` names. The ``state`` is the episode's member."""
        self._pass_on_rule()
        return super().predict(*args, **kwargs)

    def _pass_on_rule(self) -> None:
        """Not as each is assigned, since ``act`` and ``kappa`` are only valid together."""
        if (self.act, self.kappa) != (self.policy.rule, self.policy.kappa):
            self.policy.set_rule(self.act, self.kappa)

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> Any:
        """Among candidates, an untrained member has a taste for some features, and follows it all episode.

        That finds rewards which random picks never would, before small ones have set the priors' scale.
        """
        is_coherent = self.candidate_key is not None and self.act == "member" and self.prior_scale == "auto"
        if is_coherent and self.num_timesteps < learning_starts and self._n_stored():
            self._calibrate_if_due()
            learning_starts = 0
        return super()._sample_action(learning_starts, *args, **kwargs)

    def _acts_at_every_step(self) -> bool:
        return True

    def _check_sizes(self) -> None:
        check_replay_sizes(self, self.n_members, f" with n_members={self.n_members}")

    def _buffer_settings(self) -> tuple[Any, ...]:
        return self.n_members, self.mask_probability

    def _declare_columns(self, buffer: IndexedReplayBuffer) -> None:
        buffer.keep_masks(self.n_members, self.mask_probability)
        if self._scales is not None and self._vec_normalize_env is None:
            index = buffer.newest_steps(buffer.size())
            rewards = buffer.rewards[index][: max(len(index[0]) - buffer.n_unmeasured * buffer.n_envs, 0)]
            if (rewards > float(self._scales.high)).any():  # another model measured these
                buffer.n_unmeasured = buffer.size()
