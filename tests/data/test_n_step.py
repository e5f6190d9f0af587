"""N-step transitions between this package and TorchRL, in both directions."""

import warnings

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Categorical, LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import DistributionalQValueActor, QValueActor

from rl_plugins.data import NStep
from rl_plugins.learner import Learner
from rl_plugins.objectives import DQNLoss
from tests.support import Table, tabular_steps

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")
# Each step pays 1, every state is worth 100, and γ is 0.5. Step 3 terminates, and step 6 is truncated.
TARGETS = [14.25, 1.75, 1.5, 1.0, 14.25, 26.5, 51.0]
LENGTHS = [3, 3, 2, 1, 3, 2, 1]


def steps(terminated=3, truncated=6):
    ends = torch.arange(10) == torch.tensor([[terminated], [truncated]])
    data = tabular_steps([0] * 10, [0] * 10, [1] * 10, [0] * 10, ends[0].tolist(), ends.any(0).tolist())
    return data.set(("next", "truncated"), ends[1].unsqueeze(-1))


def dqn(kind):
    loss = kind(QValueActor(Table(q=[[100.0, 0.0]]), spec=Categorical(2)), action_space="categorical")
    loss.make_value_estimator(gamma=0.5)
    return loss


def targets(kind, batch):
    dqn(kind)(batch := batch[:7])
    error = batch["td_error"].flatten()
    return (100 - (error if kind is DQNLoss else error.sqrt())).tolist()


@pytest.mark.parametrize("kind", [DQNLoss, objectives.DQNLoss])
@pytest.mark.parametrize("transform", [NStep, lambda *args: MultiStepTransform(*args, done_keys=["done"])])
def test_either_transform_gives_either_loss_the_right_target(kind, transform):
    assert targets(kind, transform(3, 0.5).inv(steps())) == pytest.approx(TARGETS)


def test_the_distributional_loss_projects_the_right_target():
    # All the mass is at 8, so the target is 1.75 + 8 / 8: a quarter on atom 2, and the rest on atom 3.
    logits = torch.zeros(1, 9, 2).index_fill(1, torch.tensor(8), 30.0).index_fill(1, torch.tensor(3), 4.0)
    network = TensorDictModule(Table(q=logits.tolist()), ["observation"], ["action_value"])
    actor = DistributionalQValueActor(network, torch.arange(9.0), action_space="categorical")
    batch = NStep(3, 0.5).inv(steps(-1, -1))
    assert objectives.DistributionalDQNLoss(actor, gamma=0.5)(batch)["loss"].item() == pytest.approx(27)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("is_used", [False, True])
def test_a_buffer_saved_without_lengths_trains_rightly_as_it_grows(storage, is_used, tmp_path):
    old = TensorDictReplayBuffer(storage=storage(20))
    old.extend(NStep(3, 0.5).inv(steps()).exclude("steps_to_next_obs"))
    old.storage.dumps(tmp_path / "storage")
    buffer = TensorDictReplayBuffer(storage=storage(20), transform=NStep(3, 0.5))
    buffer.extend(steps(-1, -1)) if is_used else buffer.writer.load_state_dict(old.writer.state_dict())
    buffer.storage.loads(tmp_path / "storage")
    buffer.transform[0].clear()
    buffer.extend(steps())
    for batch in (buffer[:8], buffer[8:]):
        assert batch["steps_to_next_obs"][:7, 0].tolist() == LENGTHS
        assert targets(DQNLoss, batch) == targets(objectives.DQNLoss, batch) == pytest.approx(TARGETS)


@pytest.mark.parametrize("gamma", [0.0, 0.1, 0.9999, 1.0])
def test_sampling_keeps_the_discount_for_any_gamma(gamma):
    transform = NStep(3, gamma)
    stored = transform.inv(steps())
    assert transform(stored.clone())["steps_to_next_obs"][:7, 0].tolist() == LENGTHS
    old = transform(stored.exclude("steps_to_next_obs"))
    assert_close(gamma ** old["steps_to_next_obs"][:, 0], stored["n_step_discount"])


@pytest.mark.parametrize("compile", [False, "trace", True])
def test_lost_end_flags_are_refused_in_every_mode(compile, trace_only):
    loss = dqn(DQNLoss)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0), compile=compile)
    for _ in range(3):
        learner.update(MultiStepTransform(3, 0.5).inv(steps(-1, -1)))
    assert learner.n_graphs == bool(compile)
    with pytest.raises(ValueError, match="done_keys"):
        learner.update(MultiStepTransform(3, 0.5).inv(steps()))


def test_two_step_transitions_warn_unless_they_show_their_end_flags():
    with pytest.warns(UserWarning, match="done_keys"):
        dqn(DQNLoss)(MultiStepTransform(2, 0.5).inv(steps()))
    loss = dqn(DQNLoss)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Two-step")
        loss(MultiStepTransform(2, 0.5, done_keys=["done"]).inv(steps()))
