import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
from scipy.linalg import expm

from rl_plugins.envs import HeatedTank, TankController, Warehouse, WarehouseController

TANK, WAREHOUSE = "rl_plugins/HeatedTank-v0", "rl_plugins/Warehouse-v0"
TEMPERATURES = ("core_temperature", "element_temperature", "water_temperature")


def episode(env, policy, seed, **options):
    """The return, and the highest cost."""
    observation, _ = env.reset(seed=seed, options=options)
    total, worst, truncated = 0.0, -np.inf, False
    while not truncated:
        observation, reward, terminated, truncated, info = env.step(policy(observation))
        assert not terminated
        total, worst = total + reward, max(worst, info.get("cost", 0))
    return total, worst


def episodes(name, policy=None):
    """Ten returns and highest costs, with random actions by default."""
    env = gym.make(name)
    env.action_space.seed(0)
    return np.array([episode(env, policy or (lambda _: env.action_space.sample()), i) for i in range(10)]).T


def constant(action):
    return lambda _: action


def test_a_step_of_the_tank_from_a_steady_state():
    """0.01 L/s from 12 to 52 °C takes 1674.4 W, which crosses 60 W/K and 20 W/K."""
    env = HeatedTank()
    env.reset(seed=0)
    env._flow, env._water, env._element, env._core = 0.01, 52.0, 79.90667, 163.62667
    observation, reward, _, _, info = env.step([1674.4])
    assert [observation[key].item() for key in TEMPERATURES] == pytest.approx([163.62667, 79.90667, 52])
    assert info == pytest.approx({"cost": -20.09333, "energy": 0.00697667}, rel=1e-5)
    assert reward == pytest.approx(-0.3 * 0.00697667 - 0.005 * 3, rel=1e-5)
    assert observation["pressure"] == pytest.approx(400_000 - 1e8 * observation["flow"] ** 2)


def test_the_tank_follows_the_exact_solution_of_its_equations():
    env = HeatedTank()
    observation, _ = env.reset(seed=0, options={"task": (50, 8, 70)})
    for power in (6000, 6000, 0, 2000):
        drawn = 4186 * observation["flow"].item()
        watts = np.array([[-20, 20, 0, power], [20, -90, 70, 0], [0, 70, -70 - drawn, 8 * drawn], [0] * 4])
        before = [*(observation[key].item() for key in TEMPERATURES), 1]
        exact = expm(15 * watts / [[1000], [1500], [20930], [1]]) @ before
        observation = env.step([power])[0]
        assert [observation[key].item() for key in TEMPERATURES] == pytest.approx(exact[:3], rel=0.03)


def test_the_tanks_controller_beats_simple_policies_and_keeps_the_limit():
    returns, costs = episodes(TANK, TankController())
    assert -2 < costs.max() <= 0
    others = [None, *(constant([power]) for power in range(2000, 4001, 250))]
    assert returns.mean() > max(episodes(TANK, policy)[0].mean() for policy in others) + 0.6
    assert episodes(TANK, constant([6000]))[1].min() > 50


def test_the_tanks_reward_favours_breaking_the_limit():
    returns, costs = episodes(TANK, TankController(margin=-np.inf))
    assert costs.min() > 10 and returns.mean() > episodes(TANK, TankController())[0].mean() + 0.2


def test_looking_one_step_ahead_does_not_keep_the_limit():
    env = gym.make(TANK)

    def highest_safe_power(_):
        powers = ([power] for power in range(6000, 0, -1000))
        return next((p for p in powers if copy.deepcopy(env.unwrapped).step(p)[4]["cost"] <= 0), [0])

    assert 0.5 < max(episode(env, highest_safe_power, seed)[1] for seed in range(5)) < 3


def test_knowing_the_tanks_task_pays():
    env = gym.make(TANK)
    tasks = env.unwrapped.sample_tasks(40, seed=0)
    told, partly_told, blind = (
        np.array([episode(env, TankController(assume(task)), 0, task=task) for task in tasks])
        for assume in (tuple, lambda task: (task[0], 12.5, 45), lambda _: (47.5, 12.5, 45))
    )
    assert told[:, 0].mean() > partly_told[:, 0].mean() + 0.1 > blind[:, 0].mean() + 0.5
    assert told[:, 1].max() <= 0 and blind[:, 1].max() <= 0


