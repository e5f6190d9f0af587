"""Run the Python of each tutorial, in the working directory. With --quick, on a few steps and uncompiled."""

import argparse
import re
import time
from pathlib import Path

PAGES = sorted((Path(__file__).resolve().parents[1] / "docs" / "tutorials").glob("*.md"))


def run(page: Path, quick: bool) -> None:
    """Each host's part runs on its own, as a reader would run it."""
    for host, text in zip(
        ("SB3", "TorchRL"), page.read_text("utf-8").split("\n## With TorchRL\n"), strict=True
    ):
        code, start = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), time.perf_counter()
        if quick:
            code = re.sub(r"\d+_000", "128", code).replace("compile=True", "compile='trace'")
        exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
        if not quick:
            print(f"{page.name} took {time.perf_counter() - start:.0f} s with {host}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--pages", nargs="+", choices=[page.stem for page in PAGES])
    arguments = parser.parse_args()
    for page in PAGES:
        if arguments.pages is None or page.stem in arguments.pages:
            run(page, arguments.quick)
