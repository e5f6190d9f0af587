"""Copy tests and scripts, and only the definitions that they need, into a package of another name.

The learner stays behind, with the tests that use it: TorchRL has its own trainer.
"""

import argparse
import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE, NEW_PACKAGE, LEFT_BEHIND = "rl_plugins", "upstream", "rl_plugins.learner"
FUTURE = "from __future__ import annotations\n"  # TorchRL wants it in every file


def read(path: Path) -> str:
    return (ROOT / path).read_text(encoding="utf-8")


def imports(source: str) -> Iterator[tuple[str, str]]:
    """Each module of this repository and name that ``source`` imports, docstring examples included."""
    examples = "\n".join(re.findall(r">>> (from .*)", source))
    for node in ast.walk(ast.parse(f"{source}\n{examples}")):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] in (PACKAGE, "tests"):
            yield from ((node.module, alias.name) for alias in node.names)


def defined(node: ast.AST) -> set[str]:
    """The names that a top-level definition or assignment binds, or one part of an import."""
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def used(node: ast.AST) -> set[str]:
    """The names that it reads, docstring examples included."""
    examples = " ".join(re.findall(r"(?:>>>|\.\.\.) (.*)", ast.unparse(node)))
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} | {
        *re.findall(r"\w+", examples)
    }


def pruned(source: str, wanted: set[str] | None) -> str:
    """``source`` with just the ``wanted`` names and what they use; given None, all that needs no learner."""
    body, lines = ast.parse(source).body, source.splitlines(keepends=True)
    statements = [node for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]
    if wanted is None:
        learner = {name for module, name in imports(source) if module.startswith(LEFT_BEHIND)}
        kept = [node for node in statements if not used(node) & learner]
    else:
        kept = []
        while more := [x for x in statements if x not in kept and (defined(x) & wanted or not defined(x))]:
            kept, wanted = kept + more, wanted.union(*map(used, more))
    needed = set(wanted or ()).union(*map(used, kept))
    for node in reversed(body):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1
        if node not in statements:
            if (names := [alias for alias in node.names if defined(alias) & needed]) != node.names:
                node.names = names
                lines[first : node.end_lineno] = [f"{ast.unparse(node)}\n"] * bool(names)
        elif node not in kept:
            while first and lines[first - 1].startswith("#"):
                first -= 1
            del lines[first : node.end_lineno]
    if ast.get_docstring(ast.parse(source)) is None:
        lines.insert(0, f"{FUTURE}\n")
    else:
        lines.insert(body[0].end_lineno, f"\n{FUTURE}")
    return re.sub(r"\n{4,}", "\n\n\n", "".join(lines)).rstrip() + "\n"


def export(files: list[Path], folder: Path) -> dict[Path, str]:
    """Write the copies under ``folder``, and return them by their paths in the repository."""
    sources = {path: read(path) for path in files}
    wanted: dict[Path, set[str]] = defaultdict(set)
    exports: dict[Path, set[str]] = defaultdict(set)
    waiting = [path for path in files if path.suffix == ".py"]
    while waiting:
        path = waiting.pop()
        sources[path] = pruned(read(path), None if path in files else wanted[path])
        for module, name in imports(sources[path]):
            if (ROOT / (index := Path(*module.split("."), "__init__.py"))).exists():
                homes = {each: home for home, each in imports(read(index))}
                if name not in homes:
                    raise SystemExit(f"{path} imports all of {module}.{name}. Import the names that it uses.")
                module = homes[name]
                exports[index].add(f"from {module} import {name}\n")
            if name not in wanted[needed := Path(*module.split(".")).with_suffix(".py")]:
                wanted[needed].add(name)
                waiting.append(needed)
    packages = {
        parent for path in sources for parent in path.parents[:-1] if path.parts[0] in (PACKAGE, "tests")
    }
    indexes = {index: "".join(sorted(exports[index])) for index in (x / "__init__.py" for x in packages)}
    for path, source in (sources | indexes | {Path("conftest.py"): read(Path("tests/seeding.py"))}).items():
        target = folder / str(path).replace(PACKAGE, NEW_PACKAGE)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(re.sub(rf"\b{PACKAGE}\b(?!/)", NEW_PACKAGE, source), encoding="utf-8")
    return dict(sorted(sources.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("files", type=Path, nargs="+", help="paths from the repository's root")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already.")
    lengths = {path: text.count("\n") for path, text in export(arguments.files, arguments.folder).items()}
    print(*(f"{length:5} {path}" for path, length in lengths.items()), sep="\n")
    print(f"{sum(length for path, length in lengths.items() if path.parts[0] == PACKAGE):5} in the package")
