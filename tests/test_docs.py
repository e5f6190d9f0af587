"""The manual's code runs, at a small size, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from rl_plugins import sb3
from rl_plugins.zoo import checks, files, main
from scripts import run_tutorials
from tests.zoo.test_experiments import InProcess

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/bootstrapped-dqn.md",
        "docs/composing.md",
        "docs/constraints.md",
        "docs/export.md",
        "docs/gp-bounded-dqn.md",
        "docs/moving-from-sb3.md",
        "docs/offline.md",
        "docs/option-dqn.md",
        "docs/options.md",
        "docs/recipes.md",
        "docs/stock-losses.md",
    ],
)
def test_each_python_block_runs_alone(page):
    for block in blocks(page, "python"):
        exec(re.sub(r"\d+_000", "128", block).replace("compile=True", "compile=False"), {})


def test_each_host_fault_is_still_there():
    names = {}
    for block in blocks("docs/host-faults.md", "python"):
        exec(block, names)


def test_the_readmes_commands_and_a_picture_of_their_runs(capsys, monkeypatch):
    monkeypatch.setattr("rl_plugins.zoo.experiment.LocalRun", InProcess)
    lines = [shlex.split(line, comments=True) for line in blocks("README.md", "sh")[0].splitlines()]
    train, report = (words[1:] for words in lines if words[0] == "rl-plugins")
    main([*train, "-n", "64", "--eval-freq", "32", "--eval-episodes", "1", "--seeds", "1"])
    main(report)
    assert "| CartPole-v1 | option_critic |" in capsys.readouterr().out
    exec(blocks("docs/pictures.md", "py")[0], {})
    assert Path("cartpole.png").exists()


def test_the_sample_settings_file():
    Path("sample.yml").write_text(blocks("docs/command-line.md", "yaml")[0])
    assert checks.checked(files.read("sample.yml")["CartPole-v1"], sb3.OptionCritic)["n_timesteps"] == 100_000


@pytest.mark.parametrize("page", run_tutorials.PAGES, ids=lambda page: page.stem)
def test_each_tutorial_runs(page, capsys):
    run_tutorials.run(page, quick=True)
    assert re.search(r"\d", output := capsys.readouterr().out) and "nan" not in output


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_files_that_contributing_names_exist():
    folders = ("", "tests", "tests/sb3", "rl_plugins", "rl_plugins/functional", "rl_plugins/sb3")
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "CONTRIBUTING.md").read_text("utf-8")))
    missing = {name for name in named if not any((ROOT / folder / name).exists() for folder in folders)}
    assert missing == {"test_run.py", "test_save_load.py"}  # SB3-Contrib's
