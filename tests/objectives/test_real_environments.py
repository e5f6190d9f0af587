"""TorchRL's two forms of action, and any type of reward, give the same training."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, GymWrapper
from torchrl.modules import QValueActor

from rl_plugins.data import GPRewardBounds, NStep
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import RewardModel, q_network
from rl_plugins.objectives import DQNLoss
from tests.objectives.test_contract import CASES
from tests.support import Toy, snapshot


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_the_rewards_type_changes_nothing(case, dtype):
    batch, key = case.batch(), ("next", case.loss().tensor_keys.reward)
    reward = batch[key].mul(3).round()
    found = [dict(case.loss()(batch.set(key, x))) for x in (reward, reward.to(dtype))]
    assert_close(*found, atol=0, rtol=0)


def test_one_hot_and_index_actions_train_alike_from_the_environment_on():
    def run(categorical):
        torch.manual_seed(0)
        env = GymWrapper(Toy(length=3), categorical_action_encoding=categorical)
        env.set_seed(0)
        actor = QValueActor(q_network(3, 2, [4]), spec=env.action_spec)
        bounds = GPRewardBounds(RewardModel(3, 2, capacity=8, fit_interval=None), bound="upper")
        buffer = TensorDictReplayBuffer(
            storage=LazyTensorStorage(20), transform=Compose(NStep(2, 0.99), bounds)
        )
        with torch.no_grad():
            buffer.extend(rollout := env.rollout(12, actor, break_when_any_done=False))
        assert rollout["action"].shape == ((12,) if categorical else (12, 2))
        loss = DQNLoss(actor, action_space=env.action_spec)
        learner = Learner(loss, torch.optim.Adam(loss.parameters()), target_updater=TargetUpdate(loss))
        learner.update(buffer.sample(8))
        return snapshot(loss)

    assert_close(run(True), run(False), atol=0, rtol=0)
