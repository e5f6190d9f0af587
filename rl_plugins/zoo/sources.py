"""The user's modules and files that a run reads, and digests of what they hold."""

import ast
import hashlib
import importlib.util
import site
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import rl_plugins

_LIBRARIES = [
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    *rl_plugins.__path__,
]
_BLOCK_BYTES = 2**20


def file_digest(path: str | Path) -> str | None:
    """None if there is no such file."""
    if not Path(path).is_file():
        return None
    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def module_digest(name: str) -> str | None:
    """Of its code, without comments or layout. None if there is no such module."""
    if (path := module_file(name)) is None:
        return None
    return hashlib.sha256(ast.unparse(ast.parse(path.read_bytes())).encode()).hexdigest()


def module_file(name: str) -> Path | None:
    """The Python file of a module, which is not imported."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    except ValueError:  # a module that was made in memory
        return None
    if spec is None:
        return None
    bases = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()] if rest else []
    paths = [path for base in bases for path in (base / "__init__.py", base.with_suffix(".py"))]
    if not rest and spec.origin:
        paths = [Path(spec.origin)]
    return next((path for path in paths if path.suffix == ".py" and path.is_file()), None)


def own_modules(names: Iterable[str]) -> list[str]:
    """The modules that ``names`` such as ``package.module.Class`` lie in and import, except libraries."""
    waiting, seen, found = list(names), set(), []
    libraries = [Path(folder).resolve() for folder in _LIBRARIES]
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if (path := module_file(name)) and not any(map(path.resolve().is_relative_to, libraries)):
            found.append(name)
            waiting += _imports(name, path)
    return sorted(found)


def _imports(name: str, path: Path) -> Iterator[str]:
    package = name.split(".") if path.name == "__init__.py" else name.split(".")[:-1]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)
