import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_plugins.data import TaskReplayBuffer, TrialReplayBuffer


def trial(name, length):
    """An observation is (trial, step). The trial's first episode has two steps."""
    steps = torch.arange(length)
    return TensorDict(
        observation=torch.stack([torch.full_like(steps, name), steps], -1).float(),
        is_init=((steps == 0) | (steps == 2))[:, None],
        trial_episode=(steps >= 2).long()[:, None],
        batch_size=[length],
    )


def sampled_trials(buffer):
    """The lengths of the trials that it gives, by name. Each must be whole, and in order."""
    batch, found = buffer.sample(200, 3), {}
    seen, context, mask = batch["observation"], batch["context", "observation"], batch["context_mask"]
    assert seen.equal(context.take_along_dim(batch["trial_step"][..., None], 1))
    assert mask.gather(1, batch["trial_step"]).all()
    for rows, is_real in zip(context, mask, strict=True):
        name, length = int(rows[0, 0]), int(is_real.sum())
        assert rows[is_real].tolist() == [[name, step] for step in range(length)]
        found[name] = length
    return found


@given(st.lists(st.integers(1, 6), min_size=1, max_size=9))
def test_it_keeps_the_newest_trials_that_fit_whole(lengths):
    buffer = TrialReplayBuffer(10)
    for name, length in enumerate(lengths):
        buffer.add(trial(name, length))
    kept = {name: length for name, length in enumerate(lengths) if sum(lengths[name:]) <= 10}
    assert sampled_trials(buffer) == kept and len(buffer) == sum(kept.values())


@given(st.integers(1, 12))
def test_a_collectors_batches_are_cut_into_trials_wherever_they_end(frames):
    buffer = TrialReplayBuffer()
    streams = [torch.cat([trial(0, 5), trial(1, 4), trial(2, 3)]), torch.cat([trial(3, 7), trial(4, 5)])]
    for batch in torch.stack(streams).split(frames, 1):
        buffer.extend(batch)
    assert sampled_trials(buffer) == {0: 5, 1: 4, 3: 7} and len(buffer) == 24
    buffer.end_trials()
    assert sampled_trials(buffer) == {0: 5, 1: 4, 2: 3, 3: 7, 4: 5}


def test_another_task_is_another_trial_even_in_mid_episode():
    buffer = TrialReplayBuffer()
    for task, steps in enumerate([trial(0, 3), trial(1, 5)[3:]]):
        buffer.extend(steps.set("task", torch.full((len(steps), 1), task)))
    assert sampled_trials(buffer) == {0: 3}


def test_every_transition_is_as_likely_as_any_other():
    buffer = TrialReplayBuffer()
    for name, length in enumerate((1, 3)):
        buffer.add(trial(name, length))
    counts = buffer.sample(8000, 1)["observation"].unique(dim=0, return_counts=True)[1]
    assert counts.tolist() == pytest.approx([2000] * 4, rel=0.08)


def test_a_saved_buffer_goes_on_with_its_open_trial(tmp_path):
    first, second, steps = TrialReplayBuffer(), TrialReplayBuffer(), torch.cat([trial(0, 3), trial(1, 5)])
    first.extend(steps[:5])
    first.dumps(tmp_path / "new" / "buffer")
    second.loads(tmp_path / "new" / "buffer")
    second.extend(steps[5:])
    second.end_trials()
    assert sampled_trials(second) == {0: 3, 1: 5}


def test_the_buffer_by_task_saves_alike_and_neither_opens_the_others_state(tmp_path):
    first, second = TaskReplayBuffer(2), TaskReplayBuffer(2)
    first.extend(trial(7, 4), 1)
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.ready_tasks.tolist() == [1] and len(second) == 4
    assert (second.sample(1, 3, 2)["context", "observation"][..., 0] == 7).all()
    with pytest.raises(ValueError, match="PEARL's buffer"):
        TrialReplayBuffer().loads(tmp_path)
    with pytest.raises(ValueError, match="VariBAD's buffer"):
        second.load_state_dict(TrialReplayBuffer().state_dict())


def test_bad_input_is_named_and_changes_nothing():
    buffer = TrialReplayBuffer(5)
    with pytest.raises(ValueError, match="buffer is empty"):
        buffer.sample(1, 1)
    buffer.add(trial(0, 3))
    with pytest.raises(ValueError, match="6 steps cannot be kept"):
        buffer.add(trial(1, 6))
    with pytest.raises(KeyError, match="TaskCycle"):
        buffer.extend(trial(1, 2).exclude("trial_episode"))
    with pytest.raises(ValueError, match="observation"):
        buffer.add(trial(1, 2).set("observation", torch.full((2, 2), torch.nan)))
    assert sampled_trials(buffer) == {0: 3}


def test_samples_of_open_trials_follow_their_new_steps():
    buffer = TrialReplayBuffer()
    for length in (3, 6):
        buffer.go_on(0, TensorDict(observation=torch.zeros(3, 1), batch_size=[3]))
        assert buffer.padded_length == buffer.sample(1, 1)["context_mask"].sum() == length
