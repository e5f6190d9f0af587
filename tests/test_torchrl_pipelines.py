"""The builders' networks and every loss, under TorchRL's own trainer and collectors."""

import itertools
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv, GymWrapper, SerialEnv
from torchrl.record import CSVLogger
from torchrl.trainers import ReplayBufferTrainer, Trainer, UpdateWeights

from rl_plugins import builders, objectives
from rl_plugins.data import (
    BootstrapMask,
    GPRewardBounds,
    PrioritizedSampler,
    TaskReplayBuffer,
    TrialReplayBuffer,
)
from rl_plugins.envs import TaskCycle
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import GivenOptions, Option
from rl_plugins.trainers import LearnerStepper

FRAMES, SMALL = 16, {"hidden": [8]}


class Parts(NamedTuple):
    policy: Any
    loss: Any
    buffer: Any = None


def replay(transform=None, **kwargs):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(100), transform=transform, batch_size=8, **kwargs)


def option_critic(env, loss=objectives.OptionCriticLoss):
    actor, network = builders.build_option_critic(env, **SMALL)
    return Parts(actor, loss(network))


def option_dqn(env):
    actor, *networks = builders.build_option_dqn(env, 2, **SMALL)
    return Parts(actor, objectives.OptionDQNLoss(*networks, n_given=actor.n_given), replay())


def with_option(make_env, action):
    env = make_env()
    return env.append_transform(GivenOptions([Option(lambda _: action)], env.action_spec))


def dqn(env, **kwargs):
    policy, actor = builders.build_dqn(env, **SMALL, **kwargs)
    return Parts(policy, objectives.DQNLoss(actor), replay(sampler=PrioritizedSampler(100)))


def ensemble(env):
    policy, network = builders.build_ensemble(env, 3, **SMALL)
    return Parts(policy, objectives.EnsembleDQNLoss(network), replay(BootstrapMask(3)))


def gp_bounded(env):
    policy, network, model = builders.build_gp_bounded(env, **SMALL, capacity=8, update_interval=FRAMES)
    return Parts(policy, objectives.EnsembleDQNLoss(network, bootstrap=False), replay(GPRewardBounds(model)))


def actor_critic(env, loss=objectives.ClipPPOLoss):
    actor, critic = builders.build_actor_critic(env, **SMALL)
    return Parts(actor, loss(actor, critic))


def soft_loss(env, actor, critics):
    if env.action_spec.dtype.is_floating_point:
        return objectives.SACLoss(actor, critics, num_qvalue_nets=None, target_entropy=-1)
    return objectives.DiscreteSACLoss(actor, critics, num_qvalue_nets=None, target_entropy=0.1)


def sac(env):
    actor, critics = builders.build_sac(env, **SMALL)
    return Parts(actor, soft_loss(env, actor, critics), replay())


def pearl(env):
    policy, actor, critics, encoder = builders.build_pearl(env, 2, **SMALL)
    return Parts(policy, objectives.PEARLLoss(soft_loss(env, actor, critics), encoder), TaskReplayBuffer(2))


def varibad(env):
    policy, actor, critics, encoder = builders.build_varibad(env, 2, **SMALL)
    loss = objectives.VariBADLoss(soft_loss(env, actor, critics), encoder)
    return Parts(policy, loss, TrialReplayBuffer())


def family(name="Point", **kwargs):
    env = gym.make(f"rl_plugins/{name}-v0", max_episode_steps=3)
    return GymWrapper(TaskCycle(env, [[0.5, 0.5], [-0.5, 0.0]], n_episodes=2), **kwargs)


def matrix_of_doubles():
    env = gym.wrappers.DtypeObservation(gym.make("CartPole-v1"), "float64")
    return GymWrapper(gym.wrappers.ReshapeObservation(env, (2, 2)))


