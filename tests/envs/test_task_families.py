from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from rl_plugins.envs import EnvFamily, Point, RotatedPoint, SparsePoint, TaskCycle
from tests.meta_support import Echo

LENGTHS = {
    **dict.fromkeys(("Point", "SparsePoint", "DiscretePoint", "RotatedPoint"), 20),
    **dict.fromkeys(("CheetahVelocity", "CheetahDirection"), 200),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_the_task_protocol(name):
    env = gym.make(f"rl_plugins/{name}-v0")
    first, second = tasks = env.unwrapped.sample_tasks(2, seed=0)
    assert tasks == env.unwrapped.sample_tasks(2, seed=0)

    def rewards(**options):
        env.reset(seed=0, options=options)
        env.action_space.seed(0)
        steps = [env.step(env.action_space.sample()) for _ in range(LENGTHS[name])]
        assert [step[2:4] for step in steps[-2:]] == [(False, False), (False, True)]
        return [step[4].get("dense_reward", step[1]) for step in steps]

    assert rewards(task=first) == rewards() != rewards(task=second) == rewards()
    with pytest.raises(ValueError, match="A task of"):
        env.reset(options={"task": [1, 2, 3]})


def test_points_reference_scores():
    """Walking to the goal scores -5.2, and walking to the centre, the best blind plan, -15.8."""
    env, totals = Point(), np.zeros(2)
    for seed, goal in enumerate(env.sample_tasks(1500, 10_000)):
        for i, target in enumerate((np.array(goal), np.zeros(2))):
            position = env.reset(seed=seed, options={"task": goal})[0]
            for _ in range(20):
                position, reward, *_ = env.step(target - position)
                totals[i] += reward / 1500
    assert totals == pytest.approx([-5.2, -15.8], abs=0.4)


def test_sparse_point_pays_near_the_goal_alone():
    env = SparsePoint()
    goals = np.array(env.sample_tasks(50, 0))
    assert np.allclose(np.hypot(*goals.T), 1) and (goals[:, 1] >= 0).all()
    env.reset(options={"task": [0, 0.95]})
    steps = [env.step(np.array([0, 5.0])) for _ in range(9)]
    assert [step[1] for step in steps] == pytest.approx([0] * 7 + [0.85, 0.95])
    assert steps[0][4] == {"dense_reward": pytest.approx(-0.85)}


def test_rotated_point_differs_in_dynamics_alone():
    env, moves, rewards = RotatedPoint(), [], set()
    for angle in (0, np.pi / 2):
        start = env.reset(seed=0, options={"task": angle})[0]
        position, reward, *_ = env.step(np.array([0.1, 0]))
        moves.append(position - start)
        rewards.add(reward)
    assert np.allclose(moves, [[0.1, 0], [0, 0.1]], atol=1e-6) and len(rewards) == 1


@pytest.mark.parametrize(
    ("name", "task", "formula"), [("Velocity", 2, lambda v: -abs(v - 2)), ("Direction", -1, lambda v: -v)]
)
def test_cheetah_rewards(name, task, formula):
    env = gym.make(f"rl_plugins/Cheetah{name}-v0")
    env.reset(seed=0, options={"task": task})
    _, reward, _, _, info = env.step(np.full(6, 0.5, np.float32))
    assert reward == pytest.approx(formula(info["x_velocity"]) - 0.05 * 1.5)


def test_env_family():
    gravities = [partial(gym.make, "Pendulum-v1", g=g) for g in (0.0, 10.0)]
    env = EnvFamily([*gravities, partial(gym.make, "CartPole-v1")])

    def acceleration(**kwargs):
        before = env.reset(**kwargs)[0]
        return env.step(np.zeros(1, np.float32))[0][2] - before[2]

    assert acceleration(seed=0) == 0 != (first := acceleration(options={"task": 1}))
    with pytest.raises(ValueError, match="share their spaces"):
        env.reset(options={"task": 2})
    with pytest.raises(ValueError, match="index below 3"):
        env.reset(options={"task": -1})
    assert acceleration() != 0
    assert acceleration(seed=0, options={"task": 0}) == 0 and acceleration(options={"task": 1}) == first
    with pytest.raises(ValueError, match="no tasks"):
        EnvFamily([])


def test_task_cycle():
    env, seen = TaskCycle(Echo(), [7, 8], n_episodes=2, start=1), []
    for _ in range(5):
        env.reset()
        observation = env.reset()[0]  # a reset without a step is no episode
        assert env.observation_space.contains(env.step(np.zeros(1, np.float32))[0])
        seen.append([int(observation[key][0]) for key in ("observation", "task", "trial_episode")])
    assert seen == [[8, 1, 0], [8, 1, 1], [7, 0, 0], [7, 0, 1], [8, 1, 0]]
    with pytest.raises(ValueError, match="no tasks"):
        TaskCycle(Echo(), [])
