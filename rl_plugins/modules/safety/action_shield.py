"""A shield for any policy's actions, discrete or continuous, which learns without a model of the cost."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins.functional.acting import mask_scores
from rl_plugins.functional.safety import first_safe_or_best, safe_set
from rl_plugins.modules.features import ObservationFeatures
from rl_plugins.modules.units import ObservationScale
from rl_plugins.modules.values.ensemble import EnsembleMLP

LARGEST_RESERVE = 0.5
_N_MEMBERS, _N_CANDIDATES = 2, 12
_HIDDEN = {spaces.Discrete: (64, 64), spaces.Box: (128, 128)}
_BACKUP_NOISE = 0.2


class Alarm(NamedTuple):
    """What a shield says of an action, or of each in a batch.

    Attributes:
        margin: the worst margin that the shield expects to follow the action taken. A margin is 1 for the
            safest cost so far, 0 at the limit and -1 for a violation.
        intervened: whether the shield replaced the proposed action.
        no_safe_action: whether it judged every action unsafe, and took the least bad.
    """

    margin: Any
    intervened: Any
    no_safe_action: Any


class _NormalizedReLU(nn.Module):
    """Layer norm keeps values bounded far from the data."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, x.shape[-1:]).relu()


def _layers(n_inputs: int, n_outputs: int, n_members: int, hidden: tuple[int, ...]) -> EnsembleMLP:
    """They give 0 at first, so an untrained shield calls nothing safe and prefers no action to another."""
    layers = EnsembleMLP(n_inputs, n_outputs, n_members, hidden, _NormalizedReLU)
    nn.init.zeros_(layers[-1].weight)  # type: ignore[arg-type]
    return layers


class _DiscreteCritic(nn.Module):
    """Gives ``[*, members, actions]``. They share a state's value, which an untried action starts from."""

    def __init__(self, observations: spaces.Space, n_actions: int) -> None:
        super().__init__()
        self.features = ObservationFeatures(observations)
        self.layers = _layers(self.features.size, 1 + n_actions, _N_MEMBERS, _HIDDEN[spaces.Discrete])

    def forward(self, observation: Any) -> Tensor:
        outputs = self.layers(self.features(observation))
        return outputs[..., :1] + outputs[..., 1:] - outputs[..., 1:].mean(-1, keepdim=True)


class _ContinuousCritic(nn.Module):
    """From an observation and ``[*, candidates, size]`` actions to ``[*, members, candidates]``."""

    def __init__(self, observations: spaces.Space, size: int) -> None:
        super().__init__()
        self.features = ObservationFeatures(observations)
        self.layers = _layers(self.features.size + size, 1, _N_MEMBERS, _HIDDEN[spaces.Box])

    def forward(self, observation: Any, actions: Tensor) -> Tensor:
        features = self.features(observation).unsqueeze(-2).expand(*actions.shape[:-1], -1)
        return self.layers(torch.cat([features, actions], -1)).squeeze(-1).transpose(-1, -2)


class _Backup(nn.Module):
    """The safest continuous action, before a tanh."""

    def __init__(self, observations: spaces.Space, size: int) -> None:
        super().__init__()
        self.features = ObservationFeatures(observations)
        self.layers = _layers(self.features.size, size, 1, _HIDDEN[spaces.Box])

    def forward(self, observation: Any) -> Tensor:
        return self.layers(self.features(observation)).squeeze(-2)


def with_backup_noise(action: Tensor) -> Tensor:
    """Without it, the critic would never learn what lies beside the backup's action."""
    return (action + _BACKUP_NOISE * torch.randn_like(action)).clamp(-1, 1)


def require_shieldable(actions: Any) -> None:
    """Whole numbers in a Box would be rounded after the shield had judged them."""
    is_continuous = isinstance(actions, spaces.Box) and np.dtype(actions.dtype).kind == "f"
    if not (isinstance(actions, spaces.Discrete) or (is_continuous and actions.is_bounded())):
        raise ValueError(
            f"A Limit needs Discrete actions or a bounded Box of floats, got {actions}. Map one of those "
            "to it, as with gymnasium.wrappers.TransformAction."
        )


class ActionShield(nn.Module):
    """Lets a proposed action pass if the worst margin to come reaches ``reserve``, and else replaces it.

    A discrete action gives way to the safest. A continuous one moves toward the ``backup`` policy's, as far
    as it must. An action's value is the least of the ``critic``'s members.

    Args:
        action_space: a ``Discrete``, or a ``Box`` in the units of the proposed actions.
    """

    def __init__(self, observation_space: spaces.Space, action_space: Any) -> None:
        require_shieldable(action_space)
        super().__init__()
        self.scale = ObservationScale(observation_space)
        self.reserve = nn.Buffer(torch.tensor(LARGEST_RESERVE))
        self.critic: nn.Module
        size = spaces.flatdim(action_space)
        if isinstance(action_space, spaces.Discrete):
            self.critic, self.backup = _DiscreteCritic(observation_space, size), None
        else:
            self.critic = _ContinuousCritic(observation_space, size)
            self.backup = _Backup(observation_space, size)
            low, high = (torch.tensor(x).flatten().float() for x in (action_space.low, action_space.high))
            self.centre, self.radius = nn.Buffer(high / 2 + low / 2), nn.Buffer(high / 2 - low / 2)
            self.shares = nn.Buffer(torch.linspace(0, 1, _N_CANDIDATES)[:, None], persistent=False)

    def normalized(self, action: Tensor) -> Tensor:
        """A batch of actions as the critic takes them: indices, or vectors in [-1, 1]."""
        if self.backup is None:
            return action.reshape(-1).long()
        offset = action.reshape(-1, len(self.centre)).to(self.centre) - self.centre
        return torch.where(self.radius > 0, offset / self.radius, 0).clamp(-1, 1)

    def forward(
        self, observation: Any, action: Tensor, mask: Tensor | None = None, exploring: bool = False
    ) -> tuple[Tensor, Alarm]:
        """The actions to take in place of a batch of proposed ones, in the same shape and dtype."""
        seen, proposed = self.scale(observation), self.normalized(action)
        if self.backup is None:
            values = mask_scores(self.critic(seen).amin(-2), mask)
            order = torch.stack([proposed, values.argmax(-1)], -1)
            values, candidates = values.gather(-1, order), order.unsqueeze(-1)
        else:
            backup = self.backup(seen).tanh()
            end = with_backup_noise(backup) if exploring else backup
            line = proposed.unsqueeze(-2) + self.shares * (end - proposed).unsqueeze(-2)
            line = torch.cat([line, backup.unsqueeze(-2)], -2) if exploring else line
            values, candidates = self.critic(seen, line).amin(-2), self.centre + self.radius * line
        safe = safe_set(values, self.reserve)
        # With nothing safe, exploring keeps to the noisy line: the backup's own action would teach nothing.
        ranks = (
            torch.cat([values[:, :-1], values[:, :1]], -1)
            if exploring and self.backup is not None
            else values
        )
        chosen = first_safe_or_best(safe, ranks).unsqueeze(-1)
        other = candidates.gather(-2, chosen.unsqueeze(-1).expand(-1, 1, candidates.shape[-1])).squeeze(-2)
        taken = torch.where(chosen > 0, other.to(action), action.reshape(other.shape)).reshape(action.shape)
        return taken, Alarm(values.gather(-1, chosen).squeeze(-1), chosen.squeeze(-1) > 0, ~safe.any(-1))
