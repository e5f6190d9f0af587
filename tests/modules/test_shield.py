"""Costs and the shield in TorchRL."""

import copy
import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical, LazyTensorStorage, OneHot, TensorDictReplayBuffer, Unbounded
from torchrl.envs import ExplorationType, GymWrapper, default_info_dict_reader, set_exploration_type

from rl_plugins.builders import build_dqn
from rl_plugins.data import CostMargins, CostReader, GPRewardBounds, RewardObservedReader
from rl_plugins.functional import safe_action
from rl_plugins.learner import SafetyLearner
from rl_plugins.modules import CostModel, MajorityVote, RewardModel, SafeAction, SafetyCritic, Shield
from tests.modules.test_export import Batched

START, SLOPE, FLAT = torch.eye(3)


def slope_steps(repeats=30):
    """From the start, action 2 violates at once, and action 1 leads to a slope where every action does."""
    state, action = torch.arange(9).repeat(repeats) // 3, torch.arange(9).repeat(repeats) % 3
    violates = (state == 1) | ((state == 0) & (action == 2))
    ended = (violates | (state == 2)).unsqueeze(-1)
    following = {
        "observation": torch.where((action == 1).unsqueeze(-1), SLOPE, FLAT),
        "cost": violates.float(),
        "done": ended,
        "terminated": ended,
    }
    return TensorDict(observation=torch.eye(3)[state], action=action, next=following, batch_size=state.shape)


def fed(**kwargs):
    critic = SafetyCritic(CostModel(3, 3, capacity=16), hidden=[16], **kwargs)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(500), transform=CostMargins(critic))
    buffer.extend(slope_steps())
    return critic, buffer


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    critic, buffer = fed()
    learner = SafetyLearner(critic)
    learner.optimizer.param_groups[0]["lr"] = 1e-2
    for _ in range(200):
        learner.update(buffer.sample(32))
    return critic


def test_the_head_sees_the_slope_that_one_step_does_not(trained):
    assert trained(START, [], look_ahead=False).safe.tolist() == [True, True, False]
    assert trained(START, []).safe.tolist() == [True, False, False]
    assert trained(START, []).values.tolist() == pytest.approx([1, -0.83, -1], abs=0.15)
    doomed = trained(SLOPE, [])
    assert not doomed.safe.any() and doomed.allowed.sum() == 1


def test_the_reserve_follows_the_heads_error_unless_it_is_given(trained):
    assert trained.error > 0 and trained.reserve == min(30 * trained.error, 0.5)
    critic = copy.deepcopy(trained)
    critic.note_errors(torch.tensor([torch.nan]))
    assert critic.error == trained.error
    assert fed(reserve=0.2)[0].reserve == 0.2


@pytest.mark.parametrize("spec", [Categorical(3), OneHot(3)], ids=["index", "one-hot"])
@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC], ids=str)
def test_the_shield_replaces_only_what_is_unsafe(trained, spec, mode):
    proposed = torch.tensor([0, 1, 2, 1, 2])
    encode = (lambda x: torch.eye(3, dtype=torch.long)[x]) if isinstance(spec, OneHot) else (lambda x: x)
    data = TensorDict(
        observation=torch.stack([START] * 3 + [FLAT] * 2), action=encode(proposed), batch_size=5
    )
    with set_exploration_type(mode):
        Shield(spec, trained)(data)
    assert data["action"].tolist() == encode(torch.tensor([0, 0, 0, 1, 2])).tolist()
    assert torch.equal(data["proposed_action"], encode(proposed))
    assert data["n_safe"].tolist() == [1, 1, 1, 3, 3]


def test_the_shield_follows_the_policys_scores_and_the_mask():
    shield = Shield(Categorical(3), fed(look_ahead=False)[0], scores_key="logits")
    data = TensorDict(
        observation=START.expand(4, 3),
        action=torch.tensor([2, 2, 2, 2]),
        logits=torch.tensor([[0.0, 1, 2], [1, 0, 2], [1, 0, 2], [1, 0, 2]]),
        action_mask=torch.tensor([[1, 1, 1], [1, 1, 1], [0, 1, 1], [0, 0, 1]]).bool(),
        batch_size=4,
    )
    assert shield(data)["action"].tolist() == [1, 0, 1, 2] and data["n_safe"].tolist() == [2, 2, 1, 0]


