import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from rl_plugins.data import TaskReplayBuffer


def numbered(start, n):
    numbers = torch.arange(start, start + n)
    return TensorDict(
        number=numbers, next={"observation": numbers[:, None].repeat(1, 2).float()}, batch_size=[n]
    )


@given(
    writes=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 90), st.booleans()), min_size=1, max_size=10),
    capacity=st.integers(1, 100),
    context_capacity=st.integers(1, 40),
    reload=st.booleans(),
)
def test_it_holds_what_lists_would(writes, capacity, context_capacity, reload):
    buffer, stored, context, count = TaskReplayBuffer(3, capacity, context_capacity), {}, {}, 0
    for task, n, is_context in writes:
        buffer.extend(numbered(count, n), task, is_context)
        for lists in [stored] + [context] * is_context:
            lists.setdefault(task, []).extend(range(count, count + n))
        count += n
        if reload:
            state, buffer = buffer.state_dict(), TaskReplayBuffer(3, capacity, context_capacity)
            buffer.load_state_dict(state)
    assert len(buffer) == sum(min(len(numbers), capacity) for numbers in stored.values())
    assert buffer.ready_tasks.tolist() == sorted(context)
    for task, numbers in context.items():
        batch = buffer.sample_from([task], 3000, 40)[0]
        assert set(batch["number"].tolist()) == set(stored[task][-capacity:])
        assert torch.equal(batch["next", "observation"][:, 1], batch["number"].float())
        assert batch["context", "number"][batch["context_mask"]].tolist() == numbers[-context_capacity:]


@pytest.mark.parametrize("consecutive", [True, False])
def test_a_context_is_a_run_or_independent_draws_from_recent_data(consecutive):
    buffer = TaskReplayBuffer(1, context_capacity=10, consecutive_context=consecutive)
    for start in range(0, 35, 7):
        buffer.extend(numbered(start, 7), 0)
    context = buffer.sample(200, 1, 4)["context", "number"]
    assert set(context.flatten().tolist()) == set(range(25, 35))
    assert (context.diff() == 1).all() == consecutive


def test_tasks_repeat_only_when_too_few_are_ready_and_a_seed_fixes_the_sample():
    buffer = TaskReplayBuffer(9, keys=["task"])
    buffer.extend(numbered(0, 5).set("task", torch.tensor([1, 3, 4, 6, 8])))
    assert all(len(buffer.sample(4, 1, 1)["task"].unique()) == 4 for _ in range(10))
    assert sorted(buffer.sample(10, 1, 1)["task"].flatten().tolist()) == [1, 1, 3, 3, 4, 4, 6, 6, 8, 8]
    samples = [
        torch.manual_seed(3) and each.sample(2, 3, 1) for each in (buffer, pickle.loads(pickle.dumps(buffer)))
    ]
    assert_close(samples[0].to_dict(), samples[1].to_dict())
    assert set(samples[0].keys()) == {"task", "context", "context_mask"}


def test_a_collectors_padding_is_left_out():
    buffer = TaskReplayBuffer(1)
    buffer.extend(numbered(0, 6).set(("collector", "mask"), torch.arange(6) % 3 < 2).reshape(2, 3), 0)
    assert buffer.sample(1, 1, 4)["context", "number"].tolist() == [[0, 1, 3, 4]]


def test_memory_follows_the_data_however_it_is_spread():
    buffer = TaskReplayBuffer(1000, capacity=10**9)
    for start in range(0, 5000, 100):
        buffer.extend(numbered(start, 100), 7)
    buffer.extend(numbered(0, 1), 999)
    assert 5001 <= buffer.transitions.storage.max_size < 8000


def test_bad_input_is_named_and_nothing_is_lost():
    with pytest.raises(ValueError, match="no tasks"):
        TaskReplayBuffer(0)
    buffer = TaskReplayBuffer(3)
    with pytest.raises(ValueError, match="No task has any context"):
        buffer.sample(1, 1, 1)
    buffer.extend(numbered(0, 5), 0)
    buffer.extend(numbered(0, 5), 1, is_context=False)
    for tasks, message in (([0, 1], "Task 1.*no context"), ([2], "Task 2.*no transitions"), ([], "no tasks")):
        with pytest.raises(ValueError, match=message):
            buffer.sample_from(tasks, 1, 1)
    with pytest.raises(ValueError, match="below 3"):
        buffer.extend(numbered(0, 2).set("task", torch.tensor([0, -1])))
    with pytest.raises(KeyError, match="TaskCycle"):
        buffer.extend(numbered(0, 2))
    with pytest.raises(ValueError, match="observation"):
        buffer.extend(numbered(0, 2).set(("next", "observation"), torch.zeros(2, 1)), 0)
    with pytest.raises(ValueError, match="has 2 tasks"):
        buffer.load_state_dict(TaskReplayBuffer(2).state_dict())
    with pytest.raises(ValueError, match="capacity is 4"):
        TaskReplayBuffer(3, 4).load_state_dict(buffer.state_dict())
    with pytest.raises(ValueError, match="Upgrade"):
        buffer.load_state_dict({**buffer.state_dict(), "format_version": 99})
    assert len(buffer) == 10
