"""SB3's ``RolloutBuffer``, or a user's subclass of it, as a recipe's rollout."""

from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins._util.batch import FlatBatch, as_tensordict
from rl_plugins._util.tensors import as_tensor, observation_leaves, observation_tensors
from rl_plugins.data.rollouts import Estimates, Rollout
from rl_plugins.sb3.common.buffers.rollout_buffers import is_plain

_MOST_COPIED = 2**26  # bytes


class BufferRollout(Rollout):
    """The buffer computes the advantages, and shuffles. ``columns`` are the masks and memories beside it."""

    has_advantages = True

    def __init__(self, buffer: Any, columns: dict[str, list[Tensor]]) -> None:
        self.buffer, self.columns = buffer, columns

    def estimates(self) -> Estimates:
        return Estimates(self.buffer.values, self.buffer.returns, self.buffer.advantages)

    def steps(self) -> FlatBatch:
        buffer, device = self.buffer, self.buffer.device
        shape = (buffer.buffer_size, buffer.n_envs)
        actions = as_tensor(buffer.actions.astype("float32"), device)
        arrays = {
            **observation_leaves(
                observation_tensors(buffer.observations, buffer.observation_space, shape, device)
            ),
            "action": self._as_scored(actions),
            "action_log_prob": buffer.log_probs,
            "state_value": buffer.values,
            "advantage": buffer.advantages,
            "value_target": buffer.returns,
            "is_init": buffer.episode_starts > 0,
            **{name: torch.stack(rows) for name, rows in self.columns.items()},
        }
        n = buffer.size()
        return FlatBatch({key: as_tensor(x, device)[:n] for key, x in arrays.items()}, (n, buffer.n_envs))

    def shuffled(self, size: int | None) -> Iterator[FlatBatch]:
        # SB3's buffers shuffle the same whatever the size, and slices of one copy cost less than many copies.
        buffer = self.buffer
        is_sliced = is_plain(buffer) and buffer.observations.nbytes < _MOST_COPIED
        for sample in buffer.get(None if is_sliced else size):
            entries = {
                **observation_leaves(sample.observations),
                "action": self._as_scored(sample.actions),
                "action_log_prob": sample.old_log_prob,
                "state_value": sample.old_values,
                "advantage": sample.advantages,
                "value_target": sample.returns,
            }
            if not (is_sliced and size):
                yield FlatBatch(entries, (len(sample.actions),))
                continue
            for parts in zip(*(leaf.split(size) for leaf in entries.values()), strict=True):
                yield FlatBatch(dict(zip(entries, parts, strict=True)), (len(parts[0]),))

    def some_steps(self, most: int) -> TensorDictBase | None:
        """Without columns, the buffer's ``get`` may have flattened its arrays already."""
        buffer = self.buffer
        if not (stored := buffer.size() * buffer.n_envs):
            return None
        if self.columns and not buffer.generator_ready:
            return super().some_steps(most)
        rows = slice(0, stored, -(-stored // most))
        observations = observation_tensors(buffer.observations, buffer.observation_space, (-1,), "cpu")
        actions = torch.from_numpy(buffer.actions.reshape(-1, buffer.action_dim).astype("float32"))
        leaves = {**observation_leaves(observations), "action": self._as_scored(actions)}
        picked = {key: leaf[rows].to(buffer.device) for key, leaf in leaves.items()}
        return as_tensordict(FlatBatch(picked, (len(picked["action"]),)))

    def _as_scored(self, actions: Tensor) -> Tensor:
        """The buffer's actions as ``evaluate_actions`` takes them."""
        return (
            actions.squeeze(-1).long() if isinstance(self.buffer.action_space, spaces.Discrete) else actions
        )
