"""Settings as short text that is the same in every process, and differs if the settings do."""

import functools
import hashlib
import io
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from rl_plugins.modules import Option
from rl_plugins.zoo.constraints import KINDS, as_call

_DIGEST_LENGTH, _LONGEST_REPR = 10, 60
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__"}


class Description(str):
    """Stands for an object among plain values."""

    def __repr__(self) -> str:
        return str(self)


def short_digest(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[
        :_DIGEST_LENGTH
    ]


def as_text(value: Any) -> str:
    """The ``repr`` of plain values, in which the order of a mapping's keys plays no part."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{as_text(key)}: {as_text(x)}" for key, x in value.items())) + "}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(as_text, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    return repr(value)


class Describer:
    """Replaces each object in a setting by its name, or by a digest of all that it holds.

    Attributes:
        names: what was met that may be importable, such as ``my_wrappers.Noisy``.
        files: the existing files that were named.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.files: set[str] = set()

    def plain(self, value: Any) -> Any:
        if type(value) is dict:
            return {self.plain(key): self.plain(x) for key, x in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.plain, value))
        if isinstance(value, str | os.PathLike):
            self.note(text := str(os.fspath(value)))
            return text
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) in KINDS.values():
            return Description(as_call(value))
        if name := _importable_name(value):
            self.names.add(name)
            return Description(name)
        return Description(f"{_caption(value)}#{self.digest(value)}")

    def note(self, text: str) -> None:
        if os.path.isfile(text):
            self.files.add(text)
        elif re.fullmatch(r"\w+(\.\w+)+", text):
            self.names.add(text)

    def digest(self, value: Any) -> str:
        _CanonicalPickler(stream := io.BytesIO(), self).dump(value)
        return short_digest(stream.getvalue())


class _CanonicalPickler(cloudpickle.Pickler):
    """Leaves out what differs between equal objects: addresses, line numbers and the order of sets."""

    def __init__(self, stream: io.BytesIO, describer: Describer) -> None:
        super().__init__(stream, protocol=4)
        self.describer = describer
        self.met: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # pickle would tell one text used twice from two equal texts
            return b"text " + value.encode(errors="surrogatepass")
        if name := _importable_name(value):
            self.describer.names.add(name)
            return "name", name
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().contiguous().flatten()
            return str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy().tobytes()
        if isinstance(value, set | frozenset):
            return "set", sorted(map(self.describer.digest, value))
        if isinstance(value, CodeType):
            return "code", value.co_code, list(value.co_consts), list(value.co_names), value.co_argcount
        if not isinstance(value, FunctionType | type | Option | torch.nn.Module):
            return None
        if id(value) in self.met:
            return "met", self.met[id(value)][0]
        self.met[id(value)] = len(self.met), value
        return self.parts(value)

    def parts(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            used = {x: value.__globals__[x] for x in _names_in(value.__code__) if x in value.__globals__}
            for constant in (*value.__code__.co_consts, *used.values()):
                if isinstance(constant, str):
                    self.describer.note(constant)
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used
        if isinstance(value, type):
            own = {name: x for name, x in vars(value).items() if name not in _CLASS_BOOKKEEPING}
            own = {name: x for name, x in own.items() if not name.startswith("_abc")}
            return value.__qualname__, list(value.__bases__), own
        return type(value), vars(value)  # these would pickle their tensors within opaque bytes


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _importable_name(value: Any) -> str | None:
    """Of a module, or of a class or function that pickle saves by its name."""
    if isinstance(value, ModuleType):
        return value.__name__
    if not isinstance(value, FunctionType | type) or value.__module__ == "__main__":
        return None
    path, module = value.__qualname__.split("."), sys.modules.get(value.__module__)
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)
    return (
        f"{value.__module__}.{value.__qualname__}"
        if found is value or value.__module__ == "builtins"
        else None
    )


def _caption(value: Any) -> str:
    if isinstance(value, FunctionType | type):
        return value.__name__.strip("<>")
    text = repr(value)
    is_telling = len(text) <= _LONGEST_REPR and text.isprintable() and not re.search(r"0x|[<{]", text)
    return text if is_telling else type(value).__name__
