"""``DQN``, ``SAC``, ``PPO`` and ``A2C`` accept, warn of and load what SB3's do, and their files go back."""

import io
import subprocess
import sys

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor

from rl_plugins import sb3
from tests.sb3.runs import each
from tests.support import Toy

DROP_INS = [sb3.DQN, sb3.SAC, sb3.PPO, sb3.A2C]
SMALL = {
    sb3.DQN: {"buffer_size": 50, "learning_starts": 8, "n_steps": 2},
    sb3.SAC: {"buffer_size": 50, "learning_starts": 12, "batch_size": 4},
    sb3.PPO: {"n_steps": 8, "batch_size": 8},
    sb3.A2C: {},
}
WITHOUT_US = """
import sys
import numpy as np
sys.modules["rl_plugins"] = None
import stable_baselines3 as sb3
for name in ("DQN", "SAC", "PPO", "A2C"):
    env = sb3.common.env_util.make_vec_env("Pendulum-v1" if name == "SAC" else "CartPole-v1")
    model, expected = getattr(sb3, name).load(name, env), np.load(name + ".npz")
    for acting in (model, type(model.policy).load(name + ".pt")):
        assert np.array_equal(acting.predict(expected["seen"], deterministic=True)[0], expected["actions"])
    if hasattr(model, "load_replay_buffer"):
        model.load_replay_buffer(name)
        assert model.replay_buffer.size() == 16
    model.learn(16, reset_num_timesteps=False).save(name)
"""


def small(algorithm, **kwargs):
    env = "Pendulum-v1" if algorithm is sb3.SAC else "CartPole-v1"
    return algorithm("MlpPolicy", env, **SMALL[algorithm] | kwargs)


def saved(model):
    model.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def test_files_go_to_sb3_without_this_package_and_come_back(tmp_path):
    for algorithm in DROP_INS:
        model, path = small(algorithm).learn(16), tmp_path / algorithm.__name__
        seen = np.random.randn(20, *model.observation_space.shape)
        np.savez(path, seen=seen, actions=model.predict(seen, deterministic=True)[0])
        model.save(path), model.policy.save(f"{path}.pt")
        if hasattr(model, "save_replay_buffer"):
            model.save_replay_buffer(path)
    subprocess.run([sys.executable, "-c", WITHOUT_US], cwd=tmp_path, check=True)
    for algorithm in DROP_INS:
        model = algorithm.load(tmp_path / algorithm.__name__)
        assert type(model.policy) is algorithm.policy_aliases["MlpPolicy"] and model.num_timesteps >= 32


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(sb3.DQN, dueling=True),
        lambda: sb3.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"state_dependent_std": True}),
        lambda: sb3.A2C("MlpPolicy", Toy(action_space=spaces.Discrete(2, start=1))),
        lambda: sb3.A2C("CnnPolicy", Toy(spaces.Box(0, 255, (7, 7, 3), np.uint8))),
    ],
)
def test_a_policy_that_sb3_would_get_wrong_keeps_its_own_class(make):
    model = make()
    stock = getattr(stable_baselines3, type(model).__name__)
    assert stable_baselines3.common.save_util.load_from_zip_file(saved(model))[0]["policy_class"] is type(
        model.policy
    )
    assert type(model.policy) not in stock.policy_aliases.values()


@each(DROP_INS)
def test_load_takes_the_policy_kwargs_that_built_the_model_and_no_others(algorithm):
    given = {"net_arch": [4]}
    model = small(algorithm, policy_kwargs=given)
    assert given == {"net_arch": [4]}
    assert algorithm.load(saved(model), policy_kwargs=given).policy_kwargs == model.policy_kwargs
    with pytest.raises(ValueError, match="policy kwargs"):
        algorithm.load(saved(model), policy_kwargs={"net_arch": [5]})


@pytest.mark.parametrize("settings", [{"exploration_fraction": 0}, {"target_update_interval": 0}, {"tau": 0}])
def test_zeros_mean_what_they_do_in_sb3(settings):
    theirs, ours = (
        library.DQN("MlpPolicy", "CartPole-v1", 0.01, 50, 8, seed=0, **settings).learn(32)
        for library in (stable_baselines3, sb3)
    )
    assert ours.exploration_rate == theirs.exploration_rate
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict(), atol=1e-4, rtol=0)


def test_sb3s_warnings():
    class Own(ReplayBuffer):
        pass

    with pytest.warns(UserWarning, match="number of environments"):
        sb3.DQN("MlpPolicy", make_vec_env("CartPole-v1", 3), buffer_size=9, target_update_interval=2)
    with pytest.warns(UserWarning, match="`n_steps=2` is ignored"):
        small(sb3.DQN, replay_buffer_class=Own)
    with pytest.warns(UserWarning, match="`n_steps=2` is used"):
        assert isinstance(small(sb3.DQN, replay_buffer_class=ReplayBuffer).replay_buffer, NStepReplayBuffer)
    model = small(sb3.PPO)
    model.device = torch.device("cuda")  # only its name is read
    with pytest.warns(UserWarning, match="on the GPU"):
        model._maybe_recommend_cpu()


@each([sb3.DQN, sb3.SAC])
def test_at_tau_0_running_statistics_are_still_copied(algorithm):
    class Normalizing(FlattenExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.flatten = torch.nn.BatchNorm1d(self.features_dim)

    extractor = {"features_extractor_class": Normalizing}
    model = small(algorithm, tau=0, target_update_interval=1, train_freq=2, policy_kwargs=extractor).learn(20)
    if algorithm is sb3.DQN:
        model._on_step()
    pair = (model.q_net, model.q_net_target) if algorithm is sb3.DQN else (model.critic, model.critic_target)
    online, target = (x.features_extractor.flatten for x in pair)
    assert online.running_mean.any() and torch.equal(target.running_mean, online.running_mean)
    assert online.bias.any() and not target.bias.any()
