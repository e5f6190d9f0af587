"""Off-policy VariBAD (Zintgraf et al. 2020; Dorfman et al. 2021).

A trial is a few episodes on one task. One step of it goes as follows:

1. The actor reads the observation, and the mean and spread of a belief about the task
   (``BayesAdaptiveAgent.act``, in ``modules/agents/belief.py``). During the warm-up, actions are random.
2. The transition moves the belief (``observe``, in the same file). Where an episode starts, the belief is
   computed anew from the whole trial, because the encoder has trained in the meantime (``belief_after``).
3. Each episode joins its trial in the buffer (``store``, below). A trial is sampled once it has ended;
   until the first has, the open ones are.
4. One update is due for every four transitions. ``update`` (in ``base/meta.py``) samples whole trials
   (``sample``, below). ``VariBADLoss`` (in ``objectives/meta/varibad.py``) has the encoder's prediction
   error, and the loss of SAC or DQN.
5. ``Learner.update`` (in ``learner/learner.py``) sums those terms, takes one step for all networks, and moves
   the target.

The host only steps the environment and calls these. TorchRL's loop is ``TrialHost.learn`` (in
``adapter/trials.py``), and ``adapter/trial_policy.py`` acts. SB3's is ``OffPolicy.learn`` (in
``sb3/common/off_policy.py``), and ``sb3/meta/trial.py`` acts.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tensordict import TensorDictBase
from torch import nn

from rl_plugins.data import TrialReplayBuffer
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import (
    ContextFeatures,
    FactorEncoder,
    GRUTrialEncoder,
    RegressionEncoder,
    TrialEncoder,
)
from rl_plugins.modules.agents.belief import BayesAdaptiveAgent
from rl_plugins.modules.meta.trial_encoders import BlindEncoder
from rl_plugins.objectives import VariBADLoss
from rl_plugins.recipes.base.meta import EncoderChoice, MetaRecipe, MetaSettings
from rl_plugins.recipes.base.settings import COUNT, Range, setting
from rl_plugins.recipes.parts.episode_plan import EpisodePlan

_ENCODERS = {"factor": FactorEncoder, "regression": RegressionEncoder, "recurrent": GRUTrialEncoder}
_ENCODER_RATE_FACTOR = 2.5
# A graph holds a copy of the GRU for each step of a trial.
_LONGEST_UNROLLED = 64


@dataclass(kw_only=True)
class VariBADSettings(MetaSettings):
    """VariBAD's settings, beside those that it shares with PEARL.

    Attributes:
        encoder: ``"factor"``, ``"regression"`` or the paper's ``"recurrent"``; None keeps the prior, as a
            baseline. Or a ``TrialEncoder`` class of your own.
        predicts: what may differ between tasks: ``"reward"``, ``"dynamics"`` or ``"both"``.
        kl_coef: for the recurrent encoder, the weight of KL(q_t ‖ q_t-1).
        trial_episodes: how many episodes a visit to a task lasts. The belief runs through them all.
        hindsight: the share of replayed transitions that get a later belief of their trial.
        buffer_size: transitions kept. The oldest trials go first.
        encoder_learning_rate: by default, 2.5 times ``learning_rate``.
    """

    encoder: EncoderChoice = "factor"
    predicts: str = setting("both", fixed=True)
    latent_dim: int = 4
    kl_coef: float = 0.1
    trial_episodes: int = setting(2, COUNT)
    hindsight: float = setting(0.25, Range("at least 0 and below 1", lambda x: 0 <= x < 1))


class VariBAD(MetaRecipe):
    """VariBAD: adapts to a new task step by step, in its first episode. ``env`` runs a ``TaskCycle``.

    Examples:
        >>> import gymnasium as gym
        >>> from torchrl.envs import GymWrapper
        >>> from rl_plugins.envs import TaskCycle
        >>> def points(goals):
        ...     return GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0"), goals))
        >>> recipe = VariBAD(points([[1, 0], [0, 1]]), seed=0, learning_starts=40)
        >>> recipe.trainer(total_frames=48, progress_bar=False).train()
        >>> recipe.evaluate(points([[1, 1]]), n_episodes=2).shape  # [task, episode]
        (1, 2)
    """

    Settings = VariBADSettings
    settings: VariBADSettings
    agent_class = BayesAdaptiveAgent
    loss_class = VariBADLoss
    encoder_layers = (64, 64)
    encoder_settings = ("encoder", "latent_dim", "predicts")

    # The encoder

    @staticmethod
    def make_encoder(  # type: ignore[override]
        features: ContextFeatures,
        observation_size: int,
        action_size: int,
        hidden: Sequence[int],
        _activation: type[nn.Module],
        encoder: EncoderChoice,
        latent_dim: int,
        predicts: str,
    ) -> TrialEncoder:
        """These encoders need a smooth activation, so they keep their own."""
        sizes = (observation_size, action_size, latent_dim)
        if encoder in _ENCODERS:
            return _ENCODERS[encoder](*sizes, hidden, features=features, predicts=predicts)  # type: ignore[index]
        if encoder is not None and not callable(encoder):
            raise ValueError(f"encoder must be one of {[*_ENCODERS, None]} or a class, got {encoder!r}.")
        built = (encoder or BlindEncoder)(*sizes, features=features, predicts=predicts)
        return BayesAdaptiveAgent.checked_encoder(built)

    # Playing a trial

    def episode_plan(self) -> EpisodePlan:
        """Every episode adds to the belief, and starts from all earlier ones. The first has the prior."""
        return EpisodePlan(prior=0, context=math.inf, total=self.settings.trial_episodes)

    # Keeping it

    def make_buffer(self, n_tasks: int | None) -> TrialReplayBuffer:
        return TrialReplayBuffer(self.settings.buffer_size)

    def start_trials(self, envs: list[int], tasks: list[int], n_tasks: int | None) -> list[int]:
        """Each environment has one open trial. The buffer need not know its task."""
        return envs

    @staticmethod
    def store(buffer: TrialReplayBuffer, key: int, steps: TensorDictBase, is_context: bool) -> None:
        buffer.go_on(key, steps)

    def end_trials(self, keys: list[int] | None = None) -> None:
        self.replay.end_trials(keys)

    # Training on it

    def can_sample(self) -> bool:
        return bool(len(self.replay))

    def sample(self, batch_size: int) -> TensorDictBase:
        return self.replay.sample(self.derived.tasks_per_update, batch_size)

    def loss_coefficients(self) -> dict[str, float]:
        return super().loss_coefficients() | {"hindsight": self.settings.hindsight}

    def learning_rates(self, rate: float) -> dict[str, float]:
        return {"encoder": _ENCODER_RATE_FACTOR * rate} | super().learning_rates(rate)

    def knows_batch_shape(self) -> bool:
        return super().knows_batch_shape() and len(self.replay.lengths) > 0

    def compile_mode(self) -> Mode:
        is_unrolled = self.settings.compile and isinstance(self.networks.encoder, GRUTrialEncoder)
        if is_unrolled and self.replay.padded_length > _LONGEST_UNROLLED:
            warnings.warn(
                "Updates run eagerly: the recurrent encoder's graph would be too large for trials of over "
                f"{_LONGEST_UNROLLED} steps.",
                stacklevel=2,
            )
            return False
        return super().compile_mode()
