"""Option-Critic's TorchRL files stand alone."""

import re
import subprocess
import sys
from pathlib import Path

from scripts.export_upstream import FUTURE, export, pruned

SCRIPT = Path("sota-implementations/option_critic/option_critic.py")
FILES = [
    *(Path(f"tests/objectives/test_option_{name}.py") for name in ("critic", "actions")),
    SCRIPT,
    SCRIPT.with_name("config.yaml"),
]
# None in sys.modules makes an import fail.
RUN = f"""
import runpy, sys, pytest
sys.modules.update(dict.fromkeys(["rl_plugins", "stable_baselines3", "gpytorch", "ray"]))
if failed := pytest.main(["-q", "--doctest-modules", "-p", "no:hypothesispytest", "tests", "upstream"]):
    sys.exit(failed)
sys.argv = ["", "collector.total_frames=256", "logger.test_episodes=1", "hydra.run.dir=run"]
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


def test_option_critics_files_pass_their_tests_and_train_alone(tmp_path):
    copies = export(FILES, tmp_path)
    package = {path: text for path, text in copies.items() if path.parts[0] == "rl_plugins"}
    helpers = {"_util/plain.py", "_util/observations.py", "_util", "_migrations", "data"}
    assert {path.parts[1] for path in package} - helpers == {"functional", "modules", "objectives"}
    assert all(FUTURE in text and not re.search(r"torch\._|[Ii]nductor", text) for text in package.values())
    (tmp_path / "tests/test_seed.py").write_text("import torch\ndef test(): assert torch.initial_seed() == 0")
    result = subprocess.run([sys.executable, "-c", RUN], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 30
    assert next((tmp_path / "run").rglob("return.csv")).read_text().startswith("256,")


def test_only_what_is_used_travels():
    source = "from math import e, pi\n\n# Why.\nA = e\nB = pi\n\n\ndef f():\n    return B\n"
    assert pruned(source, {"f"}) == f"{FUTURE}\nfrom math import pi\n\nB = pi\n\n\ndef f():\n    return B\n"
