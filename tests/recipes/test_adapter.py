"""TorchRL's side of the recipes, on a few of them: environments, collectors, datasets and bad input."""

import os
import pickle
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import (
    ExplorationType,
    GymWrapper,
    ObservationNorm,
    ParallelEnv,
    RenameTransform,
    RewardSum,
    SerialEnv,
    StepCounter,
    set_exploration_type,
)
from torchrl.record import CSVLogger

from rl_plugins import builders, recipes, sb3
from rl_plugins.data import ActionMaskReader
from rl_plugins.recording import Recorder
from tests.recipes.test_every_recipe import batches, env_for, small, weights
from tests.sb3.test_offline import CHAIN, chain
from tests.support import Clock, Toy

SOME = ["DQN", "SAC", "PPO", "OptionCritic"]
VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (6, 6, 3), np.uint8)
OBSERVATIONS = {
    "float64": spaces.Box(-1, 1, (2, 2), np.float64),
    "image": IMAGE,
    "nested": spaces.Dict(
        seen=spaces.Dict(pixels=IMAGE, cell=spaces.Discrete(3)),
        flags=spaces.MultiBinary(2),
        dials=spaces.MultiDiscrete([2, 3]),
        same=spaces.MultiDiscrete([3, 3]),
        heat=spaces.Box(0, 1, ()),
    ),
}


def train(recipe, frames=24, **arguments):
    initial = weights(recipe)
    recipe.trainer(frames, **{"progress_bar": False, **arguments}).train()
    assert recipe.progress.steps == frames and not weights(recipe).equal(initial)
    return recipe


# Environments


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_any_observation(name, kind):
    make = partial(env_for, name, OBSERVATIONS[kind], categorical_action_encoding=name == "PPO")
    recipe = train(small(name, make().append_transform(StepCounter()).append_transform(RewardSum())))
    assert recipe.evaluate(make(), 1).shape == (1,)
    assert spaces.flatdim(recipe.problem.observation_space) == spaces.flatdim(OBSERVATIONS[kind])


@pytest.mark.parametrize("name", SOME)
def test_renamed_and_nested_keys(name):
    def make():
        names = (["observation", "reward"], [("robot", "senses"), "pay"], ["action"], [("robot", "motor")])
        return env_for(name).append_transform(RenameTransform(*names))

    plain, renamed = train(small(name)), train(small(name, make()))
    assert weights(renamed).equal(weights(plain))
    assert renamed.evaluate(make(), 1).shape == (1,)
    if hasattr(plain, "offline_updates"):
        log = make().rollout(4)
        stored = small(name, make()).learn_offline(log, 1).buffer[:]
        assert stored["observation"].equal(log["robot", "senses"])
        assert stored["next", "reward"].equal(log["next", "pay"])


def test_observation_keys_choose_the_entries():
    env = env_for("DQN", spaces.Dict(a=VECTOR, b=IMAGE))
    assert train(small("DQN", env, observation_keys="a")).problem.observation_space == VECTOR


class Masked(Toy):
    """One action is valid, and no other may be taken."""

    def __init__(self, in_info):
        super().__init__(VECTOR, spaces.Discrete(3))
        self.in_info = in_info
        if not in_info:
            self.action_masks = self.mask

    def mask(self):
        return np.int8(np.arange(3) == self.t % 3)

    def info(self):
        return {"action_mask": self.mask()} if self.in_info else {}

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info()

    def step(self, action):
        assert self.mask()[action]
        return *super().step(action)[:4], self.info()


def with_reader(in_info):
    return (env := GymWrapper(Masked(in_info))).set_info_dict_reader(ActionMaskReader(env))


@pytest.mark.parametrize("name", ["DQN", "OptionCritic", "PPO"])
@pytest.mark.parametrize("in_info", [False, True])
def test_a_gymnasium_environments_masks_are_obeyed_or_refused(name, in_info):
    recipe = train(small(name, GymWrapper(Masked(in_info)).append_transform(StepCounter())))
    assert recipe.problem.observation_space == VECTOR
    assert recipe.evaluate(GymWrapper(Masked(in_info)), 1).tolist() == [4]
    action, _ = (module := recipe.export())(
        torch.zeros(3, 3), module.initial_state(3), torch.ones(3, dtype=torch.bool), torch.eye(3)
    )
    assert action.equal(torch.eye(3).long())
    batch = SerialEnv(2, lambda: GymWrapper(Masked(in_info)))
    for refused in (partial(small, name, batch), partial(recipe.evaluate, batch)):
        with pytest.raises((ValueError, KeyError), match="ActionMaskReader"):
            refused()
    assert not small(name, batch, use_masking=False).problem.has_masks
    train(small(name, SerialEnv(2, partial(with_reader, in_info))), 32)


