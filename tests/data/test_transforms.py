import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose

from rl_plugins.data import BootstrapMask, GPRewardBounds, NStep, PrioritizedSampler
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import EnsembleQNetwork, RewardModel
from rl_plugins.objectives import EnsembleDQNLoss
from tests.learner.test_learner import continuous_transitions, stock_learner
from tests.support import transitions


def make_buffer(*transforms, ndim=1, **kwargs):
    return TensorDictReplayBuffer(
        storage=LazyTensorStorage(2000, ndim=ndim), transform=Compose(*transforms), **kwargs
    )


def test_masks_are_drawn_once_and_shared_by_a_members_heads():
    buffer = make_buffer(BootstrapMask(4, 0.3, copies=3))
    buffer.extend(transitions((1000,)))
    masks = buffer[:]["bootstrap_mask"]
    assert torch.equal(masks, buffer[:]["bootstrap_mask"]) and torch.equal(masks[:, :4], masks[:, 8:])
    assert masks.float().mean().item() == pytest.approx(0.3, abs=0.02) and len(masks.unique(dim=0)) == 16


@given(st.integers(0, 2**16), st.integers(1, 4), st.integers(1, 12))
def test_n_step_equals_a_plain_loop_however_the_data_is_cut(seed, n_steps, chunk):
    torch.manual_seed(seed)
    data, transform = transitions((2, 12)).refine_names(None, "time"), NStep(n_steps, 0.5)
    parts = [transform.inv(part) for part in data.split(chunk, -1)]
    stored = torch.cat([part for part in parts if part is not None], -1)
    assert stored.shape == (2, 13 - n_steps)
    for env in range(2):
        for start in range(13 - n_steps):
            total = 0
            for i in range(n_steps):
                last = data[env, start + i]["next"]
                total += 0.5**i * last["reward"]
                if last["done"]:
                    break
            assert_close(dict(stored[env, start]["next"]), {**last, "reward": total})
            assert stored[env, start]["n_step_discount"] == 0.5 ** (i + 1)


@pytest.mark.parametrize(
    ("key", "marks"),
    [(("collector", "traj_ids"), [0, 1, 1, 1]), ("is_init", [[True], [True], [False], [False]])],
)
def test_n_step_stops_at_a_reset(key, marks):
    data = transitions((4,), ended=0).set(key, torch.tensor(marks))
    assert NStep(2, 0.5).inv(data)["n_step_discount"].tolist() == [0.5, 0.25, 0.25]


def test_waiting_steps_are_saved_and_can_be_dropped(tmp_path):
    buffer, restored, data = make_buffer(NStep(3, 0.5)), make_buffer(NStep(3, 0.5)), transitions((10,))
    data.refine_names("time")
    buffer.extend(data[:5])
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    restored.extend(data[5:])
    assert torch.equal(restored[:]["observation"], data[:8]["observation"])
    buffer.transform[0].clear()
    buffer.extend(data[5:])
    assert torch.equal(buffer[3:]["observation"], data[5:8]["observation"])


def half_observed(shape):
    data = transitions(shape, ended=0)
    observed = torch.rand(*shape, 1) < 0.5
    data["next", "reward"] = torch.where(observed, data["observation"][..., :1], torch.nan)
    return data.set(("next", "reward_observed"), observed)


def expected_bounds(model, data):
    mean, std = model.gp.predict(torch.cat([data["observation"], torch.eye(2)[data["action"]]], -1))
    middle = torch.where(data["next", "reward_observed"][..., 0], data["next", "reward"][..., 0], mean)
    return torch.stack([mean - 2 * std, middle, mean + 2 * std], -1).float()


def test_bounds_follow_the_current_gp_and_fill_in_missing_rewards():
    model, data = RewardModel(3, 2), half_observed((20,))
    buffer = make_buffer(GPRewardBounds(model, 2.0, n_members=2))
    buffer.extend(data)
    assert model.gp.n_observations == data["next", "reward_observed"].sum()
    early = buffer[:]["next", "reward"]
    buffer.extend(half_observed((200,)))
    late = buffer[:20]["next", "reward"]
    assert_close(late, expected_bounds(model, data).repeat_interleave(2, -1))
    assert (late[:, 5] - late[:, 0]).mean() < 0.1 * (early[:, 5] - early[:, 0]).mean()
    assert_close(late[:, 2], data["observation"][:, 0], atol=0.05, rtol=0)


def test_n_step_bounds_sum_each_steps_bounds():
    model, data = RewardModel(3, 2), half_observed((10,))
    data["next", "done"][4] = True
    buffer = make_buffer(NStep(2, 0.5), GPRewardBounds(model, observed_key="seen"))
    buffer.extend(data.clone().rename_key_(("next", "reward_observed"), ("next", "seen")))
    each = expected_bounds(model, data)
    assert_close(
        buffer[:]["next", "reward"], each[:-1] + 0.5 * each[1:] * (torch.arange(9) != 4).unsqueeze(-1)
    )
    with pytest.raises(ValueError, match="Compose"):
        make_buffer(GPRewardBounds(model), NStep(2, 0.5)).extend(data)


def test_one_bound_serves_a_stock_loss_and_the_gp_is_saved_with_the_buffer(tmp_path):
    buffer, restored = (
        make_buffer(GPRewardBounds(RewardModel(3, action_dim=1), bound="lower")) for _ in range(2)
    )
    data = continuous_transitions()
    buffer.extend(data)
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    mean, std = buffer.transform[0].model.gp.predict(torch.cat([data["observation"], data["action"]], -1))
    assert_close(restored[:]["next", "reward"], (mean - 2 * std).float().unsqueeze(-1))
    assert stock_learner("SAC", False).update(restored.sample(4)).priority.shape == (4,)


@pytest.mark.parametrize("shape", [(40,), (2, 20)])
def test_everything_combines_in_one_compiled_update(shape, trace_only):
    transforms = (BootstrapMask(2, copies=3), NStep(3, 0.99), GPRewardBounds(RewardModel(3, 2), n_members=2))
    buffer = make_buffer(*transforms, ndim=len(shape), sampler=PrioritizedSampler(2000))
    buffer.extend(half_observed(shape))
    loss = EnsembleDQNLoss(EnsembleQNetwork(3, 2, 2, copies=3, noisy=True, dueling=True), double_dqn=True)
    learner = Learner(
        loss, torch.optim.Adam(loss.parameters()), target_updater=TargetUpdate(loss), compile=True
    )
    for _ in range(4):
        batch = buffer.sample(16)
        learner.update(batch)
        buffer.update_tensordict_priority(batch)
    assert learner.n_graphs == 1 and batch["priority_weight"].min() < 1


def test_a_negative_beta_says_what_to_do():
    with pytest.raises(ValueError, match="≥ 0"):
        GPRewardBounds(RewardModel(3, 2), beta=-1)
