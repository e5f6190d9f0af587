import importlib

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from rl_plugins.envs import ML1, TaskCycle
from rl_plugins.zoo import main


def test_a_task_is_a_hidden_goal_that_is_kept():
    env, still = gym.make("rl_plugins/ML1-v0"), np.zeros(4, np.float32)

    def first_reward(options):
        assert not env.reset(options=options)[0][-3:].any()
        return env.step(still)[1]

    assert first_reward({"task": 3}) != first_reward({"task": 70}) == first_reward(None)
    with pytest.raises(ValueError, match="index below 100"):
        ML1().reset(options={"task": 100})
    with pytest.raises(ValueError, match="options"):
        env.reset(options={"goal": 1})


def test_the_example_runs_on_meta_worlds_own_environments(capsys, monkeypatch):
    monkeypatch.setattr("metaworld._N_GOALS", 2)  # drawing 100 takes seconds
    monkeypatch.setattr("examples.metaworld_ml1.make_vec_env", lambda make, n_envs=1: make_vec_env(make))
    importlib.import_module("examples.metaworld_ml1").main(steps=32, compile=False, n_test_tasks=1)
    assert "Success rate by episode: [0. 0.]" in capsys.readouterr().out


def test_the_command_line_logs_success(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "train --algo varibad --env rl_plugins/ML1-v0 -n 8 --eval-freq 8 --eval-episodes 1"
    main(f"{line} -params n_envs:1 train_tasks:2 test_tasks:1".split())
    assert np.load(next(tmp_path.rglob("evaluations.npz")))["successes"].tolist() == [[0]]


def test_a_registered_environment_keeps_the_task_that_it_is_given(monkeypatch):
    monkeypatch.setattr("metaworld._N_GOALS", 2)
    env = gym.make("Meta-World/MT1", env_name="reach-v3", seed=0)
    cycle, goals = TaskCycle(env, env.get_wrapper_attr("tasks")[:1]), set()
    for _ in range(5):
        cycle.reset()
        goals.add(tuple(env.unwrapped._target_pos))
    assert len(goals) == 1
