"""Proximal Option-Critic as an SB3 on-policy algorithm."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch.distributions import Distribution

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.functional.acting import mask_logits
from rl_plugins.functional.option_critic import option_policy, padded
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import Option
from rl_plugins.objectives import ProximalOptionCriticLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.sb3.actor_critic.proximal import Proximal
from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.common.rollout_buffers import sequences
from rl_plugins.sb3.option_critic.collection import OptionCollection
from rl_plugins.sb3.option_critic.policies import MlpPolicy

_FALLING_RATE = LinearSchedule(1e-3, 1e-5, 1.0)


class ProximalOptionCritic(Proximal, OptionCollection):
    """Proximal Option-Critic (Klissarov et al. 2017): PPO within each option, with a deliberation cost.

    Actions are ``Discrete``, ``MultiDiscrete`` or a ``Box``.
    ``predict`` returns the active option as its state: pass that back in, with ``episode_start``.

    Args:
        learning_rate: a number or a schedule. The default falls linearly, which steadies the final policy.
        n_steps: steps per environment per rollout. By default, enough for 2,048 transitions, and at least 5.

    ``n_options``, ``options``, ``option_duration``, ``termination_margin``, ``deliberation_cost``,
    ``state_value``, ``ent_coef`` and the ``exploration_*`` arguments mean what they do in ``OptionCritic``.
    The others are those of ``PPO``.
    """

    _name = "ProximalOptionCritic"
    _rollout_size = 2048
    _has_target = False

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        n_options: int = 2,
        options: Sequence[Option] = (),
        option_duration: float | None = None,
        n_steps: int | None = None,
        batch_size: int = 256,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        target_kl: float | None = None,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float = 0.5,
        termination_margin: float = 0.0,
        deliberation_cost: float | Schedule = 0.0,
        state_value: str = "max",
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.1,
        exploration_fraction: float = 0.5,
        max_grad_norm: float | None = 0.5,
        action_mask_key: str | None = None,
        use_masking: bool = True,
        max_grad_value: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        compile: Mode = False,
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(**pass_on(ProximalOptionCritic, locals()))

    def _loss_parts(self) -> dict[str, Any]:
        return super()._loss_parts() | self._clipping_arguments()

    @staticmethod
    def _build_loss(network: Any, inputs: Any, outputs: Any, **settings: Any) -> ProximalOptionCriticLoss:  # type: ignore[override]
        return ProximalOptionCriticLoss(LiveNetwork(network, inputs, outputs), **settings)

    def train(self) -> None:
        """``n_epochs`` passes over the rollout, or fewer if ``target_kl`` stops them."""
        with self._updating():
            buffer = self.rollout_buffer
            rollout = self._training.learner.loss.add_advantages(as_tensordict(buffer.as_batch()))
            buffer.keep_estimates(rollout)
            rollout = rollout.exclude("next", *self.policy.head_keys)
            if (memory := self.policy.memory) is None:
                self._train_epochs(partial(self._minibatches, FlatBatch.of(rollout.reshape(-1))))
            else:
                steps = FlatBatch.of(rollout)
                self._train_epochs(partial(sequences, steps, self.batch_size, memory.sequence_length))

    def _minibatches(self, rollout: FlatBatch) -> Iterator[FlatBatch]:
        (n,) = rollout.shape
        size = self.batch_size or n  # None means all, as in SB3
        for rows in torch.randperm(n).to(self.device).split(size):
            yield FlatBatch({key: leaf[rows] for key, leaf in rollout.leaves.items()}, (len(rows),))

    def _policy_parts(self, observations: Any, rows: slice) -> Sequence[Distribution]:
        buffer = self.rollout_buffer
        stored = {name: buffer.to_torch(getattr(buffer, name)).flatten(0, 1)[rows] for name in buffer.columns}
        memory = [stored["memory"]] if "memory" in stored else []
        _, _, policies, *scale = self.policy.network(observations, *memory)
        policies, sizes = mask_logits(policies, stored.get("action_masks")), self.policy.action_sizes
        n = self.policy.n_states
        return [
            option_policy(
                padded(policies, n), stored["options"], padded(scale[0], n, 1) if scale else None, sizes
            )
        ]

    def _record_diagnostics(self) -> None:
        super()._record_diagnostics()
        if self._log is not None:
            self._log.record(self, self._policy_parts)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "ProximalOptionCritic",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "ProximalOptionCritic":
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