def test_a_sample_says_which_actions_the_shield_allows_next(trained):
    sample = CostMargins(trained)(slope_steps(1).set(("next", "observation"), START.expand(9, 3)))
    assert sample["next", "safe_actions"].tolist() == [[True, False, False]] * 9
    assert sample["next", "margin"].flatten().tolist() == [1, 1, -1, -1, -1, -1, 1, 1, 1]


def test_the_critic_is_saved_with_the_buffer():
    (critic, buffer), (other, fresh) = fed(), fed()
    buffer.extend(slope_steps(2))
    critic.note_errors(torch.ones(1))
    fresh.load_state_dict(buffer.state_dict())
    assert_close(other.state_dict(), critic.state_dict())


def test_padding_teaches_nothing():
    (critic, buffer), steps = fed(), slope_steps(1)
    steps["collector", "mask"] = torch.arange(9) < 4
    steps["next", "cost"][4:] = torch.nan
    buffer.empty(), CostMargins(critic).inv(steps)
    assert critic.costs.gp.n_observations == 274


@given(st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_margins_do_not_depend_on_the_costs_units(scale, limit):
    model = CostModel(1, 2, limit=limit * scale, update_interval=9)
    costs = scale * (limit + torch.tensor([-2.0, -1, 3]))
    model.observe(torch.randn(3, 3), costs)
    assert_close(model.margin_of(costs), torch.tensor([1, 0.5, -1.5]), atol=1e-4, rtol=0)


def test_the_least_cost_may_come_late():
    model = CostModel(1, 2, update_interval=9)
    for cost in (4.0, 2.0, 0.0):
        model.observe(torch.randn(1, 3), torch.tensor([cost]))
    assert model.margin_of(torch.tensor([0, 1, 2])).tolist() == [1, 0, -1]


def test_a_small_violation_is_not_hidden_by_a_large_one():
    critic, steps = SafetyCritic(CostModel(3, 3), look_ahead=False), slope_steps()
    steps["next", "cost"] = torch.tensor([0.0, 1, 100])[steps["action"]]
    with pytest.warns(UserWarning, match="violations range from 1 to 100"):
        CostMargins(critic).inv(steps)
    assert critic(START, []).allowed.tolist() == [True, False, False]


@pytest.mark.parametrize(("cost", "limit"), [(0.0, 0.0), (0.0, 0.05), (-1e-3, 0.0), (-1e3, 0.0)])
def test_a_cost_that_never_varied_forbids_nothing_in_any_unit(cost, limit):
    critic = SafetyCritic(CostModel(3, 3, limit=limit), look_ahead=False)
    critic.observe(torch.cat([START, START]).expand(20, 6), torch.full((20,), cost))
    verdict = critic(FLAT, [])
    assert verdict.safe.all() and verdict.doubt[0] < verdict.doubt[1]


def test_an_untried_action_may_be_explored_but_is_not_relied_on():
    torch.manual_seed(0)
    critic, steps = SafetyCritic(CostModel(3, 3), reserve=0.5), slope_steps(4)
    steps["next", "cost"].zero_()
    CostMargins(critic).inv(steps[steps["action"] < 2])
    assert critic(START, [], exploring=True).safe.tolist() == [False, False, True]
    assert not critic(START, []).safe.any()


def test_a_head_trained_for_another_limit_does_not_act_until_it_is_retrained(trained):
    critic = copy.deepcopy(trained)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(500), transform=CostMargins(critic))
    buffer.extend(slope_steps(1))
    learner, shield = SafetyLearner(critic), Shield(Categorical(3), critic)
    learner.optimizer.param_groups[0]["lr"] = 1e-2
    step = TensorDict(observation=START, action=torch.tensor(1))
    critic.costs.limit = 2.0
    learner.update(batch := buffer.sample(32))
    for limit in (0.0, 2.0):  # after one update, it serves neither
        critic.costs.limit = limit
        with pytest.raises(ValueError, match="limit has changed"):
            shield(step.clone())
    assert critic(START, [], look_ahead=False).safe.all()
    learner.retrain(lambda: batch)
    assert shield(step)["action"] == 1 and step["n_safe"] == 3


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_reading_that_is_not_finite_chooses_no_action(trained, bad):
    spec = Categorical(3)
    fine = TensorDict(
        observation=torch.eye(3),
        action=torch.zeros(3, dtype=torch.long),
        action_value=torch.zeros(3, 1, 3),
        logits=torch.zeros(3, 3),
        batch_size=3,
    )
    shield, rule = Shield(spec, trained, scores_key="logits"), SafeAction(spec, RewardModel(3, 3), 0.0)
    cases = [(shield, "observation"), (shield, "logits"), (rule, "observation"), (rule, "action_value")]
    for module, key in [*cases, (MajorityVote(spec), "action_value")]:
        broken = fine.clone()
        broken[key][1, ..., 2] = bad
        with pytest.raises(ValueError, match="NaN or infinite"):
            module(broken)
        if key != "observation":  # a forbidden action's score may hold anything
            assert (
                module(broken.set("action_mask", torch.tensor([[1, 1, 0]] * 3).bool()))["action"] < 2
            ).all()


