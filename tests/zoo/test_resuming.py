"""A run that is cut short goes on from its checkpoint, and every saved model keeps its statistics."""

import csv
import zipfile
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.monitor import load_results

from rl_plugins import sb3
from rl_plugins.zoo import checkpoints, experiment, main
from rl_plugins.zoo.algorithms import ALGORITHMS
from rl_plugins.zoo.models import saved_normalizer
from rl_plugins.zoo.results import find_runs
from rl_plugins.zoo.runs import is_finished
from tests.zoo.test_cli import REPLAY, SMALL, model_file, train
from tests.zoo.test_experiments import LINE, RUNS, killed_at


@pytest.fixture
def eager_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "_LEAST_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "_MOST_SHARE_OF_TIME", np.inf)


class Drift(gym.Env):
    """Observations rise and rewards fall, so the first evaluation is the best."""

    observation_space, action_space = gym.spaces.Box(-1e6, 1e6, (1,)), gym.spaces.Box(-9, 9, (1,))
    steps = 0

    def reset(self, *, seed=None, options=None):
        return np.float32([self.steps]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), -float(self.steps), self.steps % 5 == 0, False, {}


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_goes_on_by_default(algo, eager_checkpoints, monkeypatch, capsys):
    with killed_at(32, monkeypatch):
        train(algo, "--eval-freq -1 --save-replay-buffer")
    steps = checkpoints.Checkpoint.read(model_file(algo).parent).steps
    train(algo, "--eval-freq -1 --save-replay-buffer")
    assert 20 <= steps < 32 and f"Going on from step {steps}" in capsys.readouterr().out
    model = ALGORITHMS[algo].load(model_file(algo))
    assert (model.num_timesteps, model._total_timesteps, model._num_timesteps_at_start) == (40, 40, steps)
    if hasattr(model, "replay_buffer"):
        model.load_replay_buffer(model_file(algo).with_name("replay_buffer.pkl"))
        assert (
            len(model.replay_buffer) if algo in ("pearl", "varibad") else model.replay_buffer.size()
        ) == 40


@pytest.mark.parametrize("algo", ["gp_bounded_dqn", "pearl"])  # these two do some work in order to save
def test_the_moment_of_a_checkpoint_changes_no_result(algo, request):
    train(algo, "--eval-freq -1")
    request.getfixturevalue("eager_checkpoints")
    train(algo, "--eval-freq -1")
    first, second = (ALGORITHMS[algo].load(model_file(algo, run)).policy.state_dict() for run in (1, 2))
    assert all(x.equal(second[name]) for name, x in first.items() if torch.is_tensor(x))


@pytest.mark.parametrize("algo", ["sac", "td3"])  # the second is RL Zoo's own
def test_schedules_logs_statistics_and_the_best_model_outlast_two_kills(algo, quick, registered, monkeypatch):
    line = f"train --algo {algo} --env {registered(Drift)} -n 60 --seeds 1 --save-freq 20 --eval-freq 10"
    Path("own.yml").write_text(
        "default: {normalize: true, learning_rate: lin_1e-3, policy_kwargs: {net_arch: [4]}}"
    )
    line += f" --eval-episodes 1 --log-interval 1 -conf own.yml -params {REPLAY}"
    for step in (35, 45):
        with killed_at(step, monkeypatch):
            main(line.split())
    folder = Path(f"logs/{algo}/Own-v0_1")
    best = (folder / "best_model.zip").read_bytes()
    main(line.split())
    assert is_finished(folder) and not (folder / "checkpoint").exists()
    assert (folder / "best_model.zip").read_bytes() == best
    assert {path.name for path in folder.glob("rl_model*.zip")} == {
        f"rl_model_{n}_steps.zip" for n in (20, 40, 60)
    }
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [10, 20, 30, 40, 50, 60]
    assert load_results(str(folder))["l"].tolist() == [5] * 12
    rows = list(csv.DictReader((folder / "progress.csv").read_text().splitlines()))
    steps = [int(row["time/total_timesteps"]) for row in rows]
    assert steps == sorted(steps) and set(steps) == set(range(5, 61, 5))
    rates = {float(row["train/learning_rate"]) for row in rows if row["train/learning_rate"]}
    assert sorted(rates, reverse=True)[:3] == pytest.approx([1e-3 * (1 - n / 60) for n in (30, 50, 60)])
    # The statistics also count the observation of each reset.
    counts = [
        saved_normalizer(algo, folder / x, "Own-v0").obs_rms.count for x in ("best_model.zip", "Own-v0.zip")
    ]
    assert counts == pytest.approx([10 + 1, 60 + 3], abs=0.01)
    main(f"enjoy --algo {algo} --env Own-v0 --load-checkpoint 20 --no-render -n 5".split())


