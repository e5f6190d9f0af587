"""Learning alike in any units: the scales in an algorithm's networks follow the steps that it collects."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins.data.transitions import Transitions, single_steps
from rl_plugins.modules.units import ObservationScale, RewardScale
from rl_plugins.modules.values.ensemble import WithPrior
from rl_plugins.modules.values.q_layout import QNetwork
from rl_plugins.modules.values.q_networks import Dueling
from rl_plugins.objectives.base.networks import plain

_MOST_UNMEASURED_STEPS = 256
_NUMBERS_AT_ONCE = 2**20
_STILL = 0.05  # a smaller range within an episode, in scaled units, is no movement
_LEAST_DAMPED = 0.2
_JUMP = 2  # smaller changes of the rewards' unit are left to training


class Units:
    """Measures each step once, for every ``ObservationScale`` and the ``reward_units`` of ``networks``.

    The scales are buffers of the networks, and so are saved, exported and sent to workers with the weights.

    Args:
        value_layers: gives the linear layers whose outputs are in units of the typical reward.
    """

    def __init__(self, networks: Any, gamma: float, value_layers: Callable[[], Sequence[nn.Module]]) -> None:
        self.networks, self.gamma, self.value_layers = networks, gamma, value_layers
        self.rewards: RewardScale = networks.reward_units

    def hide_until_measured(self, hidden: bool = True) -> None:
        """For an agent that acts before anything is measured, so that units do not steer those actions."""
        for scale in (column for part in self._observation_scales() for column in part):
            scale.hide_until_measured(hidden)

    def measure(self, steps: TensorDictBase, reward_key: str = "reward", in_order: bool = True) -> None:
        """Take in new ``steps``, whose last dimension is time."""
        self._measure_rewards(steps, reward_key, in_order)
        self._measure_observations(steps)

    def damp_still_columns(self, episode: TensorDictBase, n_moved: dict[str, list[int]], n: int) -> None:
        """After ``measure``, multiply each column's scale by the share of ``n`` episodes in which it moved.

        A column that stands still can identify a training task, which networks then memorize instead of
        inferring. ``n_moved`` holds the counts by part of the observation, and gains ``episode``.
        """
        observation, counted = plain(episode["observation"]), {}
        for scale in self._observation_scales():
            for key, column in zip(scale.keys, scale, strict=True):
                part, name = observation if key is None else observation[key], key or ""
                if column.is_fixed or part.shape[1:] != column.centre.shape:  # the second is an image
                    continue
                if name not in counted:
                    low, high = column(part.to(column.centre)).flatten(1).aminmax(dim=0)
                    counted[name] = (high - low > _STILL).cpu() + torch.tensor(n_moved.get(name, 0))
                    n_moved[name] = counted[name].tolist()
                column.damp((counted[name] / n).clamp(_LEAST_DAMPED, 1).reshape(column.centre.shape))

    @contextmanager
    def around_update(self, rollout: TensorDictBase) -> Iterator[None]:
        """Observations are measured after an on-policy update, which must see them as the agent did."""
        self._measure_rewards(rollout, "reward", in_order=True)
        yield
        self._measure_observations(rollout)

    def follow(self, replay: Any, n_steps: int | None = None) -> None:
        """Measure a replay buffer's new steps, if that is due.

        A user's own buffer gives nothing but samples. Given ``n_steps``, the steps so far, as many are drawn.
        """
        if (rewards := self.rewards).is_fixed:
            return
        is_new = not rewards.count
        if isinstance(replay, Transitions):
            if is_new or is_due(replay, bool(rewards.mean_size)):
                for steps in unmeasured(replay, is_new, rewards.centre):
                    self.measure(steps)
        elif n_steps is not None and (is_new or rewards.count + _MOST_UNMEASURED_STEPS <= n_steps):
            sample = replay.batch_at(replay.draw(_MOST_UNMEASURED_STEPS, 1.0))
            self.measure(as_tensordict(sample), in_order=False)

    @torch.no_grad()
    def _measure_rewards(self, steps: TensorDictBase, key: str, in_order: bool) -> None:
        """Where the unit jumps, as when a rare prize proves real, values stay (van Hasselt et al. 2016)."""
        rewards = self.rewards
        before = float(rewards.typical) if rewards.mean_size else None
        rewards.measure(steps["next", key], steps["next", "terminated"], self.gamma, in_order)
        if before is not None and not 1 / _JUMP < (ratio := before / float(rewards.typical)) < _JUMP:
            for parameter in (x for layer in self.value_layers() for x in layer.parameters()):
                parameter.mul_(ratio)

    def _observation_scales(self) -> list[Any]:
        """One with a ``size`` belongs to an ensemble's priors, and is measured with those."""
        return [x for x in self.networks.modules() if isinstance(x, ObservationScale) and x.size is None]

    def _measure_observations(self, steps: TensorDictBase) -> None:
        """All networks read the same observation, so one measures it for all."""
        first_of: dict[Any, ObservationScale] = {}
        for scale in self._observation_scales():
            kind = (scale.keys, *(part.centre.shape for part in scale))
            if (first := first_of.setdefault(kind, scale)) is scale:
                scale.measure(plain(steps["observation"]))
            else:
                for own, measured in zip(scale.buffers(), first.buffers(), strict=True):
                    own.copy_(measured)