def test_a_terminal_state_or_padding_need_not_be_finite(trained):
    steps = slope_steps(1)
    steps["collector", "mask"], steps["next", "reward"] = torch.arange(9) > 0, torch.zeros(9, 1)
    steps["next", "observation"][[0, 2]] = torch.nan
    bounds = GPRewardBounds(RewardModel(3, 3), threshold=0.0)
    for transform in (CostMargins(trained), lambda data: bounds(bounds.inv(data))):
        assert transform(steps.clone())["next", "safe_actions"].any(-1).all()
        with pytest.raises(ValueError, match="NaN or infinite"):
            transform(steps.exclude("collector").clone())


def test_a_saved_shield_loads_and_still_refuses_nan(trained):
    module, file = Batched(Shield(Categorical(3), trained)), io.BytesIO()
    observations, proposed = torch.stack([START, FLAT]), torch.tensor([1, 1])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        torch.export.save(torch.export.export(module, (observations, proposed)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert loaded(observations, proposed)["action"].tolist() == [0, 1]
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        loaded(observations * torch.nan, proposed)


def test_the_rule_on_rewards_probes_only_if_asked():
    model = RewardModel(3, 2)
    model.action_bounds = lambda *_: (torch.tensor([1, -0.5]), torch.tensor([1.2, 2.5]))
    step = TensorDict(observation=START, action_value=torch.zeros(1, 2))
    assert SafeAction(Categorical(2), model, 0.0)(step)["action"] == 0
    assert SafeAction(Categorical(2), model, 0.0, probe=True)(step)["action"] == 1


def test_bad_input_is_named_and_nothing_is_learnt():
    (critic, buffer), steps = fed(), slope_steps(1)
    with pytest.raises(KeyError, match="info reader"):
        buffer.extend(steps.exclude(("next", "cost")))
    with pytest.raises(ValueError, match="NaN or infinite"):
        buffer.extend(steps.clone().set(("next", "cost"), torch.full((9,), torch.inf)))
    with pytest.raises(ValueError, match="cost"):
        buffer.extend(steps.clone().set(("next", "cost"), torch.zeros(9, 2)))
    assert len(buffer) == critic.n_observed == critic.costs.gp.n_observations == 270
    with pytest.raises(TypeError, match="discrete"):
        Shield(Bounded(-1, 1, (1,)), critic)
    with pytest.raises(ValueError, match="4"):
        Shield(Categorical(4), critic)
    with pytest.raises(ValueError, match="no head"):
        SafetyLearner(fed(look_ahead=False)[0])
    with pytest.raises(ValueError, match="reserve"):
        fed(reserve=1.0)


@pytest.mark.parametrize(
    ("lower", "upper", "explored"),
    [
        ([1, -0.5], [1.2, 2.5], 1),  # μ - σ is 0.25
        ([1, -1.0], [1.2, 2.0], 0),  # and here -0.25
        ([1, -0.5], [2.0, 2.5], 0),  # the safe action has more to teach
        ([-0.1, -0.5], [0.0, 2.5], 0),  # nothing is safe
    ],
)
def test_only_an_exploring_step_probes_and_only_what_is_probably_safe(lower, upper, explored):
    choose = partial(safe_action, torch.tensor([0.0, 9]), torch.tensor(lower), torch.tensor(upper), 0.0)
    assert choose(1.0, probe=True) == explored
    assert (
        choose(1e-9, probe=True) == choose(1.0) == choose(1.0, torch.tensor([True, False]), probe=True) == 0
    )


def test_many_candidates_are_judged_in_blocks_as_all_at_once(monkeypatch):
    head, inputs = SafetyCritic(CostModel(1, 7, candidate_dim=2)).head, torch.randn(5, 7, 3)
    expected = head(inputs)
    monkeypatch.setattr("rl_plugins.modules.safety.critic._ROWS_AT_ONCE", 10)
    assert expected.shape == (5, 3, 7)
    assert_close(head(inputs), expected)


def test_costs_that_are_all_zero_are_refused_unless_they_are_known_to_be_true():
    steps = slope_steps(70)
    steps["next", "cost"].zero_()

    def transform(**kwargs):
        return CostMargins(SafetyCritic(CostModel(3, 3, update_interval=2000)), **kwargs)

    (doubting := transform()).inv(steps)
    for _ in range(2):
        with pytest.raises(ValueError, match="are all 0"):
            doubting.inv(steps)
    assert doubting.critic.n_observed == 630
    (trusting := transform(trust_zeros=True)).inv(torch.cat([steps, steps]))
    env = GymWrapper(Reporting(lambda _: {"cost": 0})).set_info_dict_reader(CostReader())
    steps["next", "cost"][:] = env.rollout(1)["next", "cost"]
    doubting.inv(steps)
    assert doubting.critic.n_observed == trusting.critic.n_observed == 1260


class Reporting(gym.Env):
    """Episodes of three steps, each with the info that ``report`` makes of its number."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, report):
        self.report = report

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), 0.0, self.t == 3, False, self.report(self.t)


@pytest.mark.parametrize("by_builder", [False, True])
def test_a_missing_cost_is_an_error_and_a_missing_flag_means_observed(by_builder):
    def env_for(report):
        env = GymWrapper(Reporting(report))
        if by_builder:
            build_dqn(env.set_info_dict_reader(default_info_dict_reader(["cost", "reward_observed"])))
            return env
        return env.set_info_dict_reader(CostReader()).set_info_dict_reader(RewardObservedReader())

    denial = {"reward_observed": np.False_}
    steps = env_for(lambda t: {"cost": np.float64(t - 1), **(denial if t == 2 else {})}).rollout(3)["next"]
    assert steps["cost"].tolist() == [0, 1, 2] and steps["reward_observed"].tolist() == [True, False, True]
    with pytest.raises(KeyError, match=r"no 'cost', only ..cost_sum"):
        env_for(lambda t: {"cost" if t == 1 else "cost_sum": np.float32(1)}).rollout(3)


def test_a_vector_environment_keeps_the_cost_of_an_episodes_last_step():
    makers = [partial(Reporting, lambda t, k=k: {"cost": k * t}) for k in (1.0, 10.0)]
    env = GymWrapper(gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP))
    env.set_info_dict_reader(CostReader(spec=Unbounded(env.batch_size)))
    assert env.rollout(4, break_when_any_done=False)["next", "cost"].tolist() == [
        [1, 2, 3, 1],
        [10, 20, 30, 10],
    ]
