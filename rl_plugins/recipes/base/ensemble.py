"""What the algorithms with many Q heads share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from rl_plugins._util.tensors import observation_tensors
from rl_plugins.data.transitions import Transitions
from rl_plugins.functional.bounds import select_bound
from rl_plugins.learner import UpdateResult
from rl_plugins.modules import Agent, ObservationScale, RewardScale
from rl_plugins.modules.agents.values import EnsembleAgent, NoisyAgent
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.objectives import EnsembleDQNLoss
from rl_plugins.recipes.base.settings import COUNT, SHARE, WEIGHT, Range, Rule, setting
from rl_plugins.recipes.dqn import DQN, DQNSettings, QNetworks
from rl_plugins.recipes.parts import ensemble
from rl_plugins.recipes.parts.calibration import Calibration
from rl_plugins.recipes.parts.units import output_layers

_AUTO_OR_WEIGHT = Range(f"'auto', or {WEIGHT.description}", lambda x: x == "auto" or WEIGHT.holds(x))


@dataclass(kw_only=True)
class EnsembleSettings(DQNSettings):
    """The settings of every ensemble.

    Attributes:
        n_members: the size of the ensemble.
        prior_scale: ``"auto"`` follows the scale of observations and returns, and 0 means no priors. Another
            number is the weight of each member's prior, in a network that works in the environment's units.
        mask_probability: the chance that a member trains on a given transition.
        loss_function: squared by default; with Huber's, Q diverged on CartPole.
    """

    buffer_size: int = 100_000
    loss_function: str = "l2"
    n_members: int = setting(20, COUNT, fixed=True)
    prior_scale: float | str = setting("auto", _AUTO_OR_WEIGHT)
    mask_probability: float = setting(0.9, SHARE)

    def __setattr__(self, name: str, value: Any) -> None:
        """Only an SB3 model can reweigh its priors: a weight update would not tell a collector's workers."""
        if name == "prior_scale" and vars(self).get("_is_live") and value != self.prior_scale:
            Rule(fixed=True).refuse_change(name, self.prior_scale, "recipe")
        super().__setattr__(name, value)


class EnsembleNetworks(QNetworks):
    """``q_net`` gives ``[*, heads, actions]``. With ``bounded``, each member has three heads."""

    def __init__(self, q_net: nn.Module, noisy: bool, bounded: bool) -> None:
        super().__init__(q_net, noisy)
        self.bounded, self.reward_units = bounded, RewardScale()

    def chooser(self, rule: str, kappa: float = 0.0) -> EnsembleAgent:
        """How the heads choose under ``rule``."""
        return ensemble.ensemble_agent(self.q_net, rule, kappa, self.bounded)

    def set_training_mode(self, mode: bool) -> None:
        ensemble.set_ensemble_mode(self.q_net, mode)
        vars(self)["training"] = mode


class _Indices(nn.Flatten):
    """A discrete observation stays an index, which the first layer looks up."""

    def __init__(self, size: int) -> None:
        super().__init__(0)
        self.size = size