@pytest.mark.parametrize("build", [builders.build_dqn, builders.build_sac])
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_the_builders_read_what_the_recipes_read(build, kind):
    name = "DQN" if build is builders.build_dqn else "SAC"
    env = env_for(name, OBSERVATIONS[kind])
    policy, other = build(env.append_transform(StepCounter()), hidden=[8])
    steps = other(env.rollout(3, policy))
    assert steps["action_value" if name == "DQN" else "state_action_value"].shape[:2] == (3, 2)
    networks = small(name, env).networks
    own = networks.q_net if name == "DQN" else networks.actor
    assert sorted(x.shape for x in policy.parameters()) == sorted(x.shape for x in own.parameters())


# Collectors


def test_a_loop_and_a_network_of_ones_own():
    network, env = nn.Linear(2, 2), GymWrapper(Clock())
    recipe = small("DQN", env, networks={"q_net": network}, policy_kwargs=None, buffer_size=10)
    initial, buffer = network.weight.clone(), recipe.buffer
    for batch in batches(recipe, env, 2, frames=13):
        recipe.learn_from(batch)
    assert not network.weight.equal(initial) and recipe.progress.updates == 8
    stored = buffer.sample(100)
    assert (stored["next", "observation"] - stored["observation"]).unique(dim=0).tolist() == [[0, 1]]
    assert len(buffer) == 10 and buffer[5]["observation"].equal(batch["observation"][-1])
    buffer.extend(stored[:1])
    with pytest.raises(RuntimeError, match=r"recipe\.buffer was extended"):
        recipe.learn_from(batch)


def test_a_checkpoint_that_is_past_total_frames_or_of_other_networks_is_refused(tmp_path):
    train(small("BootstrappedDQN", n_members=2), 48, save_trainer_file=tmp_path / "run")
    trainer = (recipe := small("BootstrappedDQN", n_members=2)).trainer(24).load_from_file(tmp_path / "run")
    with pytest.raises(ValueError, match="counts the 48 frames"):
        trainer.train()
    assert recipe.progress.steps == 48
    with pytest.raises(RuntimeError, match=r"build the recipe as before, with the same .*n_members"):
        small("BootstrappedDQN", n_members=3).trainer(96).load_from_file(tmp_path / "run")


def test_a_second_trainer_goes_on_and_the_progress_bar_shows_the_return(capsys):
    recipe = train(train(small("DQN")), 48, progress_bar=True)
    assert "48/48" in (shown := capsys.readouterr().err) and "ep_rew_mean" in shown
    with pytest.raises(ValueError, match="counts the 48 frames"):
        recipe.trainer(48)


@pytest.mark.usefixtures("forking")
def test_a_parallel_env():
    env = ParallelEnv(2, partial(env_for, "OptionCritic"))
    recipe = train(small("OptionCritic", env), 32)
    assert recipe.problem.n_envs == 2 and len(recipe.evaluate(env, 3)) == 3
    env.close()


@pytest.mark.parametrize("name", ["DQN", "OptionDQN", "GPBoundedDQN"])
def test_a_pickled_policy_follows_by_its_weights_alone(name):
    recipe = small(name, exploration_final_eps=0.0, exploration_fraction=0.01)
    copy, steps = pickle.loads(pickle.dumps(recipe.policy)), next(batches(recipe, env_for(name), 1, 40))
    assert not hasattr(copy.recipe, "host")
    recipe.learn_from(steps)
    TensorDict.from_module(copy).data.update_(TensorDict.from_module(recipe.policy).data)
    actions = []
    for policy in (recipe.policy, copy):
        torch.manual_seed(0)
        actions.append(policy(steps.clone())["action"])
    assert actions[0].equal(actions[1]) and copy.recipe.progress.epsilon == 0


