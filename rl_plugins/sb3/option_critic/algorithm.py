"""Option-Critic as an SB3 on-policy algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torchrl.objectives import ValueEstimators

from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import Option
from rl_plugins.objectives import OptionCriticLoss
from rl_plugins.objectives._networks import LiveNetwork
from rl_plugins.recipes.base.settings import FROM_1, UNIT
from rl_plugins.sb3.common.arguments import pass_on
from rl_plugins.sb3.common.settings import setting
from rl_plugins.sb3.option_critic.collection import OptionCollection
from rl_plugins.sb3.option_critic.policies import MlpPolicy

_FALLING_RATE = LinearSchedule(2e-3, 1e-5, 1.0)
_FALLING_BONUS = LinearSchedule(0.01, 0.0, 1.0)


class OptionCritic(OptionCollection):
    """Option-Critic (Bacon, Harb and Precup 2017) with a deliberation cost (Harb et al. 2018).

    Actions are ``Discrete``, ``MultiDiscrete`` or a ``Box``.
    ``predict`` returns the active option as its state: pass that back in, with ``episode_start``.

    Args:
        learning_rate: a number or a schedule. The default falls linearly, which steadies the final policy.
        n_options: how many options to learn.
        options: a list of ``Option`` to choose from beside those. They are never trained.
        option_duration: the mean number of steps that options should last. The
            deliberation cost is tuned to it.
        n_steps: steps per environment per update. By default, enough for 128 transitions, and at least 5.
        gae_lambda: λ of the returns; 1 gives plain n-step returns.
        ent_coef: weight of the entropy bonus, a number or a schedule. The default falls from 0.01 to 0.
        vf_coef: weight of the critic's loss.
        termination_margin: ξ, by which an option may trail the best and still be pushed to go on.
        deliberation_cost: taken from the reward wherever an option ends, and added to ξ; or a schedule.
        state_value: V in the termination advantage, ``"max"`` or ``"epsilon_greedy"``.
        exploration_fraction: the share of training over which ε, the chance of a random option, falls.
        exploration_final_eps: high by default, since an option that is never tried never improves.
        tau: how far the target network moves at each of its updates.
        target_update_interval: gradient updates between those of the target network.
        max_grad_norm: the largest gradient norm, or None.
        action_mask_key: the part of a Dict observation that marks the valid actions.
        use_masking: whether to obey the environment's ``action_masks()``, if it has that.
        max_grad_value: the largest gradient entry, or None.
        compile: True runs updates and acting as compiled graphs, and ``"trace"`` as traced ones.
            ``"background"`` trains eagerly while it compiles.

    The other arguments are those of SB3's ``A2C``.
    """

    _name = "OptionCritic"
    _rollout_size = 128
    tau: float = setting(UNIT)
    target_update_interval: int = setting(FROM_1)

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = _FALLING_RATE,
        *,
        n_options: int = 4,
        options: Sequence[Option] = (),
        option_duration: float | None = None,
        n_steps: int | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.9,
        ent_coef: float | Schedule = _FALLING_BONUS,
        vf_coef: float = 1.0,
        termination_margin: float = 0.0,
        deliberation_cost: float | Schedule = 0.0,
        state_value: str = "max",
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.3,
        exploration_fraction: float = 0.5,
        tau: float = 1.0,
        target_update_interval: int = 4,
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
        super().__init__(**pass_on(OptionCritic, locals()))

    def _loss_parts(self) -> dict[str, Any]:
        return {**super()._loss_parts(), "target": self.policy.network_target}

    @staticmethod
    def _build_loss(  # type: ignore[override]
        network: Any, target: Any, inputs: Any, outputs: Any, **settings: Any
    ) -> OptionCriticLoss:
        loss = OptionCriticLoss(LiveNetwork(network, inputs, outputs, target), **settings)
        loss.make_value_estimator(ValueEstimators.TDLambda)
        return loss

    def _target_timetable(self) -> tuple[float, int]:
        return self.tau, self.target_update_interval

    def train(self) -> None:
        """One update on the rollout."""
        with self._updating():
            rollout = self.rollout_buffer.as_batch()
            if (memory := self.policy.memory) is not None:
                time = torch.arange(rollout.shape[0], device=self.device).unsqueeze(-1)
                rollout.leaves["continues"] = (time % memory.sequence_length > 0) & ~rollout.leaves["is_init"]
            self._update(rollout)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 10,
        tb_log_name: str = "OptionCritic",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> "OptionCritic":
        return super().learn(
            total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        )
