"""TorchRL's ``Checkpoint`` holds all that a learner and its buffer need to go on."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.checkpoint import Checkpoint, GlobalRNGState
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose

from rl_plugins.data import (
    BootstrapMask,
    GPRewardBounds,
    NStep,
    PrioritizedSampler,
    RequireFinite,
    TaskReplayBuffer,
)
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import EnsembleQNetwork, GaussianContextEncoder, RewardModel
from rl_plugins.objectives import DQNLoss, EnsembleDQNLoss, PEARLLoss, SACLoss
from tests.meta_support import continuous_transitions, sac_networks
from tests.objectives.test_contract import CASES
from tests.support import snapshot, transitions

formats = pytest.mark.parametrize("format", ["directory", "archive"])


def learner_for(loss, has_targets=True):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    return Learner(
        loss,
        optimizer,
        target_updater=TargetUpdate(loss, tau=0.5, interval=2) if has_targets else None,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )


def assert_resumes_exactly(build, step, path, format="directory"):
    """``build`` gives the components by name, with other weights each time; ``step`` trains them once."""
    first, second = build(), build()
    for _ in range(3):
        step(**first)
    Checkpoint(format=format, rng=GlobalRNGState(), **first).save(path)
    expected = [step(**first).loss for _ in range(3)]
    Checkpoint(rng=GlobalRNGState(), **second).load(path)
    assert [step(**second).loss for _ in range(3)] == expected
    assert_close(snapshot(second["learner"].loss), snapshot(first["learner"].loss), atol=0, rtol=0)
    assert second["learner"].n_updates == 6


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_loss_resumes_bit_for_bit(case, tmp_path):
    def build():
        networks = case.network(())
        loss = case.loss_class(*(networks if isinstance(networks, tuple) else [networks]))
        return {"learner": learner_for(loss, case.has_targets)}

    assert_resumes_exactly(build, lambda learner: learner.update(case.batch()), tmp_path / "saved")


def test_a_checkpoint_passes_between_compiled_and_eager_learners(tmp_path, trace_only):
    compiled, eager = (learner_for(DQNLoss(torch.nn.Linear(3, 2))) for _ in range(2))
    compiled.compile = True
    for source, target in ((compiled, eager), (eager, compiled)):
        for _ in range(3):
            source.update(transitions())
        Checkpoint(learner=source).save(tmp_path / "saved")
        Checkpoint(learner=target).load(tmp_path / "saved")
        batch = transitions()
        for learner in (source, target):
            learner.update(batch.clone())
        assert_close(snapshot(target.loss), snapshot(source.loss))
    assert (compiled.n_graphs, eager.n_graphs) == (1, 0)


@formats
def test_priorities_masks_waiting_steps_and_the_gp_resume_with_the_buffer(format, tmp_path):
    def build():
        model = RewardModel(3, 2, capacity=8, update_interval=4, fit_interval=None)
        transform = Compose(
            BootstrapMask(2, copies=3), NStep(2, 0.99), GPRewardBounds(model, n_members=2), RequireFinite()
        )
        buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(16), sampler=PrioritizedSampler(16), transform=transform
        )
        loss = EnsembleDQNLoss(EnsembleQNetwork(3, 2, 2, hidden=[4], copies=3))
        return {"learner": learner_for(loss), "buffer": buffer}

    def step(learner, buffer):
        buffer.extend(transitions((5,)))
        result = learner.update(batch := buffer.sample(6))
        buffer.update_tensordict_priority(batch)
        return result

    assert_resumes_exactly(build, step, tmp_path / "saved", format)


@formats
def test_pearl_resumes_with_its_task_stores(format, tmp_path):
    def build():
        inner = SACLoss(*sac_networks(latent=2), target_entropy=-2.0, num_qvalue_nets=None)
        loss = PEARLLoss(inner, GaussianContextEncoder(6, 2, [4]))
        return {"learner": learner_for(loss), "buffer": TaskReplayBuffer(2, 8, 4)}

    def step(learner, buffer):
        buffer.extend(continuous_transitions((5,)), task=learner.n_updates % 2)
        return learner.update(buffer.sample(2, 3, 3))

    assert_resumes_exactly(build, step, tmp_path / "saved", format)
