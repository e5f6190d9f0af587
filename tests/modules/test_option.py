"""An option as a value, and what a set of them says."""

import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, InitTracker, SerialEnv, set_exploration_type

from rl_plugins import builders
from rl_plugins.functional.options import Advice, interrupted
from rl_plugins.modules import DurationTuner, GivenOptions, Option
from rl_plugins.modules.agents.options import OptionAgent, OptionValueAgent
from rl_plugins.modules.agents.protocol import as_given
from rl_plugins.modules.options.given import OptionSet

CELLS = torch.arange(4)


def ask(*options, observation=CELLS, width=3, sizes=(3,), start=0):
    return OptionSet(options, width, sizes, start)(observation, (len(observation),), "cpu")


def test_functions_of_one_observation_and_of_a_batch_say_the_same():
    parts = (lambda x: x % 3, lambda x: x == 3, lambda x: x < 2)
    advice = ask(Option(*parts), Option(*parts, vectorized=True))
    for i in range(2):
        assert advice.policy[:, i].tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]
        assert advice.termination[:, i].tolist() == [0, 0, 0, 1]
        assert advice.initiation[:, i].tolist() == [True, True, False, False]


def test_the_policy_is_asked_only_where_the_option_can_act():
    table = {0: 2, 1: 2}
    advice = ask(Option(table.__getitem__, lambda x: x not in table, lambda x: x == 0))
    assert advice.policy[:, 0, 2].tolist() == [1, 1, 0, 0]


def test_probabilities_parts_offsets_and_continuous_actions():
    assert_close(ask(Option(lambda x: [0.2, 0.8, 0])).policy[0, 0], torch.tensor([0.2, 0.8, 0]))
    assert ask(Option(lambda x: -1), start=-1).policy[0, 0].tolist() == [1, 0, 0]
    assert ask(Option(lambda x: (1, 2)), width=5, sizes=(2, 3)).policy[0, 0].tolist() == [0, 1, 0, 0, 1]
    assert ask(Option(lambda x: x / 2), width=1, sizes=None).policy.flatten().tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([lambda x: 3], "'mine'.s policy gave an action that is not in"),
        ([lambda x: 0.5], "not in the action space"),
        ([lambda x: None], "not in the action space"),
        ([lambda x: "left"], "must give numbers"),
        ([lambda x: [1, 0]], "an action or 3 probabilities"),
        ([lambda x: [2, -1, 0]], "add up to 1"),
        ([lambda x: 0, lambda x: 2], "termination must be from 0 to 1"),
        ([lambda x: 0, lambda x: [0, 1]], "termination must give one number"),
        ([lambda x: 0, 0.1, lambda x: 0.5], "initiation must be true or false"),
    ],
)
def test_a_bad_answer_names_the_option_and_the_part(parts, problem):
    with pytest.raises(ValueError, match=problem):
        ask(Option(*parts, name="mine"))


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="functions of the observation"):
        Option(1)
    with pytest.raises(ValueError, match="a probability"):
        Option(abs, 10)
    with pytest.raises(TypeError, match="list of Option"):
        ask(abs)
    with pytest.raises(ValueError, match="Two options are named 'a'"):
        ask(Option(abs, name="a"), Option(abs, name="a"))
    with pytest.raises(ValueError, match=r"shape \(\) for 4 observations"):
        ask(Option(lambda x: 0, vectorized=True))


def test_a_function_cannot_spoil_the_observation():
    observation = torch.ones(2, 3)
    ask(Option(lambda x: x.fill(0) or 0), observation=observation)
    assert observation.all()


def test_a_module_is_copied_and_stays_frozen_through_a_file(tmp_path):
    network, observation = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Softmax(-1)), torch.randn(5, 2)
    option = Option(network, lambda x: x[0] > 0, name="net")
    expected = ask(option, observation=observation)
    assert_close(expected.policy[:, 0], network[0](observation).softmax(-1))
    network[0].weight.data.zero_()
    option.save(tmp_path / "option")
    for each in (option, Option.load(tmp_path / "option"), pickle.loads(pickle.dumps(replace(option)))):
        assert_close(ask(each, observation=observation), expected)
        assert each.name == "net" and not any(x.requires_grad for x in each.policy.parameters())
    with pytest.raises(FrozenInstanceError):
        option.termination = 1


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda x: x[:-9], "truncated"),
        (lambda x: b"PK", "not written by"),
        (lambda x: x.replace(b"format ", b"format 9", 1), "Upgrade"),
    ],
)
def test_a_bad_file_is_named(tmp_path, spoil, problem):
    Option(abs).save(path := tmp_path / "option")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=problem):
        Option.load(path)


def test_a_mask_renormalizes_an_option_or_ends_it():
    advice = ask(Option(lambda x: [0.2, 0.2, 0.6]), Option(lambda x: 2), observation=CELLS[:1])
    masked = advice.under(torch.tensor([[True, True, False]]))
    assert masked.policy.tolist() == [[[0.5, 0.5, 0], [0, 0, 0]]]
    assert_close(masked.termination, torch.tensor([[0.1, 1]]))
    assert masked.initiation.tolist() == [[True, False]]


def test_only_an_option_that_may_end_gives_way_to_a_better_one_that_may_start():
    values, beta = torch.tensor([1.0, 1, 2, 3]), torch.tensor([0, 0.25, 0.25, 0.25])
    assert interrupted(beta, values, torch.tensor([True, True, True, False])).tolist() == [0, 1, 0.25, 0.25]