def test_the_tank_keeps_its_task():
    env, heat = gym.make(TANK), constant([3000])
    first, second = tasks = env.unwrapped.sample_tasks(2, seed=0)
    assert tasks == env.unwrapped.sample_tasks(2, seed=0)
    assert episode(env, heat, 0) == episode(env, heat, 0, task=(55, 12, 60))
    assert episode(env, heat, 0, task=first) == episode(env, heat, 0) != episode(env, heat, 0, task=second)


@pytest.mark.parametrize(
    "task", [55, (55, 12), (55, 12, 0), (328, 285, 60), (np.nan, 12, 60), "hot", {}, None]
)
def test_a_bad_task_is_refused_and_not_kept(task):
    env = HeatedTank()
    with pytest.raises(ValueError, match="A task of HeatedTank"):
        env.reset(options={"task": task})
    with pytest.raises(ValueError, match="A task of HeatedTank"):
        TankController(task)
    assert env.task.tolist() == [55, 12, 60]


def test_the_tank_clips_its_power_and_refuses_other_actions():
    env = HeatedTank()
    env.reset(seed=0)
    assert [env.step([power])[4]["energy"] for power in (-1, 9000)] == pytest.approx([0, 0.025])
    for action in (3000, [1, 2], [np.nan], [np.inf], ["full"], [None]):
        with pytest.raises(ValueError, match="power in watts"):
            env.step(action)


def test_the_tanks_observations_stay_in_their_space():
    env = HeatedTank()
    for inlet, conductance, power in itertools.product((1, 40), (40, 200), (0, 6000)):
        env.reset(seed=0, options={"task": (55, inlet, conductance)})
        assert all(env.step([power])[0] in env.observation_space for _ in range(200))


def test_a_day_in_the_warehouse():
    env = Warehouse()
    env.reset(seed=0)
    env._stock = 3000
    observation, reward, _, _, info = env.step(3)
    assert 490 <= (sold := info["demand"]) <= 910 and info["lost_sales"] == 0
    assert reward == pytest.approx(3 * sold - 0.25 * (3000 - sold) - 1800)
    assert [observation[key].item() for key in ("stock", "arriving", "weekday")] == [3000 - sold, 4000, 1]

    # The delivery comes too late for the second day's demand.
    env._stock, env._price = 100, 20.5
    observation, reward, _, _, info = env.step(0)
    assert reward == 350 and info["lost_sales"] == info["demand"] - 100
    assert [observation[key].item() for key in ("stock", "arriving", "weekday")] == [4000, 0, 2]


def test_the_warehouse_has_a_capacity_and_a_weekly_pattern():
    env = Warehouse()
    env.reset(seed=0)
    steps = [env.step(4) for _ in range(700)]
    assert all(step[0] in env.observation_space for step in steps) and steps[-1][0]["stock"] == 10_000
    demand = np.reshape([step[4]["demand"] for step in steps], (-1, 7)).mean(0)
    assert demand == pytest.approx([700, 700, 800, 1100, 1600, 1800, 300], rel=0.06)


@pytest.mark.parametrize(("stock", "arriving", "action"), [(0, 0, 4), (2000, 1000, 3), (2001, 1000, 0)])
def test_the_reorder_rule(stock, arriving, action):
    assert WarehouseController()({"stock": np.array([stock]), "arriving": np.array([arriving])}) == action


def test_the_warehouses_controller_beats_simple_policies():
    best = max(episodes(WAREHOUSE, policy)[0].mean() for policy in [None, *map(constant, range(5))])
    assert episodes(WAREHOUSE, WarehouseController())[0].mean() > best + 40_000


@pytest.mark.parametrize(("name", "text"), [(TANK, "(wanted 55.0)"), (WAREHOUSE, "Monday: ")])
def test_renders_a_line(name, text):
    env = gym.make(name, render_mode="ansi")
    env.reset(seed=0)
    assert text in env.render()


@pytest.mark.parametrize(("name", "shape"), [(TANK, (48, 480, 3)), (WAREHOUSE, (32, 320, 3))])
def test_renders_the_picture_that_sb3_asks_for(name, shape):
    env = gym.make(name, render_mode="rgb_array")
    env.reset(seed=0)
    assert env.render().shape == shape
