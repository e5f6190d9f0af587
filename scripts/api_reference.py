"""Write docs/api.md from the signatures and docstrings of every name in each package's ``__all__``."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
PACKAGES = "sb3 objectives builders modules data learner trainers recording plot envs functional zoo".split()  # noqa: SIM905
WIDTH = 110


def signature(name: str, function: Any) -> str:
    """As in the source, without annotations, and with the values of named defaults."""
    function = inspect.unwrap(function)
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = definition.args
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = re.sub(r", _init_setup_model=True", "", ast.unparse(arguments))
    text = re.sub(r"(?<==)_[A-Z_]+", lambda match: repr(function.__globals__[match[0]]), text)
    return textwrap.fill(f"{name}({text})", WIDTH, subsequent_indent="    ")


def markdown(docstring: str) -> str:
    """Google-style sections as lists and code blocks."""
    parts = re.split(
        r"^(Args|Attributes|Raises|Returns|Examples):\n((?:    .*\n|\n(?=    ))+)",
        docstring + "\n",
        flags=re.M,
    )
    text = parts[0]
    for title, body, following in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        body = textwrap.dedent(body)
        if title == "Examples":
            text += f"~~~pycon\n{body}~~~\n{following}"
        else:
            text += (
                f"{title}:\n\n" * (title != "Args")
                + re.sub(r"^(\S+):", r"- `\1`:", body, flags=re.M)
                + following
            )
    return text.replace("``", "`").strip()


def own_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Public, documented methods and properties that this package defines."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("rl_plugins")
        if is_ours and not name.startswith("_") and function.__doc__:
            yield name, member if isinstance(member, property) else function


def entry(name: str, value: Any) -> str:
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    # A dataclass's constructor has no source.
    is_written = inspect.isfunction(function) and not function.__code__.co_filename.startswith("<")
    lines = [f"### {name}"]
    if is_written and function.__module__.startswith("rl_plugins"):
        lines.append(f"```text\n{signature(name, function)}\n```")
    lines.append(markdown(inspect.cleandoc(value.__doc__)))
    for member_name, member in own_members(value) if inspect.isclass(value) else ():
        call = (
            member_name if isinstance(member, property) else " ".join(signature(member_name, member).split())
        )
        lines.append(f"**`{call}`**: {markdown(inspect.cleandoc(member.__doc__))}")
    return "\n\n".join(lines)


def page() -> str:
    parts = [
        "# API reference",
        "Built from the docstrings by `make docs`. Methods inherited from TorchRL or SB3 are left out.",
    ]
    parts.append(" · ".join(f"[{name}](#rl_plugins{name})" for name in PACKAGES))
    for name in PACKAGES:
        module = importlib.import_module(f"rl_plugins.{name}")
        parts += [f"## rl_plugins.{name}", markdown(inspect.cleandoc(module.__doc__))]
        parts += [entry(each, getattr(module, each)) for each in sorted(module.__all__)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
