"""Pickling what is to be shared: options, and the copies that exports hold."""

import io
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
from torch.optim import Optimizer


def portable_pickle(value: Any, left_out: Iterable[Any] = ()) -> bytes:
    """As ``cloudpickle.dumps``, but code does not name its folder.

    Every optimizer, and each object of ``left_out``, comes back as None.
    """
    _Pickler(content := io.BytesIO(), left_out).dump(value)
    return content.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, left_out: Iterable[Any]) -> None:
        super().__init__(file)
        self.left_out = {id(part): part for part in left_out}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Optimizer) or id(value) in self.left_out:
            return type(None), ()
        if isinstance(value, CodeType):
            return self.dispatch_table[CodeType](value.replace(co_filename=PurePath(value.co_filename).name))
        if isinstance(value, FunctionType):  # cloudpickle's own choice of globals includes __file__
            names = {name: value.__globals__.get(name) for name in ("__name__", "__package__")}
            self.globals_ref.setdefault(id(value.__globals__), names)
        return super().reducer_override(value)
