"""Keeping NaN and infinite rewards and observations out of TorchRL's buffers."""

from collections.abc import Iterator, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from rl_plugins.data.layout import OBSERVED_KEY
from rl_plugins.data.padding import real_steps

_NAMES = ("observation", "reward")


class RequireFinite(Transform):
    """Refuses to store a NaN or infinite reward or observation, and names it.

    It checks every entry that has one of ``names`` in its key, at any depth. Exempt are a collector's
    padding, the observation at which an episode terminated, and a reward whose ``reward_observed`` is false.
    Put it last in a ``Compose``: storing runs from right to left.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10), transform=RequireFinite())
        >>> buffer.extend(TensorDict(observation=torch.tensor([[0.0], [torch.nan]]), batch_size=[2]))
        Traceback (most recent call last):
        ValueError: 'observation' is not finite: nan at [1, 0]. Nothing was stored.
    """

    def __init__(self, names: Sequence[str] = _NAMES) -> None:
        super().__init__()
        self.names = (names,) if isinstance(names, str) else tuple(names)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        require_finite(tensordict, self.names)
        return tensordict


def require_finite(data: TensorDictBase, names: Sequence[str] = _NAMES) -> None:
    """What ``RequireFinite`` does."""
    for key, leaf in data.items(True, True):
        path = (key,) if isinstance(key, str) else key
        if set(path).isdisjoint(names) or not isinstance(leaf, Tensor) or leaf.isfinite().all():
            continue
        bad = ~leaf.isfinite()
        for rows in _exempt_steps(data, path):
            rows = rows.to(bad.device).reshape(*data.shape, *[1] * (bad.ndim - data.ndim))
            bad = torch.where(rows, False, bad)
        if bad.any():
            index = bad.nonzero()[0].tolist()
            raise ValueError(
                f"{key!r} is not finite: {float(leaf[tuple(index)])} at {index}. Nothing was stored."
            )


def _exempt_steps(data: TensorDictBase, path: tuple[str, ...]) -> Iterator[Tensor]:
    """The steps at which no loss reads the entry at ``path``, for each reason that applies."""
    yield ~real_steps(data)
    if path[-1] == "reward":
        if (observed := data.get((*path[:-1], OBSERVED_KEY), None)) is not None:
            yield ~observed.reshape(*data.shape, -1).bool().any(-1)
    elif path[0] == "next" and (terminated := data.get(("next", "terminated"), None)) is not None:
        yield terminated.reshape(*data.shape, -1).bool().all(-1)