class EnsembleDQN(DQN):
    """Trains ``n_members`` members from one buffer, each on its share of the transitions."""

    Settings = EnsembleSettings
    settings: EnsembleSettings
    loss_class = EnsembleDQNLoss
    bounded: ClassVar[bool] = False  # whether each member has a lower, a middle and an upper head
    _calibration: Calibration | None = None

    # Networks

    def build_networks(  # type: ignore[override]
        self,
        q_net: nn.Module | None = None,
        net_arch: Sequence[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
    ) -> EnsembleNetworks:
        """The ensemble with its priors, its target and Adam.

        Args:
            q_net: your own module, from a batch of observations to ``[batch, heads, actions]`` values, such
                as an ``EnsembleQNetwork``. It brings its own priors, and any with ``"auto"`` are calibrated.
            net_arch: each member's hidden layers; by default two of 50, or 64 with bounds or ``index_dim``.
        """
        settings = self.settings
        if q_net is None:
            q_net = self._default_network(net_arch, activation_fn, **self.sharing())
        elif net_arch is not None or settings.dueling or settings.prior_scale not in ("auto", 0):
            raise ValueError("net_arch, dueling and prior_scale shape the default network, and not your own.")
        elif settings.prior_scale == 0 and Calibration(q_net).scales is not None:
            raise ValueError("Your network has prior_scale='auto'. Pass that to the recipe too.")
        return EnsembleNetworks(q_net, settings.noisy, self.bounded)

    def sharing(self) -> dict[str, Any]:
        """``index_dim`` and ``optimism``, if the members can share one network."""
        return {}

    def _default_network(
        self, hidden: Sequence[int] | None, activation: type[nn.Module], **sharing: Any
    ) -> nn.Module:
        settings, layout, index_dim = self.settings, self.layout(), sharing.get("index_dim")
        space = layout.context_space

        def make_features() -> nn.Module | None:
            if isinstance(space, spaces.Discrete):
                return _Indices(int(space.n))
            return None if space is None else ObservationFeatures(space)

        whole, is_auto = self.problem.observation_space, settings.prior_scale == "auto"
        return ensemble.ensemble_network(
            layout,
            make_features,
            ensemble.default_hidden(self.bounded, index_dim) if hidden is None else hidden,
            activation,
            n_members=settings.n_members,
            bounded=self.bounded,
            prior_scale=settings.prior_scale,
            scales=ensemble.ensemble_scales(whole, layout, index_dim) if is_auto else None,
            input_scale=ObservationScale(whole, self.needs().padding) if settings.prior_scale == 0 else None,
            noisy=settings.noisy,
            dueling=settings.dueling,
            index_input=isinstance(space, spaces.Discrete),
            **sharing,
        )

    def with_noise(self, agent: Agent, chooser: EnsembleAgent) -> Agent:
        """``agent``, with new noise in ``chooser``'s network at each step if that is ``noisy``."""
        return NoisyAgent(agent, chooser.network) if self.settings.noisy else agent  # type: ignore[arg-type]

    # Storing

    def column_settings(self) -> tuple[Any, ...]:
        return *super().column_settings(), self.settings.n_members, self.settings.mask_probability

    def declare_columns(self, buffer: Transitions) -> None:
        """Which members train on a transition is drawn once, as it is stored."""
        super().declare_columns(buffer)
        buffer.keep_masks(self.settings.n_members, self.settings.mask_probability)
        self.calibration.adopt(buffer)

    # Training

    @property
    def calibration(self) -> Calibration:
        """The part that measures steps for the present network."""
        if self._calibration is None or self._calibration.q_net is not self.networks.q_net:
            self._calibration = Calibration(self.networks.q_net)
        return self._calibration

    def calibrate(self, only_if_due: bool = True) -> None:
        """Let the network's units follow the stored steps, unless a number has taken the place of "auto"."""
        calibration = self.calibration
        if self.settings.prior_scale != "auto":
            calibration.hold()
        elif not only_if_due or calibration.is_due(self.replay):
            calibration.measure(self.replay, self.loss, self.units)  # type: ignore[arg-type]

    @property
    def scales_units(self) -> bool:  # type: ignore[override]
        """With "auto", the calibration does that."""
        return self.settings.prior_scale != "auto" or self.calibration.scales is None

    def value_layers(self) -> list[nn.Module]:
        if self.settings.prior_scale != 0:
            return []
        return output_layers(self.networks.q_net) + output_layers(self.networks.q_net_target)

    def reward_unit(self) -> Tensor | None:
        """With priors, the network gives its values in the environment's units itself."""
        return self.networks.reward_units.typical if self.settings.prior_scale == 0 else None

    def on_step(self) -> None:
        """The members act once the warm-up is over, which may be before the first update."""
        if not self.progress.updates and self.progress.steps >= self.settings.learning_starts:
            self.calibrate()
        super().on_step()

    def update(self, n_updates: int, batch_size: int) -> list[UpdateResult]:
        self.calibrate()
        return super().update(n_updates, batch_size)

    def offline_updates(self, n_updates: int, pessimism: float) -> Iterator[int]:
        self.calibrate(only_if_due=False)
        yield from super().offline_updates(n_updates, pessimism)

    # Asking

    def as_batch(self, observations: Any) -> Any:
        """What a query is given, as tensors ``[n_obs, ...]`` on the networks' device.

        That is a TensorDict of the environment's entries; or one observation or a batch of them, as arrays or
        tensors, with indices for what is discrete.
        """
        if isinstance(observations, TensorDictBase):
            observations = self.host.entries.observation(observations)
        space: Any = self.layout().space_for(observations, self.problem.observation_space)
        for key, part in space.items() if isinstance(space, spaces.Dict) else [(None, space)]:
            shape = tuple(np.shape(observations if key is None else observations[key]))
            if shape[len(shape) - len(part.shape or ()) :] != part.shape:
                raise ValueError(f"{key or 'An observation'} has the shape {part.shape}, but got {shape}.")
        return observation_tensors(observations, space, (-1,), self.problem.device)

    @torch.no_grad()
    def q_values(self, observations: Any) -> Tensor:
        """Each head's values, ``[n_obs, heads, actions]``. Nothing is masked, and any noise is off."""
        self.networks.set_training_mode(False)
        with set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True):
            values = self.networks.q_net(self.as_batch(observations))
        return values if (unit := self.reward_unit()) is None else unit * values

    def q_mean_std(self, observations: Any) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of Q over the members, each ``[n_obs, n_actions]``.

        With reward bounds, they are those of the middle heads.
        """
        values = self.q_values(observations)
        members = select_bound(values, "middle") if self.bounded else values
        return members.mean(-2), members.std(-2, correction=0)
