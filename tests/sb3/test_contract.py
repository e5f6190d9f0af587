"""What every SB3 class promises. A new class joins by adding a line to ``SETTINGS``."""

import copy
import csv
import inspect
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from rl_plugins import sb3
from tests.meta_support import ALGORITHMS
from tests.support import Toy, snapshot, unscaled

OFF_POLICY = {
    "buffer_size": 500,
    "learning_starts": 8,
    "batch_size": 8,
    "train_freq": 4,
    "target_update_interval": 6,
}
SETTINGS = {
    sb3.OptionCritic: {"n_steps": 4},
    sb3.ProximalOptionCritic: {"n_steps": 4, "batch_size": 4, "n_epochs": 2},
    sb3.PPO: {"n_steps": 4, "batch_size": 4, "n_epochs": 2},
    sb3.A2C: {"n_steps": 4},
    sb3.DQN: {
        **OFF_POLICY,
        "double": True,
        "dueling": True,
        "noisy": True,
        "prioritized": True,
        "n_steps": 2,
    },
    sb3.BootstrappedDQN: {**OFF_POLICY, "n_members": 3},
    sb3.OptionDQN: {**OFF_POLICY, "n_discovered": 2},
    sb3.GPBoundedDQN: {**OFF_POLICY, "gp_kwargs": {"capacity": 16, "update_interval": 5}},
    sb3.SAC: {**OFF_POLICY, "n_steps": 2, "target_update_interval": 2},
    sb3.XQC: {**OFF_POLICY, "n_steps": 2, "target_update_interval": 2},
    sb3.PEARL: {
        "train_tasks": [0],
        "learning_starts": 8,
        "tasks_per_update": 2,
        "batch_size": 4,
        "context_size": 4,
    },
    sb3.VariBAD: {
        "train_tasks": [0],
        "learning_starts": 8,
        "tasks_per_update": 2,
        "batch_size": 4,
        "latent_dim": 2,
        "trial_episodes": 1,
    },
}
# Code that all classes share is tested on one of each kind: with state, on-policy, continuous and meta-RL.
FOUR = (sb3.BootstrappedDQN, sb3.ProximalOptionCritic, sb3.SAC, sb3.VariBAD)
on_four = pytest.mark.parametrize("algorithm", FOUR, ids=lambda kind: kind.__name__)
META = (sb3.PEARL, sb3.VariBAD)
CONTINUOUS_ONLY = (sb3.SAC, sb3.XQC)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


def takes(algorithm, argument):
    return any(argument in inspect.signature(x.__init__).parameters for x in algorithm.__mro__[:-1])


def classes_with(argument):
    return pytest.mark.parametrize("algorithm", [x for x in SETTINGS if takes(x, argument)])


class BoxToy(Toy):
    def step(self, action):
        return super().step(int(action[0] > 0))


def toy(algorithm, space=None):
    return (
        partial(BoxToy, space, spaces.Box(-1, 1, (1,)))
        if algorithm in CONTINUOUS_ONLY
        else partial(Toy, space)
    )


def make(algorithm, env=None, policy="MlpPolicy", n_envs=2, **kwargs):
    env = env or make_vec_env(toy(algorithm), n_envs)
    return algorithm(policy, env, **{"seed": 0, "device": "cpu", **SETTINGS[algorithm], **kwargs})


@pytest.fixture(params=SETTINGS, ids=lambda algorithm: algorithm.__name__)
def algorithm(request):
    return request.param


def changed(before, model):
    return any(not torch.equal(x, before[name]) for name, x in model.policy.named_parameters())


def tensors(model):
    """Everything that the model saves as tensors."""
    state = model.get_parameters()
    return {name: part["state"] if name.endswith("optimizer") else part for name, part in state.items()}


def test_every_class_has_settings():
    assert {algorithm.__name__ for algorithm in SETTINGS} == set(ALGORITHMS)


def test_it_learns_which_action_pays(algorithm):
    rate = 3e-3 if algorithm is sb3.OptionDQN else 1e-2  # its options differ by less than the larger jitter
    model = make(algorithm, learning_rate=rate, gamma=0.5).learn(400)
    assert evaluate_policy(model, make_vec_env(toy(algorithm), 3), 6)[0] >= 6.5


def brightness(observation):
    image = observation["image"] if isinstance(observation, dict) else observation
    return image.float().flatten(1).mean(1, keepdim=True)


SPACES = [
    ("MlpPolicy", spaces.Discrete(5)),
    ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
    ("MlpPolicy", spaces.MultiBinary(3)),
    ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64)),
    ("CnnPolicy", IMAGE),
    ("MultiInputPolicy", spaces.Dict(cell=spaces.Discrete(4), speed=spaces.Box(-1, 1, (2,)))),
    ("MultiInputPolicy", spaces.Dict(cell=spaces.Discrete(4), image=IMAGE)),
]


