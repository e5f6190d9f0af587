"""GoalDQNLoss against worked numbers and a chain's true distances; the memory against Floyd and Warshall."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.objectives import SoftUpdate

from rl_plugins.functional.goals import goal_worth, ranked_policy, steps_to_goal, usual_reward
from rl_plugins.modules.options import memory
from rl_plugins.modules.options.memory import NO_ROUTE, GoalMemory, Moves
from rl_plugins.objectives import GoalDQNLoss

pytestmark = pytest.mark.filterwarnings("ignore:Found an eps value")


class Table(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = torch.nn.Parameter(torch.as_tensor(values).float())

    def forward(self, observation, goal):
        return self.values[observation[..., 0].long(), goal[..., 0].long()]


def steps(state, action, following, goal, terminated=False):
    state, following, goal = (torch.as_tensor(x).float().reshape(-1, 1) for x in (state, following, goal))
    ended = torch.full_like(state, terminated, dtype=torch.bool)
    after = {"observation": following, "terminated": ended, "done": ended}
    action = torch.as_tensor(action).reshape(-1)
    return TensorDict(observation=state, action=action, goal=goal, next=after, batch_size=[len(state)])


def built(values, gamma, **kwargs):
    loss = GoalDQNLoss(Table(values), loss_function="l2", **kwargs).make_value_estimator(gamma=gamma)
    return loss, SoftUpdate(loss, tau=1.0)


@pytest.mark.parametrize(
    ("action", "goal", "terminated", "reached", "target"),
    [
        (0, 0, False, None, -1 + 0.5 * -6),
        (1, 0, False, None, -1 + 0.5 * -6 - 0.7 * 3),  # 3 below the best action
        (0, 1, False, None, -1),
        (0, 1, True, None, -1),
        (0, 0, True, None, -1 - 0.5 * 100),
        (0, 0, False, True, -1),
    ],
)
def test_the_target(action, goal, terminated, reached, target):
    values = torch.tensor([[[-2, -5]] * 2, [[-8, -6]] * 2])
    (loss, _), batch = built(values, 0.5), steps(0, action, 1, goal, terminated)
    if reached:
        batch["next", "goal_reached"] = torch.tensor([[True]])
    error = loss(batch)["loss"]
    assert error.item() == pytest.approx((values[0, goal, action].item() - target) ** 2)
    (gradient,) = torch.autograd.grad(error, [x for x in loss.parameters() if x.requires_grad])
    assert gradient.nonzero().tolist() == [[0, goal, action]]


def test_it_learns_the_distances_along_a_chain():
    state, goal, action = torch.cartesian_prod(*map(torch.arange, (5, 5, 2))).T
    batch = steps(state, action, (state + 2 * action - 1).clamp(0, 4), goal)
    loss, updater = built(torch.zeros(5, 5, 2), 0.9)
    optimizer = torch.optim.SGD(loss.parameters(), len(batch) / 2)  # each step lands on its target
    for _ in range(30):
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        optimizer.step()
        updater.step()
    found = steps_to_goal(loss.value_network_params["module", "values"].detach().amax(-1), 0.9)
    true = (torch.arange(5) - torch.arange(5)[:, None]).abs() + torch.tensor([1, 2, 2, 2, 1]).diag()
    np.testing.assert_allclose(found, true, atol=1e-3)


def test_a_missing_goal_is_named():
    with pytest.raises(KeyError, match="needs 'goal'"):
        built(torch.zeros(2, 2, 2), 0.9)[0](steps(0, 0, 1, 1).exclude("goal"))


def test_where_each_step_costs_the_end_of_the_episode_pays():
    rewards, ended = torch.tensor([-1.0, -1, 2]), torch.tensor([False, True, False])
    usual = torch.tensor(-1.0)
    assert goal_worth(rewards, ended, usual, usual, 0.9).tolist() == pytest.approx([0, 9, 3])


def test_a_cheap_action_is_worth_nothing_and_one_that_always_pays_keeps_its_pay():
    rewards, ended = torch.tensor([-0.25, -3.0, 5.0]), torch.zeros(3, dtype=torch.bool)
    assert goal_worth(rewards, ended, torch.tensor(-1.0), rewards, 0.9).tolist() == [0, -2, 5]


def test_the_usual_reward_is_the_median_unless_that_is_noise():
    noise = torch.linspace(-1, 1, 101)  # its median absolute deviation is 0.5, so three errors are 0.28
    assert [float(usual_reward(noise + x)) for x in (0.25, -0.3)] == pytest.approx([0, -0.3])
    assert usual_reward(torch.tensor([-1e-6, -1e-6, 5])) == -1e-6


def test_a_ranked_policy_falls_back_on_the_next_best_action():
    policy = ranked_policy(torch.tensor([1.0, 3, 2]))
    assert policy[1] > 0.999 and policy[2] > 1000 * policy[0]
    assert ranked_policy(torch.tensor([1.0, 3, 2]), torch.tensor([True, False, True]))[2] > 0.999


def add(kept, state, action, following, terminated=None):
    state, following = (torch.as_tensor(x).float().reshape(-1, 1) + 1 for x in (state, following))
    ended = torch.zeros(len(state), dtype=torch.bool) if terminated is None else torch.as_tensor(terminated)
    mask = torch.ones(len(state), 2, dtype=torch.bool)
    moves = Moves(state, torch.as_tensor(action), following, ended, mask, mask)
    kept.add(moves, torch.ones(1), torch.zeros(len(state)))


@pytest.fixture(autouse=True, scope="module")
def small_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_MOST_ROWS", 16)
        yield


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=12, max_size=12), st.integers(0, 5))
def test_routes_are_shortest_paths_that_no_episode_ends_on(outcomes, goal):
    (following, ended), state, kept = (
        map(np.array, zip(*outcomes, strict=True)),
        np.arange(12) // 2,
        GoalMemory(1, 2),
    )
    for _ in range(2):
        add(kept, state, np.arange(12) % 2, following, ended)
    distance, usable = np.full((6, 6), NO_ROUTE), ~ended | (following == goal)
    distance[state[usable], following[usable]] = 1
    np.fill_diagonal(distance, 0)
    for via in range(6):
        distance = np.minimum(distance, distance[:, [via]] + distance[[via]])
    expected = np.where(usable, 1 + distance[following, goal], NO_ROUTE).clip(max=NO_ROUTE)
    assert kept.size == 12 and kept.route(torch.tensor([goal + 1.0]))[:12].tolist() == expected.tolist()


def test_a_route_goes_round_a_penalty_that_costs_more_than_the_detour():
    kept = GoalMemory(1, 2)
    for _ in range(2):
        add(kept, [0, 1, 1, 3, 4], [0, 0, 1, 0, 0], [1, 2, 3, 4, 2])
    found = [
        kept.paying_route(torch.tensor([3.0]), 0.9, x * torch.eye(16)[1])[:3].tolist() for x in (4, 1, 0)
    ]
    assert found == [[4, 5, 3], [3, 2, 3], [2, 1, 3]]


def test_a_route_outlasts_a_slip_and_follows_a_lasting_change():
    kept, steps = GoalMemory(1, 2), []
    for outcomes in ([1] * 20 + [2], [2] * 3):
        add(kept, [0] * len(outcomes), [0] * len(outcomes), outcomes)
        steps.append(kept.route(torch.tensor([2.0]))[0])
    assert steps == [1, NO_ROUTE]


def test_a_world_with_random_outcomes_has_no_routes():
    kept = GoalMemory(1, 2)
    add(kept, [0] * 8, [0] * 8, [1, 2] * 4)
    assert kept.index.states_repeat and (kept.route(torch.tensor([3.0])) == NO_ROUTE).all()


def test_a_full_memory_keeps_the_rare_states_and_finds_them():
    kept, state = GoalMemory(1, 2), torch.cat([torch.tensor([50.0]), torch.rand(300)])
    add(kept, state, [0] * 301, state + 0.1)
    assert kept.size == 16 and kept.state[kept.rare_row(torch.ones(1))] == 51


def test_a_continuous_transition_replaces_its_neighbour_from_an_earlier_task():
    kept = GoalMemory(1, 2)
    add(kept, [0, 5], [0, 0], [1, 6])
    kept.forget_task()
    add(kept, [5.25, 5.5], [0, 0], [5.25, 5.5])
    assert (kept.next_state[: kept.size, 0] - 1).tolist() == [1, 5.25, 5.5]
