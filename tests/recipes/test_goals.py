"""OptionDQN(discover="goals") in both hosts."""

from functools import cache, partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import Env, spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.testing import assert_close
from torchrl.envs import GymEnv

from benchmarks import hosts
from benchmarks.goal_changes import Rooms
from rl_plugins import recipes, sb3
from rl_plugins.modules import Option
from tests.recipes.parity import assert_same_training
from tests.recipes.test_dqn_and_sac import SMALL, both
from tests.sb3.test_masks import masked
from tests.support import Toy, snapshot

EMPTY, PAID = ["S.#.", "...."], ["S.#$", "...."]
QUICK = {"learning_starts": 16, "batch_size": 16, "goal_updates_per_step": 0.05, "gamma": 0.9}
GOALS = {**QUICK, "discover": "goals"}
in_both = pytest.mark.parametrize("host", ["sb3", "torchrl"])


@cache
def explorer(host):
    return hosts.train(hosts.build(host, "OptionDQN", partial(Rooms, EMPTY), 0, **GOALS), 240)


def path(option, rows):
    env = Rooms(rows)
    cells = [env.reset()[0]]
    while not option.termination(seen := torch.tensor(cells[-1:])) and len(cells) < 10:
        cells.append(env.step(int(option.policy(seen).argmax()))[0])
    return cells


@in_both
def test_an_option_takes_the_shortest_way_to_its_observation(host, tmp_path):
    explorer(host).option_to(3, name="corner").save(tmp_path / "corner")
    option = Option.load(tmp_path / "corner")
    assert path(option, EMPTY)[2:] == [5, 6, 7, 3] and option.name == "corner"
    assert option.initiation(torch.tensor([0, 3])).tolist() == [True, False]


@in_both
def test_a_new_task_is_solved_with_a_copy_of_the_goals(host):
    options, before = explorer("sb3").learned_options(), snapshot(explorer("sb3").policy)
    agent = hosts.train(
        hosts.build(host, "OptionDQN", partial(Rooms, PAID), 0, options=options, **QUICK), 160
    )
    assert hosts.evaluate(agent, partial(Rooms, PAID), 1).tolist() == [1] and agent.option_names == ["goals"]
    assert hosts.recipe_of(agent).networks.goals.n_updates > explorer("sb3").policy.goals.n_updates
    assert_close(snapshot(explorer("sb3").policy), before, atol=0, rtol=0)


def test_the_network_learns_what_the_goals_worth_misses():
    model = sb3.OptionDQN("MlpPolicy", Rooms(PAID), options=explorer("sb3").learned_options(), **QUICK).learn(
        160
    )
    batch = model.recipe.batch_at(model.recipe.replay, model.recipe.replay.draw(256)).leaves
    cell, following = (batch[key].flatten() for key in ("observation", ("next", "observation")))
    closer = torch.tensor([-1, 5, -1, -1, 5, 6, 7, 3])[cell] == following
    assert closer.any() and batch["next", "reward"][closer].abs().max() < 1e-5
    assert batch["next", "reward"][(cell == 7) & (following == 7)].unique() == pytest.approx(0.9 - 1)
    learned = model.policy.q_net(torch.tensor([6]))[0, 0].item()
    assert model.inspect_options(6).value[0] - learned * model.recipe.reward_unit() == pytest.approx(0.9)


def test_noisy_rewards_leave_the_goal_its_worth():
    rng = np.random.default_rng(4)
    env = TransformReward(Rooms(PAID), lambda reward: reward + 0.1 * rng.normal())
    goals = sb3.OptionDQN("MlpPolicy", env, seed=0, **GOALS | {"gamma": 0.99}).learn(240).policy.goals
    assert goals.paying[goals.worth.argmax()].argmax() == 3 and 0.7 < goals.worth.max() < 1.3


def test_the_same_model_takes_a_task_in_which_each_step_costs():
    model = sb3.OptionDQN("MlpPolicy", Rooms(["S.."]), seed=0, **GOALS).learn(80)
    model.set_env(TransformReward(Rooms(["S.$"]), lambda reward: -1.0))
    goals = model.learn(240).policy.goals
    assert goals.paying[goals.worth.argmax()].argmax() == 2 and 7 < goals.worth.max() <= 9


