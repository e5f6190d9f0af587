"""A loss that reads along time refuses a batch whose steps do not follow each other."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.objectives import ValueEstimators

from rl_plugins.learner import Learner
from tests.objectives.test_contract import CASES, same_noise_for_every_transition, terms  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def rollout(case, shape=(8,)):
    """One unbroken stretch of an episode in each row, as an environment gives it."""
    batch = case.batch(shape)
    batch["observation"][..., 1:, :] = batch["next", "observation"][..., :-1, :]
    for key in ("done", "is_init", ("next", "done"), ("next", "terminated")):
        batch[key] = torch.zeros(*shape, 1, dtype=torch.bool)
    return batch


@pytest.mark.parametrize("case", [case for case in CASES if case.sums_rewards], ids=str)
def test_shuffled_transposed_and_joined_rollouts_are_refused(case):
    loss, batch = case.loss().make_value_estimator(ValueEstimators.TDLambda), rollout(case, (2, 8))
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(batch[0].exclude("done"))
    for wrong in (batch[:, [1, 0, 2, 3]], batch.transpose(0, 1), batch.reshape(-1), buffer.sample(16)):
        with pytest.raises(ValueError, match="out of time order"):
            loss(wrong)
    joined = batch.reshape(-1).set(("collector", "traj_ids"), torch.arange(16) // 8)
    assert_close(terms(loss(joined)), terms(loss(batch)))
    unrelated = terms(loss(batch.flip(-1).reshape(-1, 1)))
    assert_close(unrelated, terms(loss.make_value_estimator(ValueEstimators.TD0)(batch.flip(-1))))


def test_slices_pass_and_the_check_can_be_turned_off():
    loss, batch = CASES[0].loss(), rollout(CASES[0])
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=SliceSampler(slice_len=3))
    buffer.extend(batch.set(("collector", "traj_ids"), torch.zeros(8).long()))
    sample = buffer.sample(12)
    assert_close(terms(loss(sample)), terms(loss(sample.reshape(4, 3))))
    noisy = batch.set("observation", batch["observation"] + 0.1)
    loss.check_time_order = False
    assert_close(terms(loss(noisy)), terms(loss(noisy.exclude("done"))))


def test_a_graph_bootstraps_where_it_cannot_refuse():
    loss, batch = CASES[0].loss(), rollout(CASES[0])
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0), compile="trace")
    for _ in range(2):
        learner.update(batch.clone())
    learner.update(reversed_batch := batch.flip(0))
    loss(single := batch.flip(0).reshape(-1, 1))
    assert learner.n_graphs == 1
    assert_close(reversed_batch["td_error"], single["td_error"][:, 0])
