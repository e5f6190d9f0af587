"""What the algorithms with many Q heads share."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from tensordict.nn import TensorDictModule
from torch import Tensor

from rl_plugins.objectives import DQNLoss, EnsembleDQNLoss
from rl_plugins.sb3._replay_buffers import Draw, IndexedReplayBuffer
from rl_plugins.sb3.dqn.algorithm import DQN
from rl_plugins.sb3.dqn.ensemble_policies import CnnPolicy, MlpPolicy, MultiInputPolicy

Self = TypeVar("Self", bound="EnsembleDQN")


class EnsembleDQN(DQN):
    """Trains ``n_members`` members, of ``heads_per_member`` heads each, from one buffer with masks."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    heads_per_member: ClassVar[int] = 1
    n_members: int
    prior_scale: float
    mask_probability: float
    act: str
    kappa: float = 0.0

    def _policy_additions(self) -> dict[str, Any]:
        return {
            **super()._policy_additions(),
            "n_members": self.n_members,
            "prior_scale": self.prior_scale,
            "bounded": self.heads_per_member > 1,
            "rule": self.act,
            "kappa": self.kappa,
        }

    def _make_loss(self, network: TensorDictModule, **kwargs: Any) -> DQNLoss:
        return EnsembleDQNLoss(network, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The action and the episode's member: pass that back as ``state``, with ``episode_start``."""
        self.policy.set_rule(self.act, self.kappa)
        return super().predict(*args, **kwargs)

    def _policy_actions(self, exploring: Sequence[int]) -> np.ndarray:
        self._check_mask()
        if (self.act, self.kappa) != (self.policy.rule, self.policy.kappa):
            self.policy.set_rule(self.act, self.kappa)
        members, starts = np.zeros(self.n_envs, np.int64), np.ones(self.n_envs, bool)
        if self._last_state is not None:
            members, starts = self._last_state[0], np.asarray(self._last_episode_starts, bool)
        actions, members = (x.cpu().numpy() for x in self._act(self._last_obs, members, starts))
        self._last_state = (members,)
        return actions

    def _acting_step(self, observation: Any, *state: Tensor) -> Sequence[Tensor]:
        return self.policy.act(observation, *state, False)

    def _needs_own_buffer(self) -> bool:
        return True

    def _complete_buffer(self, buffer: IndexedReplayBuffer) -> None:
        buffer.keep_masks(self.n_members, self.mask_probability)

    def _extra_entries(self, buffer: IndexedReplayBuffer, draw: Draw) -> dict[Any, Any]:
        assert buffer.bootstrap_masks is not None
        masks = np.tile(buffer.bootstrap_masks[draw.first], self.heads_per_member)
        return {**super()._extra_entries(buffer, draw), "bootstrap_mask": masks}

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. The TensorBoard run is named after the class by default."""
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
