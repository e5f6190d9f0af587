import subprocess
import sys
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rl_plugins import envs

REGISTERED = set(envs.__all__) - {
    "CostInInfo",
    "EnvFamily",
    "TaskCycle",
    "TankController",
    "WarehouseController",
}


@pytest.mark.parametrize("name", sorted(REGISTERED - {"ML1"}))
@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|infinity)")  # the papers' tasks are so
@pytest.mark.filterwarnings("error")
def test_passes_the_checker_and_refuses_bad_input(name):
    env = gym.make(f"rl_plugins/{name}-v0").unwrapped
    check_env(env, skip_render_check="Cheetah" in name)  # MuJoCo needs a display
    with pytest.raises(ValueError, match=r"[Aa]ction"):
        env.step(-1)
    with pytest.raises(ValueError, match="options"):
        env.reset(options={"nonsense": 1})


@pytest.mark.parametrize("name", sorted(REGISTERED))
def test_takes_a_render_mode_and_is_rebuilt_from_its_spec(name):
    env = gym.make(gym.make(f"rl_plugins/{name}-v0", render_mode=None).spec).unwrapped
    env.reset()
    assert env.render_mode is None and env.render() is None
    with pytest.raises(ValueError, match="render_mode must be"):
        type(env)(render_mode="nonsense")


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|unwrapped version|not having a spec)")
@pytest.mark.filterwarnings("error")
def test_the_wrappers_pass_the_checker_and_a_cycle_is_rebuilt_from_its_spec():
    check_env(envs.EnvFamily([envs.Point, envs.SparsePoint]))
    cycle = envs.TaskCycle(gym.make("rl_plugins/Point-v0"), np.eye(2), np.int64(2), start=np.int64(1))
    check_env(cycle)
    rebuilt = gym.make(cycle.spec)
    assert rebuilt.reset()[0]["task"] == 1 and rebuilt.unwrapped.task.tolist() == [0, 1]
    assert rebuilt.n_episodes == 2


@pytest.mark.parametrize(
    "make",
    [lambda n: envs.DeepSea(n, n), lambda n: envs.Recommender(n, n, n), lambda n: envs.FourRooms((n, n))],
)
def test_numpy_settings_give_the_same_steps_and_types(make):
    steps = [[step[2:] for step in random_play(make(n), 20)] for n in (3, np.int64(3))]
    assert repr(steps[0]) == repr(steps[1])


def test_the_recommender_renders_its_slate():
    env = envs.Recommender(render_mode="ansi")
    observation, _ = env.reset(seed=0)
    bars = [[row.count("A"), row.count("G")] for row in env.render().splitlines()]
    assert bars == np.ceil(10 * observation["candidates"]).tolist()


def test_import_registers_without_torch():
    code = "import sys, gymnasium, rl_plugins; gymnasium.make('rl_plugins/FourRooms-v0')"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_four_rooms_layout():
    env = gym.make("rl_plugins/FourRooms-v0", render_mode="ansi")
    env.reset(seed=0)
    rows = env.render().replace("A", " ").split("\n")
    assert [rows[i] for i in (1, 3, 6, 7, 10)] == [
        "#     #     #",
        "#           #",
        "## ####     #",
        "#     ###G###",
        "#           #",
    ]
    assert env.observation_space.n == 104 and env.spec.max_episode_steps == 1000


def random_play(env, n_steps):
    rng = np.random.default_rng(0)
    observation, _ = env.reset(seed=0)
    for action in rng.integers(env.action_space.n, size=n_steps):
        following, reward, terminated, _, info = env.step(action)
        yield observation, action, following, reward, terminated, info
        observation = env.reset()[0] if terminated else following


