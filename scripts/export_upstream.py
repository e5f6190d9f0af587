"""Copy test files, and only the modules that they need, into a package of another name.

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


def imports(source: str) -> Iterator[tuple[str, str]]:
    """Each module of this repository and name that ``source`` imports, docstring examples included."""
    examples = "\n".join(re.findall(r">>> (from .*)", source))
    for node in ast.walk(ast.parse(f"{source}\n{examples}")):
        if (
            isinstance(node, ast.ImportFrom)
            and node.module
            and node.module.split(".")[0] in (PACKAGE, "tests")
        ):
            yield from ((node.module, alias.name) for alias in node.names)


def without_learner(source: str) -> str:
    names = {name for module, name in imports(source) if module == LEFT_BEHIND}
    lines = source.splitlines(keepends=True)
    for node in reversed(ast.parse(source).body):
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        if names & used or (isinstance(node, ast.ImportFrom) and node.module == LEFT_BEHIND):
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            del lines[first - 1 : node.end_lineno]
    return "".join(lines)


def export(tests: list[Path], folder: Path) -> list[Path]:
    """Write the files under ``folder``, and return the repository's paths of those that were copied."""
    sources: dict[Path, str] = {}
    exports: dict[Path, set[str]] = defaultdict(set)
    waiting = list(tests)
    while waiting:
        if (path := waiting.pop()) in sources:
            continue
        sources[path] = without_learner((ROOT / path).read_text(encoding="utf-8"))
        for module, name in imports(sources[path]):
            if (ROOT / (index := Path(*module.split("."), "__init__.py"))).exists():
                homes = {each: home for home, each in imports((ROOT / index).read_text(encoding="utf-8"))}
                if name in homes:
                    exports[index].add(f"from {homes[name]} import {name}\n")
                module = homes.get(name, f"{module}.{name}")
            if not (ROOT / (needed := Path(*module.split(".")).with_suffix(".py"))).exists():
                raise SystemExit(
                    f"{path} imports all of {module}. Import its names, so that they can be traced."
                )
            waiting.append(needed)
    indexes = {parent / "__init__.py": "" for path in sources for parent in path.parents[:-1]}
    indexes |= {index: "".join(sorted(lines)) for index, lines in exports.items()}
    plugins = {Path("conftest.py"): (ROOT / "tests" / "seeding.py").read_text(encoding="utf-8")}
    for path, source in (sources | indexes | plugins).items():
        target = folder / str(path).replace(PACKAGE, NEW_PACKAGE)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(re.sub(rf"\b{PACKAGE}\b(?!/)", NEW_PACKAGE, source), encoding="utf-8")
    return sorted(sources)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("tests", type=Path, nargs="+", help="paths from the repository's root")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already.")
    print(*export(arguments.tests, arguments.folder), sep="\n")
