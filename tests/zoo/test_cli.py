"""The command, run in this process."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import optuna
import pytest
import rl_zoo3
import rl_zoo3.enjoy
import rl_zoo3.train
import stable_baselines3
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rl_plugins import sb3
from rl_plugins.learner import NonFiniteError
from rl_plugins.zoo import cli, flags, main
from rl_plugins.zoo.algorithms import ALGORITHMS, SAMPLERS, SEARCH_SPACES
from tests.sb3.test_masks import Strict
from tests.support import Toy

REPLAY = "learning_starts:20 batch_size:8 buffer_size:500 train_freq:10 gradient_steps:1"
TASKS = "n_envs:2 train_tasks:3 test_tasks:2 learning_starts:30 gradient_steps:1"
SMALL = {
    "option_critic": ("CartPole-v1", "n_envs:2 n_steps:10"),
    "proximal_option_critic": ("Pendulum-v1", "n_envs:2 n_steps:10 n_epochs:1"),
    "option_dqn": ("CartPole-v1", REPLAY),
    "pearl": ("rl_plugins/RotatedPoint-v0", TASKS + " normalize:True"),
    "varibad": (
        "rl_plugins/RotatedPoint-v0",
        TASKS + " normalize:True trial_episodes:1 env_kwargs:dict(max_episode_steps=5)",
    ),
    "bootstrapped_dqn": ("rl_plugins/DeepSea-v0", REPLAY + " n_members:2"),
    "gp_bounded_dqn": ("rl_plugins/HazardGrid-v0", REPLAY),
    "dqn": ("CartPole-v1", REPLAY),
    "sac": ("Pendulum-v1", REPLAY),
    "xqc": ("Pendulum-v1", REPLAY),
    "ppo": ("CartPole-v1", "n_envs:2 n_steps:10 batch_size:20 n_epochs:1"),
    "a2c": ("CartPole-v1", "n_envs:2 n_steps:10"),
}


def train(algo, more="", settings="", env=None):
    default_env, small = SMALL[algo]
    episodes = 2 if algo == "pearl" else 1  # its first is unadapted
    line = f"train --algo {algo} --env {env or default_env} -n 40 --seed 1 --eval-episodes {episodes} {more}"
    main(f"{line} --hyperparams {small} {settings}".split())


def model_file(algo, run=1):
    name = SMALL[algo][0].replace("/", "-")
    return Path(f"logs/{algo}/{name}_{run}/{name}.zip")


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_train_resume_and_enjoy(algo, capsys):
    train(algo, "--eval-freq 40 --save-replay-buffer")
    first = ALGORITHMS[algo].load(model_file(algo))
    assert first._n_updates > 0 and model_file(algo).with_name("best_model.zip").exists()

    train(algo, f"--trained-agent {model_file(algo)} --eval-freq -1 --save-replay-buffer")
    second = ALGORITHMS[algo].load(model_file(algo, 2))
    assert second._n_updates > first._n_updates
    if hasattr(second, "replay_buffer"):
        second.load_replay_buffer(model_file(algo, 2).with_name("replay_buffer.pkl"))
        assert (
            len(second.replay_buffer) if algo in ("pearl", "varibad") else second.replay_buffer.size()
        ) == 80

    capsys.readouterr()
    main(f"enjoy --algo {algo} --env {SMALL[algo][0]} -n 200 --no-render".split())
    assert "Mean reward" in capsys.readouterr().out
    assert rl_zoo3.ALGOS["dqn"] is stable_baselines3.DQN and "pearl" not in rl_zoo3.ALGOS


def test_pearl_is_scored_and_shown_on_tasks_that_it_never_trained_on(monkeypatch):
    train("pearl", "--eval-freq 20 --eval-episodes 3")
    tasks = gym.make(SMALL["pearl"][0]).unwrapped.sample_tasks(5, 0)
    assert list(sb3.PEARL.load(model_file("pearl")).train_tasks) == tasks[:3]
    log = np.load(model_file("pearl").with_name("evaluations.npz"))
    assert log["by_episode"].shape == (2, 2, 3)
    np.testing.assert_array_equal(log["results"], log["by_episode"][..., 2])

    seen, adapt, predict = [], sb3.PEARL.adapt, sb3.PEARL.predict
    monkeypatch.setattr(sb3.PEARL, "adapt", lambda *a, **k: seen.append(a[2]) or adapt(*a, **k))
    monkeypatch.setattr(sb3.PEARL, "predict", lambda *a, **k: seen.append(a[2][0]) or predict(*a, **k))
    main(f"enjoy --algo pearl --env {SMALL['pearl'][0]} -n 25 --no-render --seed 1".split())
    assert seen[0] == tasks[4] and len(seen) == 26
    assert all(belief.any() for belief in seen[1:])


def test_tensorboard_and_the_zoos_plots(capsys):
    env = SMALL["bootstrapped_dqn"][0]
    for seed in (1, 2):
        train(
            "bootstrapped_dqn", f"--seed {seed} --eval-freq 20 --eval-episodes 2 -tb board --log-interval 1"
        )
    events = EventAccumulator(str(next(Path("board").rglob("events*")))).Reload()
    assert {"train/grad_norm", "eval/mean_reward"} <= set(events.Tags()["scalars"])

    main(f"plot_train -a bootstrapped_dqn -e {env} -f logs -w 1".split())
    assert len(plt.gca().lines) == 2
    main(f"all_plots -a bootstrapped_dqn -e {env} -f logs --no-display -o results -print".split())
    assert "2" in re.search(r"BOOTSTRAPPED_DQN-logs: .*", capsys.readouterr().out)[0]
    main(["plot_from_file", "-i", "results.pkl", "-o", "figure.png", "--format", "png"])
    assert plt.imread("figure.png").std() > 0


@pytest.mark.parametrize("algo", [*SEARCH_SPACES, "dqn"])
def test_search_then_train_with_a_trial(algo, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # a second for each trial
    study = "--storage study.log --study-name s"
    train(algo, f"-optimize --n-trials 1 --no-optim-plots {study}")
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    (trial,) = optuna.load_study(storage=storage, study_name="s").trials
    assert np.isfinite(trial.value) and trial.intermediate_values

    train(algo, f"{study} --trial-id 0 --eval-freq -1")
    assert ALGORITHMS[algo].load(model_file(algo)).lr_schedule(1) == trial.params["learning_rate"]


def test_traced_trials_in_threads_all_complete(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setitem(SAMPLERS, "option_critic", lambda *_: {})
    train(
        "option_critic",
        "-optimize --n-trials 4 --n-jobs 4 --pruner none --no-optim-plots -n 120",
        "compile:trace",
    )
    assert (
        re.findall("PRUNED|COMPLETE|FAIL", next(Path().rglob("report*.csv")).read_text()) == ["COMPLETE"] * 4
    )


def test_a_small_grid_gets_a_cnn(registered):
    train("dqn", env=registered(lambda: Toy(gym.spaces.Box(0, 1, (10, 10, 4), bool))))
    model = sb3.DQN.load("logs/dqn/Own-v0_1/Own-v0.zip")
    assert isinstance(model.q_net.features_extractor, sb3.SmallCNN)
    with pytest.raises(SystemExit, match="pass --no-render"):
        main(["enjoy", "--algo", "dqn", "--env", "Own-v0"])


def test_training_searching_and_enjoying_obey_masks(registered, monkeypatch, capsys):
    monkeypatch.setattr("gc.collect", lambda: 0)
    train("option_critic", "--eval-freq 10", env=registered(lambda: Strict()))
    main("enjoy --algo option_critic --env Own-v0 --no-render -n 30".split())  # noqa: SIM905
    assert "Mean episode length: 3.00" in capsys.readouterr().out
    train("option_critic", "-optimize --n-trials 1 --no-optim-plots", env="Own-v0")
    assert "COMPLETE" in next(Path().rglob("report*.csv")).read_text()


def test_masks_in_info_hold_in_evaluating_and_enjoying(registered, capsys):
    class Legal(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    train("a2c", env=registered(lambda: Legal(gym.make("Taxi-v4", max_episode_steps=10))))
    main(["enjoy", "--algo", "a2c", "--env", "Own-v0", "--no-render", "-n", "30", "--stochastic"])
    assert "3 Episodes" in capsys.readouterr().out


def test_a_diverging_trial_is_pruned(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    errors = [NonFiniteError("diverged")]

    def diverge_once(model):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(sb3.OptionCritic, "train", diverge_once)
    monkeypatch.setitem(SAMPLERS, "option_critic", lambda *_: {})
    train("option_critic", "-optimize --n-trials 2 --no-optim-plots")
    assert re.findall("PRUNED|COMPLETE", next(Path().rglob("report*.csv")).read_text()) == [
        "PRUNED",
        "COMPLETE",
    ]


def test_words_on_the_command_line_need_no_quotes():
    words = (
        "state_value:max learning_rate:lin_1e-3 --hyperparams compile:false max_grad_norm:null n_options:2+1"
    )
    train("option_critic", "--eval-freq -1", words)
    model = sb3.OptionCritic.load(model_file("option_critic"))
    assert (model.state_value, model.lr_schedule(0.5), model.compile, model.n_options) == (
        "max",
        5e-4,
        False,
        3,
    )


@pytest.mark.parametrize("env", ["rl_plugins/Recommender-v0", "Blackjack-v1"])
def test_an_environment_without_settings_gets_the_fallback_and_a_policy_that_fits(capsys, env):
    train("option_critic", env=env)
    assert "'policy': 'MultiInputPolicy'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --algo dqn --env Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("train --algo pearl --env Pendulum-v1", "Give it sample_tasks"),
        ("train --algo dqn --hyperparams gama:0.9", "In --hyperparams: DQN has no setting 'gama'"),
        ("train --algo dqn --hyperparams gamma=0.9", "takes KEY:VALUE"),
        ("train --algo dqn --hyperparams policy_kwargs:dict(", "is not Python"),
        ("train --gym-packages my_env.py", "cannot import 'my_env.py'"),
        ("train --algo dqn --trial-id 0", "needs --storage"),
        ("enjoy --algo option_critic", "no such run in logs/option_critic"),
        ("train --algo dqn a2c", "need --seeds"),
        ("train --trained-agent missing.zip", "must be a model's .zip"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(SystemExit, match=message):
        main(line.split())


def test_help_imports_neither_torch_nor_the_zoo():
    code = "import sys; from rl_plugins.zoo import main; main(['train', '--help']); print(*sys.modules)"
    root = Path(__file__).parents[2]
    words = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True
    ).stdout.split()
    assert set(ALGORITHMS) <= set(words) and not {"torch", "rl_zoo3"} & set(words)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_the_short_help_lists_real_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help-all"])
    (section,) = [part for part in cli.HELP.split("\n\n") if part.startswith(f"{command}:")]
    short, full = (set(re.findall(r"--[\w-]+", text)) for text in (section, capsys.readouterr().out))
    assert short and short <= full


@pytest.mark.parametrize(
    ("script", "parser", "differing"),
    [
        (rl_zoo3.train.train, flags.train_parser, {"algo", "env", "eval_freq"}),
        (rl_zoo3.enjoy.enjoy, flags.enjoy_parser, {"folder"}),
    ],
)
def test_every_flag_of_the_zoo_is_taken_with_its_default(script, parser, differing, monkeypatch):
    def stop(theirs):
        raise LookupError(theirs)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    with pytest.raises(LookupError) as caught:
        script()
    ours = {flag: action for action in parser()._actions for flag in action.option_strings}
    pairs = [(x, ours[flag]) for x in caught.value.args[0]._actions for flag in x.option_strings]
    assert all(theirs.dest == own.dest for theirs, own in pairs)
    assert {own.dest for theirs, own in pairs if theirs.default != own.default} == differing


def test_plots_of_too_few_runs_say_so():
    env = SMALL["bootstrapped_dqn"][0]
    with pytest.raises(SystemExit, match="Train first"):
        main(f"plot_train -a bootstrapped_dqn -e {env} -f logs".split())
    train("bootstrapped_dqn", "--eval-freq 20 --eval-episodes 2")
    main(f"all_plots -a bootstrapped_dqn -e {env} -f logs --no-display -o results".split())
    with pytest.raises(SystemExit, match="two evaluated runs"):
        main(["plot_from_file", "-i", "results.pkl", "-o", "figure.png"])
