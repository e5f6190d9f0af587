"""Several seeds from one command, their report, and what is made of a trained run."""

import csv
import os
import select
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
from filelock import FileLock

from rl_plugins import sb3
from rl_plugins.zoo import checkpoints, experiment, main, worker
from rl_plugins.zoo.runs import Record, is_finished, steps_done
from tests.zoo.test_cli import SMALL, model_file, train

LINE = "train --algo a2c --env CartPole-v1 -n 40 --eval-episodes 1 --hyperparams n_envs:2"
RUNS = Path("logs/a2c")
OWN_ENV = """
import os
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Fragile(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        if seed == 13:
            raise RuntimeError("the simulator is down")
        return super().reset(seed=seed)

print("GPUs:", os.environ.get("CUDA_VISIBLE_DEVICES"))
gymnasium.register("Fragile-v0", Fragile, max_episode_steps=20)
"""
COSTLY = """
import gymnasium

class Costly(gymnasium.Wrapper):
    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(action == 0)}
"""
FRAGILE = "train --algo a2c --env Fragile-v0 --gym-packages fragile -n 20 --eval-episodes 1 -params n_envs:1"
PARENT = """
import functools, pathlib, subprocess, sys
from rl_plugins.zoo.launchers import LocalRun
subprocess.Popen = functools.partial(subprocess.Popen, close_fds=False)
run = LocalRun(pathlib.Path(sys.argv[1]))
input()
"""
ON_RAY = """
from examples.local_ray import local_ray
from rl_plugins.zoo import experiment, main
from tests.test_ray import assert_ray_stays_on_this_machine
experiment.LocalRun = None
with local_ray(1):
    main()
    assert_ray_stays_on_this_machine()
"""


class InProcess:
    """Stands in for a process, which takes seconds to start."""

    def __init__(self, folder):
        worker.train(folder)

    def is_over(self):
        return True

    def close(self):
        return ""


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step, monkeypatch):
    """Training ends at that step, with no chance to save anything."""
    on_step = checkpoints.Checkpoints._on_step

    def dying(callback):
        if callback.num_timesteps >= step:
            raise Killed
        return on_step(callback)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoints.Checkpoints, "_on_step", dying)
        yield


def planned(line, monkeypatch):
    """The folders of an experiment whose runs have yet to start."""
    folders = []
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "_run_all", lambda plans, *_: folders.extend(plans))
        main(line.split())
    return folders


def test_a_failed_run_is_reported_and_the_others_finish():
    Path("fragile.py").write_text(OWN_ENV)
    with pytest.raises(
        SystemExit, match=r"1 of 2 runs failed.\n.*seed 13: RuntimeError: the simulator is down"
    ):
        main(f"{FRAGILE} --seeds 13 1 --jobs 2".split())
    assert [is_finished(RUNS / f"Fragile-v0_{i}") for i in (1, 2)] == [False, True]


def test_a_worker_ends_when_its_parent_is_killed(monkeypatch):
    (folder,) = planned(f"{LINE} -n {10**9} --seeds 0", monkeypatch)
    reader, writer = os.pipe()  # the worker inherits the writer, which closes when it ends
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, folder], stdin=subprocess.PIPE, pass_fds=[writer]
    ) as parent:
        os.close(writer)
        deadline = time.monotonic() + 120
        while not steps_done(folder) and time.monotonic() < deadline:
            time.sleep(0.1)
        parent.kill()
    assert steps_done(folder) and select.select([reader], [], [], 30)[0] and not is_finished(folder)


