"""Beliefs under TorchRL's collectors: a user's own encoder, and a collector that is restored."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, InitTracker, SerialEnv

from rl_plugins import builders
from rl_plugins.data import TrialReplayBuffer
from rl_plugins.envs import TaskCycle
from rl_plugins.modules import GaussianContextEncoder, TaskLatent
from rl_plugins.objectives import PEARLLoss, SACLoss

TASKS = [[0.1 * i, 0.5] for i in range(6)]


def family(start=0):
    return GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0", max_episode_steps=3), TASKS, 2, start))


def several():
    return SerialEnv(2, [partial(family, start) for start in (0, 3)])


def collector(env, policy, steps):
    frames = steps * env.batch_size.numel()
    return Collector(env, policy, frames_per_batch=frames, auto_register_policy_transforms=True)


def test_varibad_acts_on_the_beliefs_that_replay_computes():
    policy, _, _, encoder = builders.build_varibad(several(), 2, hidden=[4])
    buffer = TrialReplayBuffer()
    buffer.extend(next(iter(collector(several(), policy, 14))))
    batch = buffer.sample(8, 6)
    beliefs = encoder.beliefs(encoder.prior_belief(8), *encoder.read(batch["context"]), batch["trial_step"])
    assert buffer.lengths.tolist() == [6] * 4
    assert_close(encoder.summary(beliefs), batch["task_latent"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("make", [family, several])
@pytest.mark.parametrize("build", [builders.build_pearl, builders.build_varibad])
def test_a_restored_collector_goes_on_with_its_task_episode_and_belief(build, make, tmp_path):
    policy = build(make(), 2, hidden=[4])[0]
    first, second = (collector(make(), policy, 15) for _ in range(2))
    batches = iter(first)
    next(batches)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=False))
    expected, found = next(batches), next(iter(second))
    assert expected["trial_episode"][..., 0, :].all() and expected["task_belief"][..., 0, :].any(-1).all()
    for key in ("task", "trial_episode"):
        assert found[key].equal(expected[key])
    assert_close(found["task_belief"][..., 0, :], expected["task_belief"][..., 0, :])
    goals = torch.tensor(TASKS)[found["task"].squeeze(-1)]
    assert_close(found["next", "reward"].squeeze(-1), -(found["next", "observation"] - goals).norm(dim=-1))


@pytest.mark.parametrize("build", [builders.build_pearl, builders.build_varibad])
def test_weight_updates_reach_the_beliefs_of_a_collector_that_copied_the_policy(build):
    policy, _, _, encoder = build(family(), 2, hidden=[4])
    options = {"frames_per_batch": 4, "auto_register_policy_transforms": True}
    source = Collector(family(), deepcopy(policy), policy_device="cpu:0", **options)
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    source.update_policy_weights_(TensorDict.from_module(policy).data)
    batch = next(iter(source))
    expected = encoder.update(batch["task_belief"], encoder.features(batch).unsqueeze(-2))
    assert_close(batch["next", "task_belief"], expected)


def test_a_primer_in_another_process_than_its_policy_is_refused(monkeypatch):
    belief = builders.build_varibad(family(), 2, hidden=[4])[0][0]
    env = family().append_transform(InitTracker()).append_transform(belief.make_tensordict_primer())
    assert len(env.rollout(2)) == 2
    monkeypatch.setattr(belief.link, "home", -1)
    with pytest.raises(RuntimeError, match="ParallelEnv itself"):
        env.rollout(2)


def test_open_trials_are_sampled_until_one_has_ended():
    buffer, policy = TrialReplayBuffer(), builders.build_varibad(family(), 2, hidden=[4])[0]
    batches = iter(collector(family(), policy, 4))
    buffer.extend(first := next(batches).clone())
    assert_close(buffer.sample(1, 2)["context", "observation"][0], first["observation"])
    buffer.extend(next(batches))
    assert buffer.lengths.tolist() == [6] and buffer.sample(9, 1)["context_mask"].all()


def test_a_state_without_places_still_loads():
    policy = builders.build_pearl(family(), 2, hidden=[4])[0]
    first, second = (collector(family(), policy, 9) for _ in range(2))
    next(iter(first))
    state = first.state_dict()
    extra = [key for key in state["env_state_dict"] if key.endswith("_extra_state")]
    assert extra
    for key in extra:
        del state["env_state_dict"][key]
    second.load_state_dict(state)
    assert next(iter(second))["task"][0] == 0


class Shifted(GaussianContextEncoder):
    window = 2

    def forward(self, rows, mask):
        mean, variance = super().forward(2 * rows, mask)
        return mean + 1000, variance


class Plain(nn.Linear):
    latent_dim = 2

    def forward(self, rows, mask):
        mean = super().forward(rows.sum(-2) / mask.sum(-1, keepdim=True)) + 1000
        return mean, torch.ones_like(mean)


@pytest.mark.parametrize("kind", [Shifted, Plain])
def test_the_users_encoder_that_trains_is_the_one_that_acts(kind):
    encoder, (actor, critics) = kind(5, 2), builders.build_sac(family(), hidden=[4], latent_dim=2)
    policy = TensorDictSequential(TaskLatent(encoder, sample=False), actor)
    steps = next(iter(collector(family(), policy, 6)))
    loss = PEARLLoss(SACLoss(actor, critics, num_qvalue_nets=None, target_entropy=-2), encoder)
    assert not steps["task_latent"][0].any() and steps["task_latent"][3].min() > 500
    batch = steps[None].exclude("task_latent", ("next", "task_latent"))
    batch.batch_size = [1]
    trained_on = []
    loss.loss.register_forward_pre_hook(lambda _, given: trained_on.append(given[0]["task_latent"]))
    loss.encoder.sample = lambda mean, _: mean
    loss(batch.set("context", steps[None, :3]))
    assert_close(trained_on[0][0, 0], steps["task_latent"][3])
    assert set(encoder.parameters()) <= set(loss.parameters())