class Counter(Env):
    """Walk to the last of three cells. There action 2 hands something in, and changes no observation."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, ends):
        self.ends = ends

    def reset(self, *, seed=None, options=None):
        self.cell = self.steps = 0
        return self.cell, {}

    def step(self, action):
        paid = self.cell == 2 and action == 2
        self.cell, self.steps = min(self.cell + int(action == 1), 2), self.steps + 1
        return self.cell, float(paid), bool(paid and self.ends), self.steps == 8, {}


@in_both
@pytest.mark.parametrize(("ends", "best"), [(True, 1), (False, 6)])
def test_the_goals_option_takes_an_action_that_pays_without_changing_the_observation(host, ends, best):
    agent = hosts.train(hosts.build(host, "OptionDQN", partial(Counter, ends), 0, **GOALS), 240)
    goals = hosts.recipe_of(agent).networks.goals
    advice, _ = goals.advice(torch.eye(3), None)
    assert advice.policy[:, 0].argmax(-1).tolist() == [1, 1, 2]
    assert goals.worth.max() > 0.8  # arriving unpaid does not wear it down
    assert hosts.evaluate(agent, partial(Counter, ends), 1).tolist() == [best]


def test_the_search_goes_on_while_only_the_actions_costs_differ():
    class Costly(Counter):
        def step(self, action):
            cell, _, *rest = super().step(action)
            return cell, (-0.1, -0.7, -0.7)[action], *rest

    model = sb3.OptionDQN("MlpPolicy", Costly(ends=False), seed=0, **GOALS).learn(160)
    assert model.policy.goal_memory.usual_reward() == pytest.approx(-0.7)
    assert not model.policy.goals.worth.any()


def test_continuous_goals_give_way_to_newer_ones():
    goals = sb3.OptionDQN("MlpPolicy", Toy(), **GOALS).policy.goals
    for i, worth in enumerate([3, *[1] * 80]):
        goals.note_arrival(torch.full((3,), float(i)), worth)
    assert goals.paying[:, 0].sort().values.tolist() == [77, 78, 79, 80]


def test_both_hosts_give_the_same_weights():
    model, recipe = both("OptionDQN", "CartPole-v1", discover="goals", goal_updates_per_step=0.1, **SMALL)

    def pairs():
        return zip(*(list(x.parameters()) for x in (model.policy, recipe.networks)), strict=True)

    assert_same_training(model, recipe, pairs, 48)


def test_traced_training_equals_eager(trace_only):
    eager, traced = (
        hosts.build("sb3", "OptionDQN", partial(Rooms, PAID), 0, compile=mode, **GOALS).learn(80)
        for mode in (False, True)
    )
    assert_close(snapshot(traced.policy), snapshot(eager.policy), atol=1e-3, rtol=1e-3)
    assert traced.learner.n_graphs == traced.recipe.goal_learning.learner.n_graphs == 1


def test_a_model_with_taken_goals_saves_exports_and_trains_on(tmp_path):
    options = [Option(torch.nn.Embedding(8, 4, _weight=torch.full((8, 4), 0.25)))]
    options += explorer("sb3").learned_options()
    model = sb3.OptionDQN("MlpPolicy", Rooms(PAID), options=options, seed=0, **QUICK).learn(80)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = sb3.OptionDQN.load(tmp_path / "model", Rooms(PAID))
    assert_close(snapshot(loaded.policy), snapshot(model.policy), atol=0, rtol=0)
    assert_close(*(x.recipe.goal_learning.optimizer.state_dict()["state"] for x in (loaded, model)))
    assert loaded.recipe.state.n_paid == model.recipe.state.n_paid > 0
    cells, module = np.arange(8), model.export()
    actions = model.predict(cells, deterministic=True)[0].tolist()
    policy = type(model.policy).load(tmp_path / "policy")
    assert policy.predict(cells, deterministic=True)[0].tolist() == actions
    module.to_onnx(tmp_path / "policy.onnx", 0)
    inputs = dict(zip(module.state_names, map(np.asarray, module.initial_state(8)), strict=True))
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs |= {"observation": cells, "is_first": np.ones(8, bool)}
    assert (
        session.run(["action"], {x.name: inputs[x.name] for x in session.get_inputs()})[0].tolist() == actions
    )
    assert loaded.learn(48).policy.goals.n_updates > model.policy.goals.n_updates


def test_a_recipes_state_holds_the_goals():
    recipe = hosts.build("torchrl", "OptionDQN", partial(Rooms, EMPTY), 1, **GOALS)
    recipe.load_state_dict(explorer("torchrl").state_dict())
    assert path(recipe.option_to(3), EMPTY)[-1] == 3 and recipe.goal_learning.optimizer.state


def test_goals_are_learned_from_a_log():
    buffer = explorer("sb3").replay_buffer
    names = ("observations", "actions", "rewards", "next_observations")
    log = {name: getattr(buffer, name)[:240].ravel() for name in names} | {"terminated": np.zeros(240, bool)}
    model = sb3.OptionDQN("MlpPolicy", Rooms(EMPTY), **GOALS)
    model.learn_offline(log, 2)
    assert path(model.option_to(3), EMPTY)[2:] == [5, 6, 7, 3]


def test_goals_are_in_the_environments_own_units():
    env = VecNormalize(make_vec_env(partial(Toy, spaces.Box(990, 1010, (3,)))))
    states = sb3.OptionDQN("MlpPolicy", env, **GOALS).learn(40).policy.goal_memory.state[:40]
    assert states.min() >= 990


@pytest.mark.parametrize("as_key", [False, True])
def test_the_search_obeys_masks(as_key):
    model = masked(sb3.OptionDQN, as_key=as_key, discover="goals", n_discovered=0, goal_updates_per_step=0.05)
    kept = model.learn(48).policy.goal_memory
    moves = kept.rows(slice(kept.size))
    assert not moves.mask.all() and moves.mask.gather(1, moves.action[:, None]).all()


def test_images_in_a_dict_are_goals_as_the_environment_gives_them():
    space = spaces.Dict(cell=spaces.Discrete(3, start=1), image=spaces.Box(0, 255, (6, 6, 3), np.uint8))
    model = sb3.OptionDQN("MultiInputPolicy", Toy(space), **GOALS).learn(40)
    goal, other = space.sample(), space.sample()
    batch = {key: torch.tensor(np.stack([goal[key], other[key]])) for key in space}
    assert model.option_to(goal).termination(batch).tolist() == [True, False]


def test_bad_input_is_named():
    for goal in (8, 0.5, [1, 2], "door"):
        with pytest.raises(ValueError, match=r"one observation of Discrete\(8\)"):
            explorer("sb3").option_to(goal)
    options = explorer("sb3").learned_options()
    for call, message in [
        (lambda: explorer("sb3").option_to(2), "has not seen 2"),  # a wall
        (lambda: sb3.OptionDQN("MlpPolicy", Toy(), **GOALS).learn(40).option_to([0, 9, 0]), "has not seen"),
        (lambda: explorer("sb3").predict(0, option=options[0]), "add_options"),
        (lambda: sb3.OptionDQN("MlpPolicy", Toy(), **GOALS).option_to([0, 0, 0]), "Train the model first"),
        (lambda: sb3.OptionDQN("MlpPolicy", Toy()).option_to([0, 0, 0]), "discover='goals'"),
        (lambda: sb3.OptionDQN("MlpPolicy", Toy(), n_discovered=2, **GOALS), "cannot be combined"),
        (lambda: sb3.OptionDQN("MlpPolicy", Toy(spaces.Discrete(10**6)), **GOALS), "up to 2048 numbers"),
        (lambda: recipes.OptionDQN(GymEnv("CartPole-v1"), options=options), r"learned on Discrete\(8\)"),
        (lambda: sb3.OptionDQN("MlpPolicy", Rooms(EMPTY), options=options * 2), "several|name"),
        (lambda: sb3.OptionDQN("MlpPolicy", Rooms(EMPTY)).add_options(options), "cannot be added later"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