@pytest.mark.parametrize(
    ("algorithm", "policy", "space"),
    [
        *((kind, *SPACES[-1]) for kind in SETTINGS),
        *((FOUR[i % 4], *case) for i, case in enumerate(SPACES[:-1])),
    ],
)
def test_observation_spaces(algorithm, policy, space, trace_only):
    has_image = space is IMAGE or "image" in getattr(space, "spaces", ())
    features = {"gp_features": brightness} if has_image and algorithm is sb3.GPBoundedDQN else {}
    model = make(algorithm, make_vec_env(toy(algorithm, space), 2), policy, compile=True, **features)
    before = snapshot(model.policy)
    model.learn(32)
    assert changed(before, model) and model.learner.n_graphs == 1
    assert model.predict(space.sample())[0].shape == model.action_space.shape
    assert model.predict(model.get_env().reset(), deterministic=True)[0].shape == (
        2,
        *model.action_space.shape,
    )


def test_a_seed_fixes_the_run_and_evaluation_does_not_disturb_it(algorithm):
    plain = make(algorithm).learn(64)
    env = make_vec_env(toy(algorithm), 3)
    if algorithm in META:
        evaluation = sb3.AdaptationCallback(env, [0], 2, eval_freq=5, verbose=0)
    else:
        evaluation = EvalCallback(env, eval_freq=5, n_eval_episodes=3, verbose=0)
    evaluated = make(algorithm).learn(64, evaluation)
    assert evaluation.last_mean_reward >= 0
    assert_close(tensors(evaluated), tensors(plain), atol=0, rtol=0)
    assert changed(snapshot(plain.policy), make(algorithm, seed=1).learn(64))


@on_four
def test_compiled_training_equals_eager(algorithm, trace_only):
    settings = {
        "learning_rate": lambda left: 1e-3 * left,
        "policy_kwargs": {"optimizer_kwargs": {"eps": 1e-4}},
    }
    eager, compiled = (make(algorithm, compile=compile, **settings).learn(64) for compile in (False, True))
    assert_close(snapshot(compiled.policy), snapshot(eager.policy), atol=1e-5, rtol=1e-4)
    assert compiled.learner.n_graphs == 1


def test_save_and_load_keep_everything_and_training_goes_on(algorithm, tmp_path):
    model = make(algorithm).learn(56)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", device="cpu")
    assert_close(tensors(loaded), tensors(model), atol=0, rtol=0)
    assert_close(snapshot(loaded.learner.loss), snapshot(model.learner.loss), atol=0, rtol=0)
    observations = np.random.uniform(-1, 1, (50, 3))
    assert np.array_equal(*(x.predict(observations, deterministic=True)[0] for x in (model, loaded)))

    resumed = algorithm.load(tmp_path / "model", make_vec_env(toy(algorithm), 3), device="cpu")
    resumed.learn(48, reset_num_timesteps=False)
    assert resumed.num_timesteps == 104 and changed(snapshot(model.policy), resumed)


def test_the_policy_saves_alone(algorithm, tmp_path):
    policy = make(algorithm).learn(24).policy
    policy.save(tmp_path / "policy.pt")
    loaded, observations = type(policy).load(tmp_path / "policy.pt", "cpu"), np.random.uniform(-1, 1, (50, 3))
    assert np.array_equal(*(x.predict(observations, deterministic=True)[0] for x in (policy, loaded)))


@on_four
def test_a_newer_format_is_refused(algorithm, tmp_path):
    model = make(algorithm)
    model.format_version += 1
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="Upgrade"):
        algorithm.load(tmp_path / "model")


@classes_with("tau")
def test_the_policys_target_network_is_the_one_that_the_loss_uses(algorithm):
    model = make(algorithm)
    before = snapshot(model.policy)
    model.learn(48)
    ours = [x for name, x in model.policy.named_parameters() if "target" in name]
    assert ours and set(ours) <= set(model.learner.loss.parameters())
    assert any(
        not torch.equal(x, before[name]) for name, x in snapshot(model.policy).items() if "target" in name
    )


def test_vec_normalize_reaches_the_loss(algorithm, monkeypatch):
    env = VecNormalize(make_vec_env(toy(algorithm, spaces.Box(990, 1010, (3,))), 2), clip_reward=0.5)
    model, batches = make(algorithm, env, gamma=0.9, **{"reward_scale": 1.0} if algorithm in META else {}), []
    update = unscaled(model).learner.update
    monkeypatch.setattr(model.learner, "update", lambda batch: update(batches.append(batch) or batch))
    model.learn(64)
    seen = torch.cat(batches)
    assert seen["observation"].abs().max() <= 10
    if "advantage" in seen:  # the rewards have already gone into these
        assert 0 < model.rollout_buffer.rewards.max() < 1
    else:
        assert seen["next", "observation"].abs().max() <= 10
        assert 0 < seen["next", model.learner.loss.value_estimator.tensor_keys.reward].max() < 1


