"""Each seed's scores, in ``results/<benchmark>.jsonl``, with a digest of the code that gave them."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

import rl_plugins

FOLDER = Path(__file__).parent / "results"
Row = dict[str, Any]


@cache
def code_digest(benchmark: str) -> str:
    """Of the package's source, and the benchmark's own file."""
    files = [*sorted(Path(rl_plugins.__file__).parent.rglob("*.py")), Path(__file__).with_stem(benchmark)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:10]


class Records:
    """One row for each run. A run is a variant, a seed and the benchmark's other arguments."""

    def __init__(self, benchmark: str, folder: Path = FOLDER) -> None:
        self.path, self.code = folder / f"{benchmark}.jsonl", code_digest(benchmark)

    def rows(self) -> list[Row]:
        return list(map(json.loads, self.path.read_text("utf-8").splitlines())) if self.path.exists() else []

    def scores(self, run: Row) -> Row | None:
        """Those of ``run``, if the present code gave them."""
        current = (row for row in self.rows() if row["code"] == self.code and _key(row["run"]) == _key(run))
        return next((row["scores"] for row in current), None)

    def add(self, run: Row, scores: Row) -> None:
        """Replace what ``run`` gave before. Several processes may share the file."""
        with FileLock(self.path.with_suffix(".lock")):
            rows = [row for row in self.rows() if _key(row["run"]) != _key(run)]
            rows.append({"run": run, "scores": scores, "code": self.code})
            lines = sorted(json.dumps(row, default=lambda x: x.tolist()) + "\n" for row in rows)
            (draft := self.path.with_suffix(".draft")).write_text("".join(lines), "utf-8")
            draft.replace(self.path)


def _key(run: Row) -> str:
    return json.dumps(run, sort_keys=True)
