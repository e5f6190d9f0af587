"""N-step transitions between this package and TorchRL, in both directions."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Categorical, LazyMemmapStorage, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import MLP, DistributionalQValueActor, QValueActor, ValueOperator

from rl_plugins.builders import build_sac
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


@pytest.mark.parametrize(
    ("kind", "compile"),
    [
        (DQNLoss, False),
        (DQNLoss, "trace"),
        (DQNLoss, True),
        (objectives.DQNLoss, False),
        (objectives.DQNLoss, "trace"),
    ],
)
def test_lost_end_flags_and_another_gamma_are_refused_in_every_mode(kind, compile, trace_only):
    loss = dqn(kind)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0), compile=compile)
    for transform in (MultiStepTransform, NStep):
        for _ in range(3):
            learner.update(transform(3, 0.5).inv(steps(-1, -1)))
        with pytest.raises(ValueError, match="another gamma"):
            learner.update(transform(3, 0.501).inv(steps(-1, -1)))
    assert learner.n_graphs == 2 * bool(compile)
    with pytest.raises(ValueError, match="done_keys"):
        learner.update(MultiStepTransform(3, 0.5).inv(steps()))
    with pytest.raises(ValueError, match=r"Two-step.*NStep"):
        learner.update(MultiStepTransform(2, 0.5).inv(steps()))


@pytest.mark.parametrize("kind", [objectives.IQLLoss, objectives.REDQLoss, objectives.SACLoss])
def test_a_stock_loss_is_refused_exactly_if_it_ignores_the_length(kind):
    env = GymEnv("Pendulum-v1")
    critic = TensorDictModule(MLP(4, 1, num_cells=[4]), ["observation", "action"], ["state_action_value"])
    value = [ValueOperator(MLP(3, 1, num_cells=[4]))] * (kind is objectives.IQLLoss)
    entropy = {} if value else {"target_entropy": -1.0}
    loss = kind(build_sac(env, hidden=[4])[0], critic, *value, **entropy)
    loss.make_value_estimator(gamma=0.5)
    learner, rollout = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0)), env.rollout(6)
    batch, found = NStep(3, 0.5).inv(rollout.clone()), []
    for each in (batch.clone(), batch.exclude("steps_to_next_obs")):
        torch.manual_seed(0)
        np.random.seed(0)
        found.append(loss(each)["loss_qvalue"].item())
    ignores = found[0] == found[1]
    assert ignores == (kind is not objectives.SACLoss)
    with pytest.raises(ValueError, match="not by γⁿ") if ignores else nullcontext():
        learner.update(batch)
    learner.update(NStep(1, 0.5).inv(rollout))


def test_a_window_stops_before_padding():
    stored = NStep(3, 0.5).inv(steps(-1, -1).set("mask", (torch.arange(10) < 4).long()))
    assert stored["next", "reward"][:4, 0].tolist() == [1.75, 1.75, 1.5, 1.0]


@pytest.mark.parametrize("compile", [False, "trace"])
def test_a_return_with_an_unobserved_reward_is_refused(compile):
    loss, observed = dqn(DQNLoss), torch.ones(10, dtype=torch.bool)
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), 0.0), compile=compile)
    for _ in range(3):
        learner.update(NStep(3, 0.5).inv(steps().set(("next", "reward_observed"), observed)))
    stored = NStep(3, 0.5).inv(steps().set(("next", "reward_observed"), torch.arange(10) != 4))
    assert stored["next", "reward_observed"].tolist() == [index != 4 for index in range(8)]
    with pytest.raises(ValueError, match="GPRewardBounds"):
        learner.update(stored)
