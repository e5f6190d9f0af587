"""Encoders that give a belief after every step of a trial, and learn by prediction (Zintgraf et al. 2020)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import MLP

from rl_plugins.modules.meta.belief_encoder import BeliefEncoder, as_gaussian
from rl_plugins.modules.meta.context_features import ContextFeatures
from rl_plugins.modules.moments import RunningMoments

PREDICTS = ("reward", "dynamics", "both")


class TrialEncoder(BeliefEncoder):
    """The base of VariBAD's encoders. A row is s, a, r and s' - s.

    A subclass sets ``belief_size``, and defines ``beliefs``, ``posterior`` and ``prediction_error``. Acting
    and training both run the first two.

    Args:
        observation_size: the width of s, after any encoder in ``features``.
        action_size: the width of a; for discrete actions, their number.
        features: must have ``next_observation=True``.
        predicts: what differs between tasks: ``"reward"``, ``"dynamics"`` or ``"both"``.
    """

    # Whether VariBADLoss holds each belief near the one before it.
    has_bottleneck = False

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        latent_dim: int,
        features: ContextFeatures | None = None,
        predicts: str = "reward",
    ) -> None:
        if predicts not in PREDICTS:
            raise ValueError(f"predicts must be one of {PREDICTS}, got {predicts!r}.")
        features = features or ContextFeatures(next_observation=True)
        super().__init__(2 * observation_size + action_size + 1, latent_dim, features)
        self.predicts, self.widths = predicts, [observation_size, action_size, 1, observation_size]
        self.reward_moments, self.change_moments = RunningMoments(), RunningMoments(observation_size)

    def beliefs(self, belief: Tensor, rows: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        """``[*, K, belief_size]``: ``belief`` after each of ``counts`` ``[*, K]`` of the first rows."""
        raise NotImplementedError

    def prediction_error(self, beliefs: Tensor, rows: Tensor) -> Tensor:
        """``[*, K, N]``: how badly each of K beliefs predicts each of N rows of its trial."""
        raise NotImplementedError

    def absorb(self, belief: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
        counts = torch.full_like(belief[..., :1], rows.shape[-2], dtype=torch.long)
        return self.beliefs(belief, rows, mask, counts).squeeze(-2)

    def summary(self, belief: Tensor) -> Tensor:
        """What actor and critics read: the mean of z and its standard deviation, ``[*, 2 · latent_dim]``."""
        mean, variance = self.posterior(belief)
        return torch.cat([mean, variance.sqrt()], -1)

    def track(self, rows: Tensor, mask: Tensor) -> None:
        """Take in the scale of a training batch."""
        *_, reward, change = rows.split(self.widths, -1)
        self.reward_moments.track(reward, mask)
        self.change_moments.track(change, mask)

    def parts(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """s, a, r and s' - s. The last two are standardized, so that their units do not matter."""
        state, action, reward, change = rows.split(self.widths, -1)
        return (
            state,
            action,
            self.reward_moments.standardized(reward),
            self.change_moments.standardized(change),
        )

    def problems(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The inputs and targets of what ``predicts`` names: r from (s, a, s'), and s' - s from (s, a)."""
        state, action, reward, change = self.parts(rows)
        found = {
            "reward": (torch.cat([state, action, state + rows[..., -state.shape[-1] :]], -1), reward),
            "dynamics": (torch.cat([state, action], -1), change.detach()),
        }
        return [problem for name, problem in found.items() if self.predicts in (name, "both")]

    def problem_sizes(self) -> list[tuple[int, int]]:
        """The widths of what ``problems`` returns."""
        return [(len(x), len(y)) for x, y in self.problems(torch.zeros(self.in_features))]

    def decoding_errors(self, decoders: nn.ModuleList, latent: Tensor, rows: Tensor) -> Tensor:
        """``[*, K, N, targets]``, where each problem's decoder reads its input beside one of K latents."""
        shape, errors = (*latent.shape[:-1], rows.shape[-2], -1), []
        for decoder, (inputs, targets) in zip(decoders, self.problems(rows), strict=True):
            pairs = torch.cat([inputs.unsqueeze(-3).expand(shape), latent.unsqueeze(-2).expand(shape)], -1)
            errors.append(decoder(pairs) - targets.unsqueeze(-3))
        return torch.cat(errors, -1)


class GRUTrialEncoder(TrialEncoder):
    """The paper's: a GRU over the trial gives a Gaussian, and decoders predict other steps from a draw of it.

    The GRU is as wide as the last of ``hidden``. The arguments are those of ``RegressionEncoder``.
    """

    has_bottleneck = True

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        latent_dim: int = 4,
        hidden: Sequence[int] = (64, 64),
        activation: type[nn.Module] = nn.SiLU,
        features: ContextFeatures | None = None,
        predicts: str = "reward",
    ) -> None:
        if not hidden:
            raise ValueError("A recurrent encoder needs at least one hidden layer, which sets its width.")
        super().__init__(observation_size, action_size, latent_dim, features, predicts)
        width = self.belief_size = hidden[-1]
        self.embedding = nn.Sequential(nn.Linear(self.in_features, width), activation())
        self.cell = nn.GRUCell(width, width)
        self.head = nn.Linear(width, 2 * latent_dim)
        self.decoders = networks([(x + latent_dim, y) for x, y in self.problem_sizes()], hidden, activation)

    def beliefs(self, belief: Tensor, rows: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        inputs = self.embedding(torch.cat(self.parts(rows), -1))
        states = [belief.reshape(-1, self.belief_size)]
        for row, is_real in zip(inputs.unbind(-2), mask.unbind(-1), strict=True):
            following = self.cell(row.reshape(-1, self.belief_size), states[-1])
            states.append(torch.where(is_real.reshape(-1, 1), following, states[-1]))
        history = torch.stack(states, 1).reshape(*belief.shape[:-1], len(states), self.belief_size)
        return history.gather(-2, counts.unsqueeze(-1).expand(*counts.shape, self.belief_size))

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = as_gaussian(self.head(belief))
        is_informed = (belief != 0).any(-1, keepdim=True)
        return torch.where(is_informed, mean, 0), torch.where(is_informed, variance, 1)

    def prediction_error(self, beliefs: Tensor, rows: Tensor) -> Tensor:
        latent = self.sample(*self.posterior(beliefs))
        return self.decoding_errors(self.decoders, latent, rows).square().sum(-1)


class BlindEncoder(TrialEncoder):
    """Its belief is always the prior: the baseline that cannot adapt."""

    belief_size = 1

    def beliefs(self, belief: Tensor, rows: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        return belief.unsqueeze(-2).expand(*counts.shape, 1)

    def posterior(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        mean = belief.expand(*belief.shape[:-1], self.latent_dim)
        return mean, torch.ones_like(mean)

    def prediction_error(self, beliefs: Tensor, rows: Tensor) -> Tensor:
        return beliefs.expand(*beliefs.shape[:-1], rows.shape[-2])


def networks(sizes: Sequence[tuple[int, int]], hidden: Sequence[int], activation: Any) -> nn.ModuleList:
    """An MLP for each pair of an input's and an output's width."""
    return nn.ModuleList(MLP(x, y, num_cells=list(hidden), activation_class=activation) for x, y in sizes)
