"""For MkDocs: adds the tables of settings; and the pages at the top of the repository and each linked source
file, so that no link leaves the site."""

import posixpath
import re
from pathlib import Path
from typing import Any

from griffe import Docstring, DocstringSectionKind
from mkdocs.structure.files import File, Files

from rl_plugins import recipes
from rl_plugins.recipes.xqc import SIZES, Size

ROOT = Path(__file__).resolve().parents[1]
_TOP = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def _page_for(path: str) -> str:
    """From a path in the repository to one in the site."""
    return path.removeprefix("docs/") if path.startswith("docs/") else _TOP.get(path, f"source/{path}.md")


def _listing(path: Path) -> str:
    files = sorted(x for x in path.iterdir() if x.is_file()) if path.is_dir() else [path]
    return "\n".join(
        f"# {x.relative_to(ROOT).as_posix()}\n\n```{x.suffix[1:]}\n{x.read_text('utf-8')}```\n" for x in files
    )


def _default_of(kind: Any, name: str, default: Any) -> str:
    if kind is not recipes.XQC or name not in (*Size._fields, "size"):
        return f"`{default!r}`"
    if name == "size":
        return "; ".join(
            f"`{size!r}`: actor `{x.pi}`, critics `{x.qf}`, {x.n_atoms} atoms" for size, x in SIZES.items()
        )
    return "; ".join(f"`{getattr(x, name)!r}` if {size}" for size, x in SIZES.items())


def settings_tables() -> str:
    """For each recipe, a table of its settings, from the dataclass and the docstrings of its bases."""
    lines = []
    for kind in (getattr(recipes, name) for name in recipes.__all__):
        if not hasattr(kind, "Settings") or kind is recipes.Recipe:
            continue
        meanings = {
            entry.name: " ".join(entry.description.split())
            for base in reversed(kind.Settings.__mro__[:-1])
            for section in Docstring(base.__doc__).parse("google", warnings=False)
            if section.kind is DocstringSectionKind.attributes
            for entry in section.value
        }
        lines += [
            f"### {kind.__name__}'s settings",
            "",
            "| Setting | Default | Range | Meaning |",
            "|---" * 4 + "|",
        ]
        for name, default in kind.Settings.defaults().items():
            allowed, fixed = kind.Settings.rules()[name]
            limits = "; ".join(filter(None, [allowed and allowed.description, fixed and "fixed"]))
            cells = [f"`{name}`", _default_of(kind, name, default), limits, meanings.get(name, "")]
            lines.append("| " + " | ".join(cell.replace("|", "&#124;") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


def on_files(files: Files, config: Any) -> Files:
    linked, tables = set(), settings_tables()

    def relinked(path: str) -> str:
        def replace(link: re.Match[str]) -> str:
            linked.add(target := posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0])))
            return posixpath.relpath(_page_for(target), posixpath.dirname(_page_for(path)) or ".")

        return _LINK.sub(replace, (ROOT / path).read_text("utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(f"docs/{file.src_uri}").replace("<!-- settings -->", tables)
    for path, page in _TOP.items():
        files.append(File.generated(config, page, content=relinked(path)))
    for path in sorted(linked - _TOP.keys()):
        if not path.startswith("docs/") and (ROOT / path).exists():
            files.append(File.generated(config, _page_for(path), content=_listing(ROOT / path)))
    return files
