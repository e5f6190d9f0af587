import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close
from torchrl.objectives.value.functional import td_lambda_return_estimate

from rl_plugins import functional as F

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(1, 40), st.floats(0, 1), st.floats(0, 1))
def test_lambda_returns_equal_torchrls_loop(seed, length, gamma, lmbda):
    torch.manual_seed(seed)
    reward, value = torch.randn(2, 3, length, 1, dtype=torch.float64)
    terminated = torch.rand(3, length, 1) < 0.1
    done = terminated | (torch.rand(3, length, 1) < 0.1)
    expected = td_lambda_return_estimate(gamma, lmbda, value, reward, done, terminated)
    assert_close(F.lambda_returns(reward, value, done, terminated, gamma, lmbda, time_dim=1), expected)


def test_n_step_window():
    weights, length = F.n_step_window(tensor([[0, 0, 0], [0, 1, 1], [1, 0, 0]]).bool(), 0.5)
    assert weights.tolist() == [[1, 0.5, 0.25], [1, 0.5, 0], [1, 0, 0]] and length.tolist() == [3, 2, 1]


@given(seeds)
def test_arrival_value_lies_between_continuing_and_switching(seed):
    torch.manual_seed(seed)
    values, option = torch.randn(5, 3), torch.randint(3, (5,))
    arrival = F.arrival_value(values, torch.rand(5, 3), option)
    assert (F.pick(values, option) - 1e-6 <= arrival).all() and (arrival <= values.amax(-1) + 1e-6).all()


def test_entropy_worked_and_with_an_impossible_action():
    logits = tensor([[[0.9, 0.1]], [[1.0, 0.0]]]).log()
    log_prob, entropy = F.log_prob_and_entropy(logits, tensor([0, 0]), tensor([1, 0]))
    assert log_prob.tolist() == pytest.approx([math.log(0.1), 0])
    assert entropy.tolist() == pytest.approx([0.325, 0], abs=1e-3)


def call_and_return(beta, epsilon=0.0, first=False, n=4000):
    logits = tensor([[0.8, 0.2], [0.3, 0.7]]).log().expand(n, 2, 2)
    heads = (tensor([1.0, 3.0]).expand(n, 2), tensor(beta).expand(n, 2), logits)
    outputs = F.continue_or_switch(*heads, torch.zeros(n).long(), torch.full((n,), first), epsilon)
    return [x.float().mean().item() for x in outputs]


def test_options_continue_switch_and_sample_at_the_right_rates():
    assert call_and_return([0.0, 1.0], epsilon=1.0)[1:] == [0, 0]
    assert call_and_return([0.0, 1.0], first=True)[1:] == [1, 0]
    assert call_and_return([0.0, 0.0])[0] == pytest.approx(0.2, abs=0.02)
    assert call_and_return([0.4, 0.0], epsilon=0.5) == pytest.approx([0.35, 0.3, 0.4], abs=0.025)


def test_anneal():
    assert [F.anneal(1, 0.25, x) for x in (-1, 0.5, 2)] == [1, 0.625, 0.25]
    assert [F.anneal(1, 0.25, x, "exponential") for x in (0, 0.5, 2)] == [1, 0.5, 0.25]
    with pytest.raises(ValueError, match="positive"):
        F.anneal(1, 0, 0.5, "exponential")


def test_epsilon_greedy_is_uniform_over_valid_actions():
    scores, mask = tensor([9.0, 2, 1, 0]).expand(8000, 4), tensor([0, 1, 1, 0]).bool().expand(8000, 4)
    shares = F.epsilon_greedy(scores, 0.5, mask).bincount(minlength=4) / 8000
    assert shares.tolist() == pytest.approx([0, 0.75, 0.25, 0], abs=0.02) and shares[0] == shares[3] == 0


def test_ensemble_scores():
    values = tensor([[1.0, 0], [1, 0], [1, 9]])
    assert F.vote_scores(values).argmax() == 0 and values.mean(0).argmax() == 1
    assert F.vote_scores(values[1:]).argmax() == 1  # a tie goes to the higher mean
    assert F.mean_plus_std(tensor([[1.0, 0], [1, 4]]), -0.5).tolist() == [1, 1]
    assert F.mean_plus_std(values[:1], 3.0).tolist() == [1, 0]


def test_dueling_and_noise():
    assert F.dueling_values(tensor([5.0]), tensor([1.0, 3.0])).tolist() == [4, 6]
    assert F.scaled_noise(tensor([-4.0, 9.0])).tolist() == [-2, 3]


def test_bounded_rewards_ignore_what_was_not_observed():
    bounds = F.bounded_rewards(
        torch.ones(2), torch.full((2,), 0.25), 2, tensor([7, math.nan]), tensor([True, False])
    )
    assert bounds.tolist() == [[0.5, 7, 1.5], [0.5, 1, 1.5]]


def test_q_bounds_average_members_and_undo_crossing():
    values = tensor([[0.0, 5], [2, 5], [2, 2], [2, 2], [3, 4], [5, 4]])
    assert [bound.tolist() for bound in F.q_bounds(values)] == [[1, 2], [2, 2], [4, 5]]


@pytest.mark.parametrize(
    ("threshold", "epsilon", "mask", "action"),
    [
        (0, 1, None, 1),
        (0, 0, None, 3),
        (9, 1, None, 2),
        (9, 0, None, 2),
        (0, 1, [1, 0, 1, 1], 3),
        (9, 1, [1, 1, 0, 0], 1),
    ],
)
def test_safe_action(threshold, epsilon, mask, action):
    values, lower, upper = tensor([9.0, 0, 1, 2]), tensor([-1.0, 0, 2, 1]), tensor([9.0, 4, 3, 3])
    assert F.safe_action(values, lower, upper, threshold, epsilon, mask and tensor(mask).bool()) == action


@given(seeds, st.sampled_from([1.0, 500.0]))
def test_probability_bounds_are_the_extremes_over_the_box(seed, scale):
    torch.manual_seed(seed)
    lower = scale * torch.randn(3, dtype=torch.float64)
    upper = lower + torch.rand(3)
    corners = tensor(list(itertools.product(*zip(lower, upper, strict=True)))).softmax(-1)
    assert_close(F.action_probability_bounds(lower, upper), (corners.amin(0), corners.amax(0)))