CARTPOLE, PENDULUM = partial(GymEnv, "CartPole-v1"), partial(GymEnv, "Pendulum-v1")
ONE_HOT = partial(GymEnv, "rl_plugins/DeepSea-v0", size=3)
INDICES = partial(ONE_HOT, categorical_action_encoding=True)
CASES = {
    "option_critic": (option_critic, INDICES),
    "proximal_option_critic": (
        partial(option_critic, loss=objectives.ProximalOptionCriticLoss),
        partial(SerialEnv, 2, PENDULUM),
    ),
    "given_continuous_option": (
        partial(option_critic, loss=objectives.ProximalOptionCriticLoss),
        partial(with_option, PENDULUM, 0.5),
    ),
    "option_dqn": (option_dqn, partial(with_option, INDICES, 1)),
    "dqn": (dqn, matrix_of_doubles),
    "noisy_dqn": (partial(dqn, noisy=True, dueling=True), INDICES),
    "ensemble": (ensemble, INDICES),
    "ensemble_one_hot": (ensemble, ONE_HOT),
    "gp_bounded": (gp_bounded, INDICES),
    "ppo": (actor_critic, PENDULUM),
    "a2c": (partial(actor_critic, loss=objectives.A2CLoss), CARTPOLE),
    "sac": (sac, PENDULUM),
    "discrete_sac": (sac, INDICES),
    "pearl": (pearl, family),
    "discrete_pearl": (pearl, partial(family, "DiscretePoint", categorical_action_encoding=True)),
    "varibad": (varibad, family),
    "discrete_varibad": (varibad, partial(family, "DiscretePoint", categorical_action_encoding=True)),
}


def make_trainer(parts, collector, folder, stepper=False, **kwargs):
    optimizer = torch.optim.Adam(parts.loss.parameters(), 0.01)
    has_targets = any(name.startswith("target_") for name, _ in parts.loss.named_children())
    updater = TargetUpdate(parts.loss, tau=0.5) if has_targets else None
    if stepper:
        learner = Learner(parts.loss, optimizer, target_updater=updater)
        kwargs["optimization_stepper"] = LearnerStepper(learner, parts.buffer)
    trainer = Trainer(
        collector=collector,
        total_frames=3 * FRAMES,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=parts.loss,
        optimizer=None if stepper else optimizer,
        logger=CSVLogger("run", folder),
        log_interval=0,
        progress_bar=False,
        **kwargs,
    )
    if isinstance(parts.buffer, TaskReplayBuffer | TrialReplayBuffer):
        sizes = (2, 4, 4) if isinstance(parts.buffer, TaskReplayBuffer) else (2, 4)
        trainer.register_op("batch_process", lambda batch: parts.buffer.extend(batch) or batch)
        trainer.register_op("process_optim_batch", lambda _: parts.buffer.sample(*sizes))
    elif parts.buffer is not None:
        trainer.register_op("batch_process", lambda batch: batch.reshape(-1))
        ReplayBufferTrainer(parts.buffer).register(trainer)
    elif hasattr(parts.loss, "add_advantages"):
        trainer.register_op("batch_process", parts.loss.add_advantages)
    if updater and not stepper:
        trainer.register_op("post_optim", updater.step)
    UpdateWeights(collector, 1).register(trainer)
    return trainer


def collector_for(env, policy, **kwargs):
    return Collector(env, policy, frames_per_batch=FRAMES, auto_register_policy_transforms=True, **kwargs)


def weights(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()])


@pytest.mark.parametrize("name", CASES)
def test_the_trainer_trains_the_policy_that_acts_and_logs_each_term(name, tmp_path):
    build, make_env = CASES[name]
    env = make_env()
    parts = build(env)
    before = weights(parts.policy)
    make_trainer(parts, collector_for(env, parts.policy), tmp_path).train()
    assert not weights(parts.policy).equal(before)
    logs = {path.stem: path.read_text().splitlines() for path in tmp_path.rglob("*.csv")}
    terms = [key for key in parts.loss.out_keys if key.startswith("loss")]
    assert terms and all(len(logs[term]) == 3 for term in terms)


def test_the_stepper_matches_the_trainers_own_update_and_sets_priorities(tmp_path):
    results = []
    for stepper in (False, True):
        torch.manual_seed(0)
        env = INDICES()
        parts = dqn(env)
        make_trainer(parts, collector_for(env, parts.policy), tmp_path / str(stepper), stepper).train()
        results.append((weights(parts.loss), parts.buffer.sample(32)["priority_weight"]))
    torch.testing.assert_close(*results)
    assert results[1][1].std() > 0 and len(next(tmp_path.glob("True/**/loss.csv")).read_text().split()) == 3


