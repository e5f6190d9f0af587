"""Whole actors, losses and buffers that the released code pickled still give what they gave then.

``released_pickles.gz`` was written by running this file as a script, with commit 62178e8 on the path.
"""

import gzip
import pickle
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, GymWrapper, InitTracker
from torchrl.modules.utils import get_primers_from_module

from rl_plugins import builders, data, envs, modules, objectives

FILE = Path(__file__).with_name("released_pickles.gz")
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def use(thing, batch):
    """Act on, score or store ``batch``."""
    torch.manual_seed(0)
    if not isinstance(thing, torch.nn.Module):
        thing.extend(batch.clone())
        found = thing.sample(2, 3, 3) if isinstance(thing, data.TaskReplayBuffer) else thing.sample(3)
    else:
        found = thing(batch.clone())
    added_since = ("steps_to_next_obs", "n_safe")  # by NStep to old rows, and by SafeAction
    return found.detach().exclude(*added_since).flatten_keys().to_dict()


def test_each_pickle_gives_what_it_gave():
    for name, saved in pickle.loads(gzip.decompress(FILE.read_bytes())).items():
        thing, batch, expected = pickle.loads(saved)
        assert_close(use(thing, batch), expected, msg=lambda text, name=name: f"{name}: {text}")


def cases():
    """A name, an object and a batch for it."""

    def rollout(env, policy):
        env = env.append_transform(InitTracker())
        if (primer := get_primers_from_module(policy, warn=False)) is not None:
            env = env.append_transform(primer)
        with torch.no_grad():
            return env.rollout(4, policy, break_when_any_done=False)

    small = {"hidden": [3]}
    for task in ("CartPole-v1", "Pendulum-v1"):
        actor, network = builders.build_option_critic(GymEnv(task), 2, **small)
        batch = rollout(GymEnv(task), actor)
        yield f"options on {task}", actor, batch
        for loss in (objectives.OptionCriticLoss, objectives.ProximalOptionCriticLoss):
            yield f"{loss.__name__} on {task}", loss(network), batch
    actor, critics = builders.build_sac(GymEnv("Pendulum-v1"), **small)
    yield "SACLoss", objectives.SACLoss(actor, critics, num_qvalue_nets=None, target_entropy=-1.0), batch

    env = GymEnv("CartPole-v1")
    actor, critic = builders.build_actor_critic(env, **small)
    batch = rollout(env, actor)
    for loss in (objectives.A2CLoss, objectives.ClipPPOLoss):
        yield loss.__name__, loss(actor, critic), batch
    networks = builders.build_sac(env, **small)
    yield "DiscreteSACLoss", objectives.DiscreteSACLoss(*networks, num_actions=2, num_qvalue_nets=None), batch
    policy, network = builders.build_dqn(env, noisy=True, dueling=True, **small)
    yield "FreshNoise", policy, batch
    yield "DQNLoss", objectives.DQNLoss(network, double_dqn=True), batch
    policy, network = builders.build_ensemble(env, 3, **small)
    yield "MemberPerEpisode", policy, rollout(env, policy)
    yield "MajorityVote", TensorDictSequential(network, modules.MajorityVote(env.action_spec)), batch
    yield "EnsembleDQNLoss", objectives.EnsembleDQNLoss(network, bootstrap=False), batch
    policy, network, model = builders.build_gp_bounded(env, capacity=8, **small)
    yield "MeanPlusStd", policy, batch
    transform = Compose(
        data.BootstrapMask(2), data.NStep(2, 0.9), data.GPRewardBounds(model), data.RequireFinite()
    )
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(8), sampler=data.PrioritizedSampler(8), transform=transform
    )
    buffer.extend(batch.clone())
    yield "buffer", buffer, batch
    rule = modules.SafeAction(env.action_spec, model, 0.0)
    yield "SafeAction", TensorDictSequential(network, modules.SelectBound(), rule), batch

    env = GymWrapper(envs.TaskCycle(envs.Point(), [(0, 1), (1, 0)]))
    policy, actor, critics, encoder = builders.build_pearl(env, 2, **small)
    batch, buffer = rollout(env, policy), data.TaskReplayBuffer(2)
    buffer.extend(batch)
    yield "TaskLatent", policy, batch
    yield "TaskReplayBuffer", buffer, batch
    loss = objectives.SACLoss(actor, critics, num_qvalue_nets=None, target_entropy=-2.0)
    yield "PEARLLoss", objectives.PEARLLoss(loss, encoder), buffer.sample(2, 3, 3)


if __name__ == "__main__":
    saved = {
        name: pickle.dumps((thing, batch, use(pickle.loads(pickle.dumps(thing)), batch)))
        for name, thing, batch in cases()
    }
    FILE.write_bytes(gzip.compress(pickle.dumps(saved)))
