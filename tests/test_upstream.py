"""Option-Critic's TorchRL files stand alone."""

import re
import subprocess
import sys
from pathlib import Path

from scripts.export_upstream import export

# None in sys.modules makes an import fail.
RUN = """
import sys, pytest
sys.modules.update(dict.fromkeys(["rl_plugins", "stable_baselines3", "gpytorch", "ray"]))
sys.exit(pytest.main(["-q", "--doctest-modules", "-p", "no:hypothesispytest"]))
"""


def test_option_critics_files_pass_their_tests_alone(tmp_path):
    copied = export([Path("tests/objectives/test_option_critic.py")], tmp_path)
    assert {path.parts[1] for path in copied if len(path.parts) > 2} == {
        "functional",
        "modules",
        "objectives",
    }
    (tmp_path / "test_seed.py").write_text("import torch\ndef test(): assert torch.initial_seed() == 0")
    result = subprocess.run([sys.executable, "-c", RUN], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 10