def test_a_damaged_checkpoint_is_named_and_nothing_is_removed(quick, monkeypatch):
    line = f"{LINE} --save-freq 10 --seeds 1".split()
    with killed_at(30, monkeypatch):
        main(line)
    (path := RUNS / "CartPole-v1_1/checkpoint").write_bytes(path.read_bytes()[:-50])
    before = set(path.parent.iterdir())
    with pytest.raises(SystemExit, match="checkpoint is damaged"):
        main(line)
    assert set(path.parent.iterdir()) == before


def test_a_full_disk_leaves_nothing_that_blocks_the_next_try(quick, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr("os.fsync", Mock(side_effect=OSError("No space left")))
        main(f"{LINE} --seeds 1".split())
    main(f"{LINE} --seeds 1".split())
    assert [(path.name, is_finished(path)) for path in RUNS.iterdir()] == [("CartPole-v1_1", True)]


def test_a_checkpoint_that_fails_does_not_end_the_run(eager_checkpoints, monkeypatch, capsys):
    monkeypatch.setattr(sb3.DQN, "save_replay_buffer", Mock(side_effect=OSError("No space left")))
    train("dqn", "--eval-freq -1")
    assert is_finished(model_file("dqn").parent) and "failed: No space left" in capsys.readouterr().out


def exported_action(path, observation):
    policy = torch.export.load(path).module()
    return policy(torch.tensor(observation), (), torch.ones(1, dtype=torch.bool))[0].numpy()


def test_the_best_model_of_the_last_finished_run_is_exported_with_its_own_statistics(registered):
    train("a2c", "--eval-freq 10", "normalize:True n_envs:1", env=registered(Drift))
    (RUNS / "Own-v0_2").mkdir()
    (RUNS / "Own-v0_2/unfinished").write_text("0")
    main(["export", "--algo", "a2c", "--env", "Own-v0", "--load-best", "-o", "best.pt2"])
    seen = np.arange(11)  # by the first evaluation
    normalized = np.float32([[(8 - seen.mean()) / seen.std()]])
    expected = sb3.A2C.load(RUNS / "Own-v0_1/best_model.zip").predict(normalized, deterministic=True)[0]
    np.testing.assert_allclose(exported_action("best.pt2", np.float32([[8]])), expected, rtol=1e-3)


def test_a_safe_agent_is_played_under_its_statistics(capsys):
    train("gp_bounded_dqn", "--eval-freq -1", "normalize:True act:safe safety_threshold:-1")
    main(f"enjoy --algo gp_bounded_dqn --env {SMALL['gp_bounded_dqn'][0]} -n 120 --no-render".split())
    assert "Mean reward" in capsys.readouterr().out


def test_a_run_of_an_earlier_release_is_reported_played_exported_and_not_repeated(monkeypatch, capsys):
    with zipfile.ZipFile(Path(__file__).with_name("run_c5dacc7.zip")) as archive:
        archive.extractall(folder := RUNS / "Pendulum-v1_1")
    ((run,),) = find_runs(Path("logs"))[0]["Pendulum-v1"].values()
    assert (run.record.seed, run.record.settings["env_kwargs"]) == (2, "{'g': 9.0}")

    line = "--algo a2c --env Pendulum-v1"
    main(f"enjoy {line} --no-render -n 200".split())
    main(f"export {line}".split())
    model, raw = sb3.A2C.load(folder / "Pendulum-v1.zip"), np.float32([[0.6, 0.8, 1.0]])
    normalizer = np.load(folder / "Pendulum-v1/vecnormalize.pkl", allow_pickle=True)
    expected = model.predict(normalizer.normalize_obs(raw), deterministic=True)[0]
    np.testing.assert_allclose(exported_action(folder / "policy.pt2", raw), expected, rtol=1e-4)
    model.num_timesteps = 20
    model.save(folder / "best_model.zip")  # of an earlier step, whose statistics the final ones overwrote
    with pytest.raises(SystemExit, match="saved without its VecNormalize statistics"):
        main(f"export {line} --load-best".split())

    monkeypatch.delattr(experiment, "_run_all")
    line += " -n 40 --eval-freq 20 --eval-episodes 1 --env-kwargs g:9.0"
    line += " -params n_envs:1 n_steps:5 use_sde:False normalize:True policy_kwargs:dict(net_arch=[2])"
    main(f"train {line} --seeds 2".split())
    output = capsys.readouterr().out
    assert "1 Episodes" in output and "1 of 1 runs are finished already" in output
    main(f"train {line} --trained-agent {folder}/Pendulum-v1.zip".split())
    resumed = sb3.A2C.load(RUNS / "Pendulum-v1_2/Pendulum-v1.zip").get_normalizer()
    assert resumed.obs_rms.count == pytest.approx(normalizer.obs_rms.count + 41)
