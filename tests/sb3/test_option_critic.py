from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from rl_plugins._util.batch import as_tensordict
from rl_plugins.sb3 import OptionCritic
from tests.support import Clock, Toy, logged


def never_terminating(env, **kwargs):
    model = OptionCritic("MlpPolicy", env, 0.0, exploration_final_eps=1.0, seed=0, device="cpu", **kwargs)
    model.policy.network[1].actor[-1].bias.data[::3] = -50
    return model


def test_rollouts_hold_true_transitions_and_untouched_rewards():
    model = never_terminating(DummyVecEnv([partial(Clock, 3), partial(Clock, 4)]), n_steps=24).learn(48)
    data = as_tensordict(model.rollout_buffer.as_batch())
    following, (episode, step) = data["next"], data["observation"].unbind(-1)
    running = ~following["terminated"]
    assert torch.equal(following["observation"][running], torch.stack([episode, step + 1], -1)[running])
    assert torch.equal(following["done"], step == torch.tensor([2, 3]))
    assert torch.equal(following["terminated"], following["done"] & (episode % 2 == 0))
    assert torch.equal(following["reward"], data["action"].float())
    assert torch.equal(data["is_init"], step == 0)
    assert torch.equal(data["previous_option"][1:], data["option"][:-1])
    switched = data["option"] != data["previous_option"]
    assert switched.any() and not (switched & ~data["is_init"]).any()


def test_resuming_after_a_stop_continues_from_the_true_state():
    model = never_terminating(Clock(50), n_steps=4)
    model.learn(100, lambda *_: model.num_timesteps < 6)
    model.learn(4, reset_num_timesteps=False)
    assert model.rollout_buffer.observations[:, 0, 1].tolist() == [6, 7, 8, 9]


def test_predict_carries_the_option_until_an_episode_starts():
    model, observations = never_terminating(Toy()), np.zeros((200, 3))
    starts = np.arange(200) >= 100
    _, (options,) = model.predict(observations, (np.full(200, 3),), starts)
    assert set(options[:100]) == {3} and set(options[100:]) == {0, 1, 2, 3}
    assert set(model.predict(observations)[1][0]) == {0, 1, 2, 3}
    with pytest.raises(ValueError, match=r"200 observations.*Got \[\(2,\)\]"):
        model.predict(observations, (np.zeros(2),))
    with pytest.raises(ValueError, match="below 4"):
        model.predict(observations, (np.full(200, 4),))


def test_schedules_and_option_logs():
    model = never_terminating(
        make_vec_env(Toy, 2), n_steps=14, ent_coef=lambda left: 0.25 + left, deliberation_cost=0.5
    )
    model.learn(56, log_interval=None)
    assert model.learner.loss.entropy_coeff == 0.25 and model.learner.loss.deliberation_cost == 0.5
    figures = logged(model)
    assert figures["options/mean_duration"] == 7
    assert sum(figures[f"options/use_{option}"] for option in range(4)) == pytest.approx(1)