def output_layers(network: nn.Module) -> list[nn.Module]:
    """The last layers of one of this package's Q networks. None are known of any other."""
    if isinstance(network, Dueling):
        return [network.value[-1], network.advantage[-1]]  # type: ignore[index]
    if isinstance(network, WithPrior):
        return output_layers(network.network)
    if isinstance(network, QNetwork):
        head: Any = getattr(network.head, "scorer", network.head)
        return output_layers(head) if isinstance(head, Dueling) else [head[-1]]
    return []


def leave_normalized(networks: Any, observations: Sequence[str] | bool, rewards: bool) -> None:
    """Keep a scale that the user has chosen: of the whole observation or these parts, and of the rewards."""
    for part in networks.modules():
        if isinstance(part, RewardScale) and not part.count:
            part.is_normalized.fill_(rewards)
        elif isinstance(part, ObservationScale):
            scale: Any
            for key, scale in zip(part.keys, part, strict=True):
                if observations if isinstance(observations, bool) else key in observations:
                    scale.leave_alone()


def is_due(replay: Transitions, has_rewards: bool) -> bool:
    """Whether an eighth of the buffer is new, or 256 steps, or the first reward other than 0."""
    if replay.n_unmeasured * replay.n_envs >= min(_MOST_UNMEASURED_STEPS, replay.size() * replay.n_envs / 8):
        return True
    return not has_rewards and bool(replay.rewards[replay.newest_steps(replay.n_unmeasured)].any())


def unmeasured(replay: Transitions, everything: bool, mean_reward: Tensor) -> Iterator[TensorDictBase]:
    """The new steps, or all, in batches of bounded size, and one environment after another.

    For a reward that was not observed, the batch's mean stands in, or else ``mean_reward``.
    """
    newest = replay.newest_steps(replay.size() if everything else replay.n_unmeasured)
    rows, envs = (index.reshape(-1, replay.n_envs).T.ravel() for index in newest)
    size = max(_NUMBERS_AT_ONCE // max(spaces.flatdim(replay.observation_space), 256), 1)
    for start in range(0, len(rows), size):
        draw = single_steps(rows[start : start + size], envs[start : start + size])
        steps = as_tensordict(replay.batch_at(draw))
        if not (observed := torch.from_numpy(replay.reward_observed[draw.first])).all():
            rewards, observed = steps["next", "reward"], observed.to(replay.device)
            mean = rewards[observed].mean() if observed.any() else mean_reward
            steps["next", "reward"] = torch.where(observed[:, None], rewards, mean)
        yield steps
    replay.n_unmeasured = 0


def with_rewards_over(unit: Tensor | None, batch: FlatBatch) -> FlatBatch:
    """``batch``, with its rewards divided by any ``unit``."""
    if unit is None:
        return batch
    rewards = batch.leaves["next", "reward"]
    return batch._replace(leaves=batch.leaves | {("next", "reward"): torch.div(rewards, unit)})
