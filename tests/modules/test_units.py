"""The scales of observations, rewards and actions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rl_plugins.functional.outliers import without_wild
from rl_plugins.functional.returns import running_returns
from rl_plugins.modules import ActionScale, ObservationScale, RewardGP, RewardScale
from rl_plugins.modules.units import ColumnScale


def measured(rows, block=50):
    scale = ColumnScale(rows.shape[1:], std=1.0)
    for part in rows.split(block):
        scale.measure(part)
    return scale


def rewards_measured(rewards, gamma=0.5, ends=None):
    scale, rewards = RewardScale(), torch.as_tensor(rewards, dtype=torch.float32)
    ends = torch.zeros(len(rewards), dtype=torch.bool) if ends is None else torch.tensor(ends)
    for part in zip(rewards.split(50), ends.split(50), strict=True):
        scale.measure(*part, gamma)
    return scale


@given(block=st.integers(1, 30))
def test_few_readings_are_standardized_in_blocks_of_any_size(block):
    rows = torch.rand(30, 2) * torch.tensor([1e-4, 5000]) + torch.tensor([0, 1e5])
    assert_close(
        measured(rows, block)(rows), (rows - rows.mean(0)) / rows.std(0, correction=0), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("when", [0, 700, 1999])
@pytest.mark.parametrize("block", [1, 50])
def test_one_wild_reading_leaves_the_scale_as_it_would_have_been(when, block):
    rows = 20 + torch.randn(2000, 1)
    clean, spoilt = measured(rows)(rows), rows.clone()
    spoilt[when] = -1e9
    scale = measured(spoilt, block)
    assert_close(scale(rows), clean, atol=0.05, rtol=0.1)
    assert -16 <= scale(spoilt[when]) < -8


def test_a_column_that_barely_varies_is_not_blown_up():
    rows = torch.zeros(1000, 4)
    rows[:, 0], rows[:, 1], rows[500, 2], rows[::100, 3] = 7, 300 + 3e-5 * torch.randn(1000), 1e-3, 1
    scale = measured(rows)
    assert not scale(rows)[:, :2].any() and not scale(rows + 1)[:, :2].any()
    assert_close(scale(rows).amax(0)[2:], torch.tensor([4.0, 4.0]))  # a standard score would be 32 and 10
    assert scale(rows + 1e6).max() <= 16


@pytest.mark.parametrize("wild", [1e20, 3e38])
def test_a_huge_reading_or_reward_overflows_nothing(wild):
    rows = torch.cat([torch.tensor([[wild]]), 20 + torch.randn(1999, 1)])
    assert 0.7 < measured(rows, 1 + 9 * (wild > 1e30))(rows[1:]).std() < 1.1
    assert 19 < rewards_measured(torch.cat([rows[:, 0], torch.tensor([torch.nan])])).typical < 22


def test_a_prize_fits_the_atoms_from_its_eighth_time_and_samples_count_as_lasting():
    episode, ends = [-0.01] * 49 + [100], [False] * 49 + [True]
    assert 5 * rewards_measured(episode * 8, 0.99, ends * 8).for_returns > 99
    (scale := RewardScale()).measure(
        torch.tensor([0.0, 2, 50]), torch.tensor([0, 0, 1]), 0.99, in_order=False
    )
    assert 5 * scale.for_returns >= 200


def test_a_reading_that_is_not_finite_is_left_out():
    assert measured(torch.tensor([[1.0], [torch.nan], [3.0]]))(torch.tensor([4.0])) == 2


def test_an_unmeasured_scale_changes_nothing_unless_it_is_hidden():
    scale, x = ColumnScale([2]), torch.tensor([5.0, -1e20])
    assert scale(x).equal(x)
    scale.hide_until_measured()
    assert not scale(x).any()


@pytest.mark.parametrize(("shape", "channels"), [((2, 5, 5), -3), ((5, 5, 2), -1)])
def test_an_image_of_floats_is_scaled_by_channel_and_other_parts_are_left(shape, channels):
    others = {
        "bytes": spaces.Box(0, 255, shape, np.uint8),
        "unit": spaces.Box(0, 1, shape),
        "cell": spaces.Discrete(3),
    }
    scale = ObservationScale(spaces.Dict(field=spaces.Box(-np.inf, np.inf, shape), **others))
    noise = torch.rand(8, 5, 5, 2)
    batch = {"field": (noise * torch.tensor([1, 1e4])).movedim(-1, channels)} | dict.fromkeys(
        others, torch.ones(8)
    )
    scale.measure(batch)
    found = scale(batch)
    assert_close(found["field"].movedim(channels, -1), (noise - 0.5) * 3**0.5, atol=0.2, rtol=0)
    assert all(found[key] is batch[key] for key in others)


def test_running_returns():
    ends = torch.tensor([False, True, False, True])
    found = running_returns(torch.tensor([1.0, 2, 3, 4]), ends, 0.5, torch.tensor(8.0))
    assert found.tolist() == [5, 4.5, 3, 5.5]


def test_the_sizes_of_rewards():
    scale = rewards_measured([0, -1, 3, 0], ends=[False, False, True, False])  # returns 0, -1, 2.5 and 0
    assert (scale.typical, scale.rms) == pytest.approx((10 / 4, (10 / 4) ** 0.5))
    assert scale.for_returns == pytest.approx(np.std([0, -1, 2.5, 0]))
    assert rewards_measured([0, 0]).typical == 1 and rewards_measured(
        [0] * 999 + [50]
    ).typical == pytest.approx(50)


def test_returns_fit_the_atoms_although_episodes_are_cut_short():
    assert rewards_measured([-3] * 3000, gamma=0.99).for_returns == pytest.approx(300 / 5, rel=0.01)


def test_one_wild_reward_does_not_set_the_scale():
    rewards = torch.rand(2000)
    clean = rewards_measured(rewards, 0.9)
    rewards[1000] = 1e9
    scale = rewards_measured(rewards, 0.9)
    for name in ("typical", "rms", "for_returns"):
        assert float(getattr(scale, name)) == pytest.approx(float(getattr(clean, name)), rel=0.02)


def test_actions_without_bounds_keep_their_units():
    scale = ActionScale([0, -np.inf, 3, -3e38], [5000, 1, 3, 3e38])
    assert scale(torch.tensor([3750.0, 7, 7, 7])).tolist() == [0.5, 7, 7, 7]
    mean, std = scale.stretched(torch.full((4,), 0.5), torch.ones(4))
    assert (mean.tolist(), std.tolist()) == ([3750, 0.5, 0.5, 0.5], [2500, 1, 1, 1])


def test_only_wild_readings_are_clipped():
    rows = torch.stack([torch.linspace(0, 1, 41), torch.zeros(41)], 1)
    rows[-1] = 100
    expected = rows.clone()
    expected[-1, 0] = 0.975 + 1.5 * 0.95
    assert_close(without_wild(rows), expected)


def test_one_wild_input_does_not_blur_the_gp():
    x, gp = torch.linspace(0, 6, 120).unsqueeze(-1), RewardGP(1, capacity=128)
    gp.observe(torch.tensor([[1e7]]), torch.zeros(1))
    gp.observe(x[order := torch.randperm(120)], x[order, 0].sin())
    assert_close(gp.predict(x)[0].float(), x[:, 0].sin(), atol=0.05, rtol=0)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_gp_doubts_the_first_move_of_an_input_alike_in_any_units(unit):
    def doubt(unit):
        gp = RewardGP(1)
        gp.observe(torch.zeros(8, 1), torch.full((8,), 3 * unit))
        return gp.predict(torch.tensor([[0], [unit]]))[1] / unit

    assert_close(doubt(unit), doubt(1.0), rtol=1e-5, atol=0)
    assert doubt(unit)[1] > 5 * doubt(unit)[0]
