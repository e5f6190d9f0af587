"""Updates that read nothing back, so that a GPU can run behind the host."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rl_plugins.learner import Learner, NonFiniteError
from tests.learner.test_learner import ADAM, dqn_learner
from tests.objectives.test_contract import CASES
from tests.support import snapshot, transitions

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
FUSED = partial(ADAM, fused=True)  # plain Adam reads its step count, which it keeps on the host
both_modes = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


class Reads(TorchDispatchMode):
    """Collects the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.found.add(str(func))
        return func(*args, **(kwargs or {}))


@both_modes
def test_it_takes_the_same_steps_and_reports_the_losses_later(compile, trace_only):
    waiting, ahead = (dqn_learner(compile, FUSED) for _ in range(2))
    batches = [transitions() for _ in range(5)]
    losses = [waiting.update(batch.clone()).loss for batch in batches]
    for batch in batches:
        ahead.update(batch, wait=False)
    assert ahead.wait() == losses and ahead.wait() == []
    assert_close(snapshot(ahead.loss), snapshot(waiting.loss))


@both_modes
def test_a_bad_update_changes_nothing_and_is_reported_by_wait(compile, trace_only):
    learner, bad = dqn_learner(compile, FUSED), transitions()
    for _ in range(3):
        learner.update(transitions(), wait=False)
    before = copy.deepcopy((snapshot(learner.loss), learner.optimizer.state_dict()["state"]))
    bad["observation"][0] = torch.nan
    learner.update(bad, wait=False)  # the targets were due
    assert_close((snapshot(learner.loss), learner.optimizer.state_dict()["state"]), before, atol=0, rtol=0)
    with pytest.raises(NonFiniteError, match="1 of the last 4"):
        learner.wait()


@both_modes
@pytest.mark.parametrize("case", CASES, ids=str)
def test_nothing_is_read_inside_an_update(case, compile, trace_only):
    loss = case.loss()
    optimizer, updater = FUSED(loss.parameters()), case.updater(loss)
    learner = Learner(loss, optimizer, max_grad_norm=0.5, target_updater=updater, compile=compile)
    batches = [case.batch() for _ in range(4)]
    for batch in batches[:2]:
        learner.update(batch)
    with Reads() as ahead:
        learner.update(batches[2], wait=False)
    with Reads() as waiting:
        learner.update(batches[3])
    assert not ahead.found and waiting.found


def test_a_bad_update_creates_no_state_for_a_layer_that_was_frozen():
    learner, bad = dqn_learner(False, FUSED), transitions()
    weight = learner.optimizer.param_groups[0]["params"][0].requires_grad_(False)
    learner.update(transitions())
    weight.requires_grad_(True)
    bad["observation"][0] = torch.nan
    with pytest.raises(NonFiniteError):
        learner.update(bad, wait=False)
    learner.update(transitions())
    assert weight.isfinite().all()
