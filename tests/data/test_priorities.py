import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.replay_buffers.scheduler import LinearScheduler

from rl_plugins.data import PrioritizedSampler
from rl_plugins.data.priorities import Priorities


@given(st.integers(0, 2**16), st.sampled_from([1, 31, 32, 33, 1024, 1025, 40_000]), st.floats(0, 1))
def test_the_tree_equals_a_search_of_the_cumulative_sum(seed, capacity, alpha):
    rng = np.random.default_rng(seed)
    tree, flat = Priorities(capacity, alpha, eps=0.01), np.zeros(capacity)
    for _ in range(3):
        slots = rng.permutation(capacity)[:200]
        errors = rng.normal(size=len(slots))
        tree.update(slots, errors)
        flat[slots] = (np.abs(errors) + 0.01) ** alpha
    uniform = np.r_[0, rng.random(50)]
    slots, weights = tree.sample(uniform, beta=0.5)
    assert slots.tolist() == np.searchsorted(flat.cumsum(), uniform * flat.sum(), "right").tolist()
    expected = (capacity * flat[slots] / flat.sum()) ** -0.5
    np.testing.assert_allclose(weights, expected / expected.max(), rtol=1e-5)
    assert flat[tree.sample(np.nextafter([1.0], 0), 0.5)[0]] > 0


def test_bad_priorities_change_nothing():
    tree = Priorities(4)
    with pytest.raises(RuntimeError, match="empty"):
        tree.sample(np.zeros(1), 0.5)
    tree.add([0])
    with pytest.raises(ValueError, match="NaN"):
        tree.update([1, 2], [1, np.nan])
    with pytest.raises(IndexError, match="capacity"):
        tree.add([4])
    assert not tree.sample(np.random.rand(50), 0.5)[0].any()


def make_buffer(size, ndim=1):
    sampler = PrioritizedSampler(size, alpha=1.0, beta=1.0, eps=1e-9)
    return TensorDictReplayBuffer(storage=LazyTensorStorage(size, ndim=ndim), sampler=sampler)


def items(values):
    values = torch.as_tensor(values)
    return TensorDict(x=values, batch_size=values.shape)


def shares(buffer, n):
    return (buffer.sample(20_000)["x"].bincount(minlength=n) / 20_000).tolist()


def prioritize_by_value(buffer):
    batch = buffer.sample(500)
    buffer.update_tensordict_priority(batch.set("td_error", batch["x"].float().unsqueeze(-1)))


def test_frequencies_weights_and_wrap_around():
    buffer = make_buffer(4)
    buffer.extend(items([1, 2, 3]))
    assert shares(buffer, 4) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.012)
    prioritize_by_value(buffer)
    assert shares(buffer, 4) == pytest.approx([0, 1 / 6, 2 / 6, 3 / 6], abs=0.012)
    batch = buffer.sample(100)
    torch.testing.assert_close(batch["priority_weight"], 1 / batch["x"])
    buffer.extend(items([4]))
    buffer.add(items(5))  # replaces 1; both new items get the largest priority so far
    assert shares(buffer, 6) == pytest.approx([0, 0, 2 / 11, 3 / 11, 3 / 11, 3 / 11], abs=0.012)


def test_several_environments_in_a_two_dimensional_storage():
    buffer = make_buffer(6, ndim=2)
    buffer.extend(items([[1, 2], [3, 4]]))
    prioritize_by_value(buffer)
    assert shares(buffer, 5) == pytest.approx([0, 0.1, 0.2, 0.3, 0.4], abs=0.012)
    buffer.extend(items([[5, 6], [7, 8]]))  # wraps over 1 and 3
    assert shares(buffer, 9) == pytest.approx(np.array([0, 0, 2, 0, 4, 4, 4, 4, 4]) / 22, abs=0.012)


def test_priorities_that_arrive_with_the_data_go_to_the_right_items():
    buffer, data = make_buffer(6, ndim=2), items([[1, 2, 3], [4, 5, 6]])
    buffer.extend(data.set("td_error", data["x"].float().unsqueeze(-1)))
    assert shares(buffer, 7) == pytest.approx(np.arange(7) / 21, abs=0.012)


def test_schedules_saving_and_emptying(tmp_path):
    buffer, restored = make_buffer(4), make_buffer(4)
    buffer.extend(items([1, 4]))
    prioritize_by_value(buffer)
    buffer.sampler.alpha = 0.5
    LinearScheduler(buffer, "beta", 0.0, 4).step()
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    assert restored.sampler.beta == 0.75
    assert shares(restored, 5) == pytest.approx([0, 1 / 3, 0, 0, 2 / 3], abs=0.012)
    restored.empty()
    restored.extend(items([2]))
    assert shares(restored, 3) == [0, 0, 1]