def assert_workers_follow(recipe, collector, frames):
    """PPO keeps each action's probability, which shows the weights that a worker had."""
    errors, first = [], deepcopy(recipe.networks)

    def check(batch):
        steps = recipe.host.entries.transitions(batch.reshape(-1))
        found = batch["action_log_prob"].flatten()
        own = (
            next(x for x in each.modules() if hasattr(x, "evaluate_actions"))
            for each in (recipe.networks, first)
        )
        errors.append([(x.evaluate_actions(steps)[1] - found).abs().max().item() for x in own])
        return batch

    trainer = recipe.trainer(frames, collector, progress_bar=False)
    trainer.register_op("batch_process", check)
    trainer.train()
    assert max(present for present, _ in errors) < 1e-5 and errors[-1][1] > 1e-3


def workers(name, recipe, frames):
    options = {"num_collectors": 2, "sync": True, "auto_register_policy_transforms": True}
    return Collector(partial(env_for, name), recipe.policy, frames_per_batch=frames, **options)


@pytest.fixture
def forking():
    """Spawned workers would each import everything again. Ray's test sends the policy as a pickle."""
    if not hasattr(os, "fork"):
        pytest.skip("It forks its workers.")
    previous = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("fork", force=True)
    yield
    torch.multiprocessing.set_start_method(previous, force=True)


@pytest.mark.usefixtures("forking")
def test_workers_get_the_weights():
    assert_workers_follow(recipe := small("PPO"), workers("PPO", recipe, 16), 48)


@pytest.mark.usefixtures("forking")
def test_workers_get_the_schedules_and_a_checkpoint(tmp_path):
    def run(frames, load):
        settings = {"exploration_final_eps": 0.0, "exploration_fraction": 0.01, "learning_starts": 40}
        recipe, is_greedy = small("DQN", **settings), []

        def check(batch):
            with set_exploration_type(ExplorationType.DETERMINISTIC):
                is_greedy.append(recipe.policy(batch.clone())["action"].equal(batch["action"]))

        trainer = recipe.trainer(frames, workers("DQN", recipe, 40), save_trainer_file=tmp_path / "saved")
        trainer.register_op("pre_steps_log", check)
        (trainer.load_from_file(tmp_path / "saved") if load else trainer).train()
        return is_greedy

    assert run(120, load=False) == [False, True, True]
    assert run(160, load=True) == [True]


# Datasets

OFFLINE = {"batch_size": 32, "target_update_interval": 10, "gamma": 0.9, "seed": 0, "buffer_size": 200}


def test_offline_training_is_that_of_the_sb3_class(tmp_path):
    model = sb3.DQN("MlpPolicy", CHAIN, n_steps=2, device="cpu", **OFFLINE)
    recipe = recipes.DQN(GymWrapper(Toy(*CHAIN)), n_steps=2, **OFFLINE)
    with torch.no_grad():
        for ours, theirs in zip(recipe.networks.parameters(), model.policy.parameters(), strict=True):
            ours.copy_(theirs)
    Recorder(tmp_path / "log", 8).extend(chain())
    np.random.seed(0)
    model.learn_offline(chain(), 40)
    np.random.seed(0)
    recipe.learn_offline(tmp_path / "log", 40, logger=CSVLogger("run", str(tmp_path)), log_interval=30)
    torch.testing.assert_close(weights(recipe), nn.utils.parameters_to_vector(model.policy.parameters()))
    assert np.loadtxt(tmp_path / "run/scalars/train/loss.csv", delimiter=",")[:, 0].tolist() == [30, 40]
    assert len(train(recipe, 104).buffer) == 112


@pytest.mark.parametrize("name", ["SAC", "XQC", "BootstrappedDQN", "GPBoundedDQN", "OptionDQN"])
def test_the_others_learn_offline(name):
    recipe, log = small(name), env_for(name).rollout(20, break_when_any_done=False)
    initial, stored = weights(recipe), recipe.learn_offline(log, 3).buffer[:]
    actions = log["action"] / 2 - 1 if name in ("SAC", "XQC") else log["action"].long().argmax(-1)
    torch.testing.assert_close(stored["action"], actions)
    assert recipe.progress.updates == 3 and not weights(recipe).equal(initial)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space, seen = spaces.Dict(a=spaces.Dict(b=VECTOR), c=spaces.Discrete(3)), np.eye(3, dtype=np.float32)
    steps = {
        "actions": [1, 0],
        "rewards": [0.0, 1.0],
        "terminations": [False, True],
        "truncations": [False] * 2,
    }
    episode = EpisodeBuffer(observations={"a": {"b": seen}, "c": np.arange(3)}, **steps)
    own = {"observation_space": space, "action_space": spaces.Discrete(2)}
    dataset = minari.create_dataset_from_buffers("parts-v0", [episode], **own)
    stored = small("DQN", env_for("DQN", space)).learn_offline(dataset, 1).buffer[:]
    assert stored["next", "observation", "a_b"].tolist() == seen[1:].tolist()
    assert stored["next", "terminated"].flatten().tolist() == [False, True]
    scaled = env_for("DQN", space).append_transform(ObservationNorm(0.0, 2.0, in_keys=[("a", "b")]))
    with pytest.raises(ValueError, match="changes by ObservationNorm"):
        small("DQN", scaled).learn_offline(dataset, 1)