@given(st.sampled_from([0.0, 0.5, 1.0]), st.booleans(), st.booleans())
def test_no_option_starts_outside_its_set_and_no_action_is_forbidden(epsilon, deterministic, replays):
    n, epsilon = 300, torch.tensor(epsilon)
    advice = Advice(torch.eye(3)[torch.randint(3, (n, 2))], torch.rand(n, 2), torch.rand(n, 2) < 0.5)
    mask, is_first = (torch.rand(n, 3) < 0.6).index_fill(1, torch.tensor(0), True), torch.rand(n) < 0.3
    if replays:
        agent, first = OptionValueAgent(as_given, epsilon, 0.9, 0.2, 0.1), 0
        outputs = [torch.randn(n, 7), advice, torch.randn(n, 2, 3)]
    else:
        agent, first = OptionAgent(as_given, epsilon, advised=True), 1
        outputs = [torch.randn(n, 3), torch.rand(n, 1), torch.randn(n, 1, 3), advice]
    previous = torch.randint(3, (n,))
    action, (option,), columns = agent.act(outputs, (previous,), is_first, deterministic, mask)
    starts, rows = columns["option_switched"] | is_first, torch.arange(n)
    assert mask[rows, action].all() and (starts | (option == previous)).all()
    for i in range(2):
        chosen = starts & (option == first + i)
        assert chosen.any() and advice.initiation[chosen, i].all()


def test_how_an_exploring_agent_spends_its_choices():
    n = 20_000
    own = torch.tensor([[0.0, 1], [5, 0]]).expand(n, 2, 2)
    agent = OptionValueAgent(as_given, torch.tensor(1.0), 0.8, 0.2, 0.1)
    action, (option,), _ = agent.act(
        [torch.zeros(n, 4), None, own], agent.initial_state(n), torch.ones(n).bool()
    )
    assert_close(option.bincount() / n, torch.tensor([0.4, 0.4, 0.1, 0.1]), atol=0.015, rtol=0)
    assert action[option == 1].float().mean() == pytest.approx(0.1, abs=0.015)


def primed(env, actor):
    return env.append_transform(InitTracker()).append_transform(actor.make_tensordict_primer())


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_options_out_of_torchrl_actors_act_as_those_did(name):
    stock, _ = builders.build_actor_critic(GymEnv(name), hidden=[8])
    critic, _ = builders.build_option_critic(GymEnv(name), 2, hidden=[8])
    env = GymEnv(name)
    env = env.append_transform(GivenOptions([Option(stock), critic.option(1)], env.action_spec))
    steps = env.rollout(5)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = stock(steps.select("observation"))["action"]
    assert_close(steps["given_policy"][:, 0], expected.float())
    report = critic.inspect_options(steps.select("observation"))
    assert_close(steps["given_policy"][:, 1], report.policy[:, 1])
    assert_close(steps["given_termination"][:, 1], report.termination[:, 1])
    with pytest.raises(TypeError, match="keeps a state"):
        Option(critic)


@pytest.mark.parametrize("build", [builders.build_option_critic, builders.build_option_dqn])
def test_a_collector_stores_what_the_options_say_and_an_option_can_be_forced(build):
    env = SerialEnv(2, lambda: GymEnv("CartPole-v1"))
    lean = GivenOptions([Option(lambda x: x[2] > 0)], env.action_spec)
    env = env.append_transform(lean)
    actor = build(env, 2, hidden=[8])[0]
    actor.forced_option = 2 * (build is builders.build_option_critic)
    batch = next(iter(Collector(env, actor, frames_per_batch=150, auto_register_policy_transforms=True)))
    assert batch["next", "done"].any() and (batch["option"] == actor.forced_option).all()
    assert batch["action"].argmax(-1).equal((batch["observation"][..., 2] > 0).long())
    relabelled = lean(batch.select("observation", ("next", "observation")))
    assert relabelled["next", "given_policy"].equal(batch["next", "given_policy"])
    with pytest.raises(ValueError, match="Append GivenOptions"):
        primed(GymEnv("CartPole-v1"), actor).rollout(2, actor)


def test_a_discovered_option_comes_out_of_its_actor():
    actor = builders.build_option_dqn(env := GymEnv("CartPole-v1"), 3, hidden=[8])[0]
    steps = env.rollout(5)
    found = ask(actor.option(2), observation=steps["observation"], width=2, sizes=(2,))
    assert found.policy[:, 0].equal(actor.inspect_options(steps).policy[:, 2])
    with pytest.raises(IndexError, match="Option 3 is not"):
        actor.option(3)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("gap", [-1.0, 2.0])
def test_the_tuner_finds_the_duration_at_any_scale(scale, gap):
    """β's logit follows the termination advantage, in which the running option trails by ``gap`` errors."""
    tuner, logit = DurationTuner(10), 0.0
    for _ in range(1500):
        rate = 1 / (1 + np.exp(-logit))
        tuner.observe(rate, 0.0, scale)
        logit += 0.05 * (gap - (tuner.cost + tuner.margin) / scale)
    assert 1 / rate == pytest.approx(10, rel=0.01) and tuner.cost == pytest.approx(
        max(gap, 0) * scale, rel=0.01
    )