def test_the_stepper_is_part_of_the_trainers_state_and_refuses_a_dead_argument(tmp_path):
    def build(**kwargs):
        env = CARTPOLE()
        parts = option_critic(env)
        return make_trainer(parts, collector_for(env, parts.policy), tmp_path, True, **kwargs)

    first, second = build(), build()
    for batch in itertools.islice(first.collector, 3):
        first.optim_steps(batch)
    second.load_state_dict(first.state_dict())
    assert second.optimization_stepper.learner.n_updates == 3
    assert weights(second.loss_module).equal(weights(first.loss_module))
    with pytest.raises(ValueError, match="max_grad_norm"):
        build(clip_norm=1.0)


def check_options(batch, policy):
    continuing = ~batch["is_init"][..., 1:, 0]
    assert batch["previous_option"][..., 1:][continuing].equal(batch["option"][..., :-1][continuing])
    scored = objectives.ProximalOptionCriticLoss(policy.network).add_advantages(
        batch.exclude("action_log_prob")
    )
    torch.testing.assert_close(batch["action_log_prob"], scored["action_log_prob"])


def check_heads(batch, policy):
    values = policy[0](batch.select("observation"))["action_value"]
    if "member" in batch:
        assert batch["is_init"][..., 1:, 0][batch["member"][..., 1:] != batch["member"][..., :-1]].all()
    torch.testing.assert_close(batch["action_value"], values if "member" in batch else values[..., 1:2, :])


def check_beliefs(batch, policy):
    encoder = policy[0].encoder
    expected = encoder.update(batch["task_belief"], encoder.features(batch).unsqueeze(-2))
    torch.testing.assert_close(batch["next", "task_belief"], expected)
    assert batch["task_belief"][(batch["is_init"] & (batch["trial_episode"] == 1)).squeeze(-1)].any(-1).all()


CHECKS = {
    "option_critic": check_options,
    "proximal_option_critic": check_options,
    "ensemble": check_heads,
    "gp_bounded": check_heads,
    "pearl": check_beliefs,
    "varibad": check_beliefs,
}


@pytest.mark.parametrize("name", CHECKS)
def test_worker_processes_act_with_the_newest_weights_and_keep_state(name, tmp_path, forkserver):
    build, make_env = CASES[name]
    parts, seen = build(make_env()), []
    trainer = make_trainer(
        parts, collector_for([make_env] * 2, parts.policy, num_collectors=2, sync=True), tmp_path
    )
    trainer.collector.set_seed(int(torch.randint(1000, ())))
    trainer.collector.postproc = lambda batch: seen.append((batch.clone(), deepcopy(parts.policy))) or batch
    trainer.train()
    assert len(seen) == 3 and not weights(seen[0][1]).equal(weights(seen[2][1]))
    for batch, policy in seen:
        assert batch.shape[0] == 2
        CHECKS[name](batch, policy)


@pytest.mark.parametrize(
    ("build", "env_id", "message"),
    [
        (builders.build_dqn, "Pendulum-v1", "needs discrete actions"),
        (builders.build_ensemble, "rl_plugins/Recommender-v0", "'candidates'.*CatTensors"),
        (partial(builders.build_dqn, noisy=True, annealing_num_steps=5), "CartPole-v1", "would do nothing"),
    ],
)
def test_builders_name_what_they_cannot_build(build, env_id, message):
    with pytest.raises(ValueError, match=message):
        build(GymEnv(env_id))


@pytest.mark.parametrize("build", [builders.build_option_critic, builders.build_ensemble])
def test_an_environment_that_is_not_ready_is_told_what_it_lacks(build):
    with pytest.raises(TypeError, match="GymWrapper"):
        build(gym.make("CartPole-v1"))
    env = GymEnv("CartPole-v1")
    with pytest.raises(KeyError, match="InitTracker"):
        env.rollout(2, build(env)[0])
