"""What an algorithm has a buffer keep beside SB3's arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensordict import NestedKey


class Column(NamedTuple):
    """An array ``[buffer_size, n_envs, *shape]``, which is an attribute of the buffer.

    Args:
        key: where a batch has it, if the loss reads it. An agent's column of that name fills it.
        value: fills it instead, from the environments' infos. Steps stored earlier count as empty infos.
    """

    key: NestedKey | None
    dtype: Any
    shape: tuple[int, ...] = ()
    value: Callable[[list[dict[str, Any]]], Any] | None = None