def test_a_datasets_masks_must_match_the_environments():
    masked = small("DQN", env := with_reader(False))
    log, plain = env.rollout(5, masked.policy), small("DQN", env_for("DQN", actions=spaces.Discrete(3)))
    assert masked.learn_offline(log, 1).buffer[:]["next", "action_mask"].equal(log["next", "action_mask"])
    for recipe, data in ((plain, log), (masked, log.exclude("action_mask", ("next", "action_mask")))):
        with pytest.raises(ValueError, match="use_masking=False"):
            recipe.learn_offline(data, 1)


# Bad input


def spoiled(key, value):
    log = env_for("DQN", categorical_action_encoding=True).rollout(5)
    log[key][3] = value
    return log


def evaluating_its_own(recipe):
    trainer = recipe.trainer(8, progress_bar=False)
    trainer.register_op("post_steps", partial(recipe.evaluate, recipe.host.env))
    trainer.train()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: recipes.DQN(gym.make("CartPole-v1")), TypeError, "GymWrapper"),
        (lambda: recipes.DQN(env_for("SAC")), ValueError, "DQN needs Discrete actions"),
        (lambda: small("DQN", gama=0.9), TypeError, "gama"),
        (lambda: small("DQN", observation_keys=["pixels"]), ValueError, "must be some of"),
        (lambda: small("DQN", buffer_size=10**12), MemoryError, "buffer_size"),
        (lambda: small("SAC", batch_size=10**12), MemoryError, "batch_size"),
        (lambda: small("PPO", n_steps=10**12), MemoryError, "n_steps"),
        (lambda: small("DQN", total_frames=None).trainer(), ValueError, "Pass total_frames"),
        (lambda: small("DQN").trainer(0), ValueError, "total_frames must be"),
        (lambda: small("DQN").trainer(num_epochs=2), TypeError, "takes no 'num_epochs'"),
        (lambda: small("DQN").evaluate(Toy()), TypeError, "GymWrapper"),
        (lambda: recipes.DQN(Toy(), constraints=[recipes.Limit("cost")]), TypeError, "GymWrapper"),
        (lambda: evaluating_its_own(small("DQN")), ValueError, "Evaluate on another"),
        (lambda: small("DQN").learn_from([1]), TypeError, "collector's batch"),
        (lambda: small("PPO").learn_from(env_for("PPO").rollout(3)), KeyError, r"recipe\.policy"),
        (lambda: small("PPO").learn_offline(None, 1), TypeError, "PPO cannot learn offline"),
        (lambda: small("DQN").learn_offline(None, 1), ValueError, "empty"),
        (
            lambda: small("DQN").learn_offline(spoiled("action", 7), 1),
            ValueError,
            r"^Dataset row 3: action 7 is outside Discrete\(2\)\.$",
        ),
        (
            lambda: small("DQN", env_for("DQN", categorical_action_encoding=True)).learn_from(
                spoiled(("next", "reward"), torch.nan)
            ),
            ValueError,
            "reward",
        ),
        (
            lambda: (x := small("DQN")).trainer(
                collector=Collector(env_for("DQN"), x.policy, frames_per_batch=4, init_random_frames=8)
            ),
            ValueError,
            "init_random_frames",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_withheld_reward_is_not_learned_as_a_real_one():
    recipe = recipes.DQN(GymWrapper(gym.make("rl_plugins/HazardGrid-v0", observe_probability=0)))
    with pytest.raises(ValueError, match="GPBoundedDQN"):
        recipe.trainer(8, progress_bar=False).train()