def test_running_again_finishes_only_what_is_missing(quick, capsys):
    main(f"{LINE} --seeds 1 2".split())
    first, second = (RUNS / f"CartPole-v1_{i}" for i in (1, 2))
    stamp, expected = (
        (first / "CartPole-v1.zip").stat().st_mtime_ns,
        np.load(second / "evaluations.npz")["results"],
    )
    (second / "unfinished").write_text("7")
    main(f"{LINE} n_envs:1+1 --verbose 0 --seeds 3 2 1".split())
    assert "1 of 3 runs are finished already" in capsys.readouterr().out
    assert (first / "CartPole-v1.zip").stat().st_mtime_ns == stamp and is_finished(second)
    assert np.array_equal(np.load(second / "evaluations.npz")["results"], expected)
    assert [sb3.A2C.load(RUNS / f"CartPole-v1_{i}/best_model.zip").seed for i in (1, 2, 3)] == [1, 2, 3]
    main(f"{LINE} gamma:0.5 --seeds 1".split())
    assert len(list(RUNS.iterdir())) == 4
    (first / "unfinished").touch()
    with FileLock(first / ".lock"), pytest.raises(SystemExit, match="Another command is running"):
        main(f"{LINE} --seeds 1".split())


def test_the_last_evaluation_is_of_the_final_policy(quick, monkeypatch):
    seen = []

    def evaluate(model, *_, **__):
        return [seen.append(model._n_updates) or model._n_updates], [1]

    monkeypatch.setattr("stable_baselines3.common.callbacks.evaluate_policy", evaluate)
    main(f"{LINE} --seeds 1".split())
    found = np.load(RUNS / "CartPole-v1_1/evaluations.npz")
    assert (seen, found["timesteps"].tolist(), found["results"].tolist()) == ([1, 3, 4], [20, 40], [[1], [4]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--jobs 2", "need --seeds"),
        ("--seeds 1 1", "must be different"),
        ("--seeds 1 --jobs 0", "at least 1"),
        ("--seeds 1 --seed 2", "not both"),
        ("--seeds 1 -optimize", "cannot be combined"),
        ("--seeds 1 --algo a2c dqn -params double:True", "A2C has no setting 'double'"),
        ("--seeds 1 --ray local", "joins a cluster"),
        ("--seeds 1 --ray", "joins a cluster"),
        ("--seeds 1 --ray 127.0.0.1:1 --device cuda:1", "Ray chooses"),
    ],
)
def test_mistakes_are_named_before_anything_starts(flags, message, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setattr("ray.init", Mock(side_effect=AssertionError("Ray was started.")))
    with pytest.raises(SystemExit, match=message):
        main(f"{LINE} {flags}".split())
    assert not Path("logs").exists()


def test_a_run_goes_on_in_a_ray_cluster_with_no_gpu_and_its_files_come_back(quick, monkeypatch):
    """In a new process, since a second Ray does not always start in one that has had a first."""
    Path("fragile.py").write_text(OWN_ENV)
    line = f"{FRAGILE} --seeds 1 --eval-freq 5 --save-freq 10"
    with killed_at(15, monkeypatch):
        main(line.split())
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(
        [sys.executable, "-c", ON_RAY, *f"{line} --ray -tb board".split()], env=variables, check=True
    )
    folder = RUNS / "Fragile-v0_1"
    assert is_finished(folder) and not (folder / "checkpoint").exists()
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [5, 10, 15, 20]
    output = (folder / "output.txt").read_text()
    assert "Going on from step 10" in output and "GPUs: -1" in output
    assert list(Path("board/Fragile-v0").glob("a2c_seed1_*/events*"))


def test_the_report_groups_seeds_and_says_what_it_leaves_out(quick, capsys):
    main(f"{LINE} --seeds 0".split())
    for number, (seed, score) in enumerate([(1, 4), (2, 5), (3, 6), (4, 100), (0, 0), (5, 9)], 2):
        folder = Path(shutil.copytree(RUNS / "CartPole-v1_1", RUNS / f"CartPole-v1_{number}"))
        replace(Record.read(folder), seed=seed).write(folder)
        np.savez(folder / "evaluations.npz", timesteps=[20, 40], results=[[0, 0], [score - 1, score + 1]])
    (folder / "unfinished").touch()
    main(f"{LINE} gamma:0.5 --seeds 1".split())
    capsys.readouterr()
    main(["report", "logs", "--formats", "svg"])
    text = capsys.readouterr().out
    assert (
        "| a2c | 40 | 5 | 5 | " in text
        and "| 0, 4, 5, 6, 100 |" in text
        and "| a2c gamma=0.5 | 40 | 1 |" in text
    )
    assert "_7 is unfinished" in text and "_1 has the settings and the seed of" in text
    assert Path("logs/report/CartPole-v1-returns.svg").exists()
    with Path("logs/report/scores.csv").open() as file:
        assert [row["seed"] for row in csv.DictReader(file)].count("1") == 2
    with pytest.raises(SystemExit, match="no finished, evaluated run"):
        main(["report", "logs/report"])


@pytest.mark.parametrize(
    ("algo", "settings", "picture"),
    [
        ("option_dqn", "", "options-option_dqn"),
        ("pearl", "", "adaptation"),
        ("gp_bounded_dqn", "cost_key:cost env_wrapper:'costly.Costly'", "violations"),
    ],
)
def test_an_algorithm_gets_its_own_picture(quick, algo, settings, picture):
    env, small = SMALL[algo]
    Path("costly.py").write_text(COSTLY)
    line = f"train --algo {algo} --env {env} -n 40 --eval-episodes 2 --seeds 1 -params {small} {settings}"
    main(f"{line} --gym-packages costly".split())
    main(["report", "--formats", "png"])
    assert imageio.imread(f"logs/report/{env.replace('/', '-')}-{picture}.png").std() > 0
    assert any(Path("logs").rglob("costs.npz")) == (picture == "violations")


def test_video(capsys):
    train("gp_bounded_dqn", "--eval-freq -1", "normalize:True learning_starts:100")
    line = f"video --algo gp_bounded_dqn --env {SMALL['gp_bounded_dqn'][0]} -n 45 --stochastic"
    main(line.split())
    frames = list(imageio.get_reader(model_file("gp_bounded_dqn").with_name("video.mp4")).iter_data())
    assert len(frames) == 45 and np.ptp(frames, axis=0).max() > 100
    main(f"{line} -o new/a.gif".split())
    assert len(imageio.mimread("new/a.gif")) > 1


def test_export_holds_the_normalization_and_a_meta_agents_observer():
    train("proximal_option_critic", "--eval-freq -1", "normalize:True")
    main(["export", "--algo", "proximal_option_critic", "--env", "Pendulum-v1", "-o", "policy.onnx"])
    model, raw = (
        sb3.ProximalOptionCritic.load(file := model_file("proximal_option_critic")),
        torch.randn(4, 3),
    )
    policy = model.export(file.with_suffix("") / "vecnormalize.pkl")
    inputs = {
        "observation": raw.numpy(),
        "previous_option": np.zeros(4, np.int64),
        "is_first": np.ones(4, bool),
    }
    expected = policy(raw, policy.initial_state(4), torch.ones(4, dtype=torch.bool))[0]
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0], expected, atol=1e-5
    )
    train("pearl", "--eval-freq -1")
    main(["export", "--algo", "pearl", "--env", SMALL["pearl"][0]])
    assert sorted(x.name for x in model_file("pearl").parent.glob("*.pt2")) == [
        "policy.pt2",
        "policy_observer.pt2",
    ]


def test_the_report_tells_classes_apart_and_leaves_out_a_run_that_ctrl_c_stopped(capsys, monkeypatch):
    for activation in ("ReLU", "Tanh"):
        train("a2c", "--eval-freq 20", f"policy_kwargs:dict(activation_fn=nn.{activation})")
    monkeypatch.setattr(sb3.A2C, "train", Mock(side_effect=KeyboardInterrupt))
    train("a2c", "--eval-freq 2")
    capsys.readouterr()
    main(["report", "--formats", "svg"])
    text = capsys.readouterr().out
    assert "activation.ReLU" in text and "activation.Tanh" in text and "_3 is unfinished" in text
