import math

import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from rl_plugins.data import RequireFinite, TaskReplayBuffer
from tests.support import transitions


def flat_buffer():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20), transform=RequireFinite())
    return buffer, buffer.extend


def task_buffer():
    buffer = TaskReplayBuffer(1)
    return buffer, lambda data: buffer.extend(data, task=0)


@pytest.mark.parametrize("make", [flat_buffer, task_buffer])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("key", ["observation", ("next", "observation"), ("next", "reward")])
def test_a_bad_entry_is_named_and_nothing_is_stored(make, value, key):
    (buffer, extend), data = make(), transitions(ended=0)
    extend(data.clone())
    data[key][4, 0] = value
    with pytest.raises(ValueError) as error:
        extend(data)
    assert f"{key!r} is not finite: {value} at [4, 0]" in str(error.value) and len(buffer) == 6


@pytest.mark.parametrize(
    ("key", "flag", "exempt_when"),
    [
        ("observation", ("collector", "mask"), False),
        (("next", "observation"), ("next", "terminated"), True),
        (("next", "reward"), ("next", "reward_observed"), False),
    ],
)
def test_only_what_no_loss_reads_is_exempt(key, flag, exempt_when):
    (buffer, extend), data = flat_buffer(), transitions(ended=0)
    data[flag] = ((torch.arange(6) == 4) == exempt_when).unsqueeze(-1)
    data[key][4] = math.nan
    extend(data.clone())
    data[key][3] = math.nan
    with pytest.raises(ValueError, match=r"at \[3, 0\]"):
        extend(data)
    assert len(buffer) == 6


def test_other_names_can_be_checked():
    data = transitions().set(("camera", "depth"), torch.full((6,), math.inf))
    RequireFinite().inv(data)
    with pytest.raises(ValueError, match="depth"):
        RequireFinite("camera").inv(data)