@on_four
def test_callbacks_can_stop_and_checkpoint(algorithm, tmp_path):
    class StopAt(BaseCallback):
        def _on_step(self):
            assert {"actions", "new_obs", "rewards", "dones", "infos"} <= set(self.locals)
            return self.num_timesteps < 22

    model = make(algorithm).learn(100, [StopAt(), CheckpointCallback(10, tmp_path)])
    assert model.num_timesteps == 22
    assert algorithm.load(tmp_path / "rl_model_20_steps.zip").num_timesteps == 20


def test_logs(algorithm, tmp_path):
    model = make(algorithm)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(48, log_interval=1)
    with (tmp_path / "progress.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    positive = "train/grad_max train/grad_rms rollout/buffer_size time/acting time/env time/optimizing"
    assert all(float(last[name]) > 0 for name in positive.split())
    assert float(last["rollout/ep_len_mean"]) == 7
    assert {"rollout/ep_rew_mean", "train/loss_running_mean"} <= set(last)
    assert ("rollout/exploration_rate" in last) == takes(algorithm, "exploration_final_eps")
    assert {f"train/{key}" for key in model.learner.loss.out_keys} <= set(last)


@on_four
def test_no_diagnostics_between_log_writes(algorithm, monkeypatch):
    monkeypatch.setattr("rl_plugins.learner.UpdateResult.diagnostics", lambda self: pytest.fail("computed"))
    assert make(algorithm).learn(32, log_interval=1000).learner.n_updates > 0


@on_four
def test_tensorboard_and_progress_bar(algorithm, tmp_path, capsys):
    make(algorithm, tensorboard_log=str(tmp_path)).learn(32, log_interval=1, progress_bar=True)
    events = EventAccumulator(str(tmp_path / f"{algorithm.__name__}_1")).Reload()
    assert "train/loss" in events.Tags()["scalars"] and "100%" in capsys.readouterr().out


def test_clipping_by_value(algorithm):
    sgd = {"optimizer_class": torch.optim.SGD}
    rates = {"encoder_learning_rate": 1.0} if algorithm in META else {}
    model = make(algorithm, learning_rate=1.0, max_grad_value=1e-4, policy_kwargs=sgd, **rates)
    before = snapshot(model.policy)
    model.learn(16)
    largest = max((x - before[name]).abs().max() for name, x in model.policy.named_parameters())
    slack = 3 if algorithm is sb3.XQC else 1.01  # it rescales its weights after the step
    assert 0.9e-4 < largest < slack * 1e-4 * model.learner.n_updates


def test_bad_input_is_named(algorithm):
    with pytest.raises(ValueError, match=r"needs a .* action space, got Tuple"):
        make(algorithm, Toy(action_space=spaces.Tuple([spaces.Discrete(2)] * 2)))
    if issubclass(algorithm, sb3.DQN):
        with pytest.raises(ValueError, match="Discretize"):
            make(algorithm, Toy(action_space=spaces.Box(-1, 1, (1,))))
    with pytest.raises(TypeError, match="nonsense"):
        make(algorithm, nonsense=1)
    for name, value in {"exploration_final_eps": 2, "target_update_interval": -1, "n_epochs": 0}.items():
        if takes(algorithm, name):
            with pytest.raises(ValueError, match=name.replace("_", ".")):
                make(algorithm, **{name: value})


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: cloudpickle.loads(cloudpickle.dumps(model))]
)
@on_four
def test_a_copy_trains_like_the_original(algorithm, duplicate):
    model = make(algorithm).learn(24)
    for each in (twin := duplicate(model), model):
        each.set_random_seed(5)
        each.learn(48)
    assert_close(tensors(twin), tensors(model), atol=0, rtol=0)


def test_a_replaced_optimizer_is_used(algorithm):
    model = make(algorithm)
    owner = model.critic if algorithm is sb3.SAC else model.policy
    owner.optimizer = torch.optim.RMSprop(
        [x for group in owner.optimizer.param_groups for x in group["params"]]
    )
    model.learn(24)
    assert owner.optimizer.state


class AliasedExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = torch.nn.Linear(3, 4)
        self.net = torch.nn.Sequential(self.layer, torch.nn.Tanh())

    def forward(self, observation):
        return self.net(observation)


@classes_with("tau")
@pytest.mark.parametrize("frozen", [False, True])
def test_targets_follow_a_layer_that_is_registered_twice_or_frozen(algorithm, frozen):
    model = make(algorithm, policy_kwargs={"features_extractor_class": AliasedExtractor})
    online, *_, target = (x.layer for x in model.policy.modules() if isinstance(x, AliasedExtractor))
    if hasattr(model, "q_net_target"):
        target = next(x.layer for x in model.q_net_target.modules() if isinstance(x, AliasedExtractor))
    if hasattr(model.policy, "critic_target"):
        critics = (model.policy.critic, model.policy.critic_target)
        online, target = (
            x.layer for each in critics for x in each.modules() if isinstance(x, AliasedExtractor)
        )
    online.requires_grad_(not frozen).bias.data.fill_(1)
    target.bias.data.fill_(0)
    model.learner.update_targets(0.25)
    assert target.bias.tolist() == [0.25] * 4
