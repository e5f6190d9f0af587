"""How tasks reach environments, and how success is reported."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import StopTrainingOnNoModelImprovement, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from rl_plugins import sb3
from rl_plugins.envs import TaskCycle
from tests.meta_support import Echo, Sign
from tests.sb3.runs import each, tiny
from tests.sb3.test_contract import META


class Deaf(Echo):
    """Takes no task through ``reset``, and has none to begin with, as in Meta-World."""

    def reset(self, *, seed=None, options=None):
        assert self.task is not None
        return super().reset(seed=seed)


class BySetTask(Deaf):
    def set_task(self, task):
        self.task = task


class ByResetTask(Deaf):
    def reset_task(self, task):
        self.task = task


def stored_tasks(model):
    return set(model.replay_buffer.state_dict()["transitions"]["transitions"]["observation"][:, 0].tolist())


@each(META)
@pytest.mark.parametrize("kind", [BySetTask, ByResetTask])
def test_an_environment_with_a_setter_works_as_it_is(algorithm, kind):
    model = tiny(algorithm, make_vec_env(kind, 2), train_tasks=[1, 2]).learn(32)
    assert stored_tasks(model) == {1, 2}
    assert sb3.evaluate_adaptation(model, kind(), [3, 4], 1).tolist() == [[12], [16]]
    assert TaskCycle(gym.wrappers.TimeLimit(kind(), 9), [5]).reset()[0]["observation"][0] == 5


@each(META)
def test_a_function_draws_a_fresh_task_for_each_trial_by_the_models_seed(algorithm, tmp_path):
    def build():
        return tiny(algorithm, make_vec_env(Echo, 2), train_tasks=lambda rng: int(rng.integers(10**5)))

    model = build().learn(72)
    assert len(stored_tasks(model)) >= 6 and stored_tasks(build().learn(72)) == stored_tasks(model)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = algorithm.load(tmp_path / "model", make_vec_env(Echo, 2))
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.set_random_seed(1)
    assert stored_tasks(loaded.learn(48, reset_num_timesteps=False)) > stored_tasks(model)


@each(META)
def test_a_model_loaded_with_more_factories_trains_on_all_of_them(algorithm, tmp_path):
    def fixed(task):
        env = BySetTask()
        env.task = task
        return lambda: env

    tiny(algorithm, [fixed(1), fixed(2)], train_tasks=None).save(tmp_path / "model")
    assert stored_tasks(algorithm.load(tmp_path / "model", [*map(fixed, (1, 2, 3))]).learn(60)) == {1, 2, 3}
    held_out = {"custom_objects": {"train_tasks": [0, 1]}}
    assert list(algorithm.load(tmp_path / "model", [fixed(1)] * 3, **held_out).train_tasks) == [0, 1]


class Passing(Echo):
    """Succeeds at the step that its task names, and at no other."""

    def __init__(self, key):
        super().__init__()
        self.key = key

    def step(self, action):
        return *super().step(action)[:4], {self.key: float(self.t == self.task)}


@pytest.mark.parametrize(
    ("key", "expected"), [("success", [1, 1, 0]), ("is_success", [0, 1, 0]), ("other", [np.nan] * 3)]
)
def test_success_counts_at_any_step_and_is_success_at_the_last(key, expected):
    model = tiny(sb3.VariBAD, Echo(), train_tasks=[1])
    _, successes = sb3.evaluate_adaptation(model, Passing(key), [2, 4, 6], 2, return_successes=True)
    np.testing.assert_array_equal(successes.T, [expected] * 2)


@each(META)
def test_the_callback_logs_success_and_obeys_its_children(algorithm, tmp_path):
    def run(**children):
        callback = sb3.AdaptationCallback(
            Passing("success"), [2, 6], 1, eval_freq=4, log_path=tmp_path, **children
        )
        return tiny(algorithm, Passing("success"), train_tasks=[1]).learn(40, callback)

    assert run(callback_on_new_best=StopTrainingOnRewardThreshold(16)).num_timesteps == 4
    model = run(callback_after_eval=StopTrainingOnNoModelImprovement(1))
    assert model.num_timesteps == 12 and set(model.ep_success_buffer) == {True}
    assert np.load(tmp_path / "evaluations.npz")["successes"].tolist() == [[[1], [0]]] * 3


class Logged(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options)[0], {"task": (options or {}).get("task")}


class Redrawn(gym.Wrapper):
    """As Meta-World's registered environments are."""

    redraws = True

    def toggle_sample_tasks_on_reset(self, on):
        self.redraws = on

    def reset(self, **kwargs):
        if self.redraws:
            self.unwrapped.set_task(9)
        return self.env.reset(**kwargs)


class Named(gym.Wrapper):
    def set_task(self, name):
        self.unwrapped.set_task(len(name))


class Strict(BySetTask):
    def set_task(self, task):
        self.task = task + 0


@pytest.mark.parametrize("kind", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
def test_the_task_runs_under_wrappers_that_log_translate_or_redraw_it(kind):
    def make():
        return Logged(Named(Redrawn(Strict())))

    env = kind([make])
    assert stored_tasks(tiny(sb3.VariBAD, env, train_tasks=["a", "bb"], trial_episodes=2).learn(20)) == {1, 2}
    env.close()
    assert TaskCycle(make(), ["abc"]).reset()[0]["observation"][0] == 3


def test_a_task_that_the_setter_cannot_take_is_refused():
    for start in (
        TaskCycle(Strict(), ["a"]).reset,
        lambda: tiny(sb3.VariBAD, Strict(), train_tasks=["a"]).learn(4),
    ):
        with pytest.raises(ValueError, match=r"failed on the task 'a'.*set_task\(\) of its own"):
            start()


class Plain(Sign):
    """A reset with no task runs ``then``. The start is random, and taking a task draws a number too."""

    def __init__(self, then):
        super().__init__()
        self.then = then

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options or {"task": self.then(self.task)})
        return self.np_random.random(1 + bool(options), np.float32)[-1:], {}


def test_an_environment_that_loses_its_task_is_refused():
    tiny(sb3.VariBAD, Plain(lambda task: task), train_tasks=[1, -1]).learn(4)
    for then in (lambda task: 1, lambda task: task + 1):
        with pytest.raises(ValueError, match="forgets its task"):
            tiny(sb3.VariBAD, Plain(then), train_tasks=[1, -1]).learn(4)


def test_the_callback_scores_all_the_frozen_episodes():
    class Counting(Echo):
        def step(self, action):
            observation, _, *ends, _ = super().step(action)
            return observation, self.episode, *ends, {"success": self.episode == 2}

    callback = sb3.AdaptationCallback(Counting(), [1], 3, adaptation_episodes=1, eval_freq=4, verbose=0)
    tiny(sb3.VariBAD, Echo(), train_tasks=[1]).learn(4, callback)
    assert callback.evaluations_results[0].tolist() == [[4, 8, 12]] and callback.last_mean_reward == 10
    with pytest.raises(ValueError, match="no episode to score"):
        sb3.AdaptationCallback(Echo(), [1], 3, adaptation_episodes=3)