def test_four_rooms_dynamics():
    env, moves = envs.FourRooms(), Counter()
    for state, action, following, reward, terminated, _ in random_play(env, 60_000):
        (row, column), arrival = env.cells[state], env.cells[following]
        assert abs(arrival[0] - row) + abs(arrival[1] - column) <= 1
        assert reward == terminated == (arrival == (7, 9)) and (row, column) != (7, 9)
        if action == 0 and not env.walls[row - 1 : row + 2, column - 1 : column + 2].any():
            moves[arrival[0] - row, arrival[1] - column] += 1
    shares = {move: count / moves.total() for move, count in moves.items()}
    assert shares == pytest.approx({(-1, 0): 2 / 3, (1, 0): 1 / 9, (0, -1): 1 / 9, (0, 1): 1 / 9}, abs=0.015)


def test_four_rooms_optimum_equals_that_of_a_separately_written_planner():
    env = envs.FourRooms()
    steps = dict.fromkeys(env.cells, 0.0)
    for _ in range(200):
        for row, column in set(env.cells) - {env.goal}:
            around = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
            after = [steps.get(cell, steps[row, column]) for cell in around]
            steps[row, column] = 1 + min(after) * 5 / 9 + sum(after) / 9
    assert env.optimal_steps() == pytest.approx(sum(steps.values()) / 103)


def test_the_goal_moves_and_stays():
    env = envs.FourRooms()
    tasks = env.sample_tasks(20, seed=0)
    assert set(tasks) == {(row, column) for row in range(8, 12) for column in range(7, 12)}
    env.reset(options={"task": tasks[0]})
    with pytest.raises(ValueError, match="free cell"):
        env.reset(options={"task": (0, 0)})
    assert {env.cells[step[2]] for step in random_play(env, 5000) if step[4]} == {tasks[0]}


def test_deep_sea_pays_for_one_sequence_only():
    env, returns = envs.DeepSea(4, mapping_seed=3), []
    for plan in np.ndindex(2, 2, 2, 2):
        env.reset()
        steps = [env.step(action) for action in plan]
        assert [step[2] for step in steps] == [False, False, False, True]
        returns.append(sum(step[1] for step in steps))
        assert steps[-1][4]["is_success"] == (returns[-1] > 0)
    assert sorted(returns) == pytest.approx([-0.0075] * 4 + [-0.005] * 6 + [-0.0025] * 4 + [0, 0.99])
    assert not np.array_equal(env.right_action, envs.DeepSea(4, mapping_seed=4).right_action)


@pytest.mark.parametrize(("feature", "low", "high"), [(0, 0.15, 0.19), (1, 1.0, 1.06)])
def test_recommender_pays_late_for_depth_and_early_for_appeal(feature, low, high):
    env, total, sizes = envs.Recommender(), 0.0, set()
    for seed in range(50):
        observation, _ = env.reset(seed=seed)
        for _ in range(10):
            sizes.add(int(observation["action_mask"].sum()))
            observation, reward, *_ = env.step(observation["candidates"][:, feature].argmax())
            total += reward
    assert low < total / 50 < high and sizes == {3, 4, 5, 6}


def test_hazard_grid_true_q_is_the_return_of_its_greedy_policy():
    env = envs.HazardGrid(noise=0.0)
    q, total = env.optimal_q(0.9), 0.0
    observation, _ = env.reset()
    for t in range(300):
        state = (env.observations == observation).all(-1).argmax()
        observation, reward, _, _, info = env.step(q[state].argmax())
        total += 0.9**t * reward
        assert not info["hazard"]
    assert total == pytest.approx(q[0].max()) and env.hazard.sum() == 8


def test_hazard_grid_withholds_rewards():
    steps = list(random_play(envs.HazardGrid(observe_probability=0.1), 5000))
    noise = [reward - info["mean_reward"] for *_, reward, _, info in steps if info["reward_observed"]]
    assert len(noise) == pytest.approx(500, abs=60) and np.std(noise) == pytest.approx(0.2, abs=0.02)
    assert not any(reward for *_, reward, _, info in steps if not info["reward_observed"])
