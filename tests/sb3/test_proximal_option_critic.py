"""``ProximalOptionCritic``, and continuous actions in both forms of Option-Critic."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch.testing import assert_close

from rl_plugins.sb3 import PPO, OptionCritic, ProximalOptionCritic
from tests.sb3.test_contract import make
from tests.support import Toy, logged, snapshot, unscaled

both = pytest.mark.parametrize("algorithm", [OptionCritic, ProximalOptionCritic])


class Aim(Toy):
    """Pays for actions near 0.5, and insists that they are within its bounds."""

    def __init__(self, shape=(2,)):
        super().__init__(action_space=spaces.Box(-1, 1, shape))

    def step(self, action):
        assert self.action_space.contains(action)
        observation, _, *rest = super().step(action)
        return observation, -float(np.square(action - 0.5).sum()), *rest


@both
def test_it_learns_a_continuous_action(algorithm):
    settings = {"n_steps": 8, "gamma": 0.0, "learning_rate": lambda left: 1e-2 * left, "n_options": 2}
    settings |= {"batch_size": 64} if algorithm is ProximalOptionCritic else {"n_steps": 2}
    settings["policy_kwargs"] = {"net_arch": [8], "log_std_init": -1.5}
    model = make(algorithm, make_vec_env(Aim, 8), **settings).learn(2560)
    assert np.abs(model.predict(np.random.uniform(-1, 1, (50, 3)), deterministic=True)[0] - 0.5).mean() < 0.15


@both
def test_actions_are_clipped_for_the_environment_and_stored_as_drawn(algorithm, tmp_path, trace_only):
    settings = {"policy_kwargs": {"log_std_init": 1.0, "state_dependent_std": True}, "compile": True}
    model = make(algorithm, make_vec_env(partial(Aim, (2, 2)), 2), **settings).learn(24)
    assert np.abs(model.rollout_buffer.actions).max() > 1 and model.learner.n_graphs == 1
    assert model.action_space.contains(model.predict(np.zeros(3))[0])
    assert model.predict(np.zeros((5, 3)))[0].shape == (5, 2, 2)
    model.save(tmp_path / "model"), model.policy.save(tmp_path / "policy")
    for loaded in (algorithm.load(tmp_path / "model").policy, type(model.policy).load(tmp_path / "policy")):
        assert_close(snapshot(loaded), snapshot(model.policy), check_device=False)


@pytest.mark.parametrize("env", [Toy, Aim])
def test_with_one_option_it_trains_as_ppo_does(env):
    """The same weights and experience, with timeouts and terminations, and several full-batch epochs."""
    settings = {"n_steps": 16, "batch_size": 32, "n_epochs": 4, "learning_rate": 0.1, "clip_range": 0.02}
    settings |= {"clip_range_vf": 0.1, "ent_coef": 0.1}
    settings["policy_kwargs"] = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
    settings["policy_kwargs"]["activation_fn"] = torch.nn.Tanh
    options = unscaled(make(ProximalOptionCritic, make_vec_env(env, 2), n_options=1, **settings))
    heads = options.policy.network[1]
    heads.log_gain.requires_grad_(False)  # PPO's critic has no gain

    def as_ppo():
        layers = {"mlp_extractor.policy_net.0": heads.actor[0], "mlp_extractor.value_net.0": heads.critic[0]}
        layers |= {"action_net": heads.actor[-1], "value_net": heads.critic[-1]}
        weights = {f"{name}.{key}": x for name, layer in layers.items() for key, x in snapshot(layer).items()}
        weights |= {name: x[1:] for name, x in weights.items() if "action" in name}  # row 0 is β's
        return weights | ({} if heads.log_std is None else {"log_std": heads.log_std.data[0].clone()})

    initial = as_ppo()
    actions = iter(torch.tensor(options.learn(32).rollout_buffer.actions))
    ppo = make(PPO, make_vec_env(env, 2), **settings)
    ppo.policy.load_state_dict(initial)

    def replay(observation):
        action = next(actions).squeeze(-1)
        return action, *ppo.policy.evaluate_actions(observation, action)[:2]

    ppo.policy.forward = replay
    assert_close(snapshot(ppo.learn(32).policy), as_ppo())
    figures = dict(ppo.logger.name_to_value)
    figures.pop("train/std", None)
    assert {key: options.logger.name_to_value[key] for key in figures} == pytest.approx(figures, 1e-3, 1e-5)
    assert figures["train/clip_fraction"] > 0


def test_the_deliberation_cost_makes_options_last():
    def duration(cost):
        settings = {"n_steps": 28, "batch_size": 56, "n_epochs": 4, "learning_rate": 1e-2, "gamma": 0.5}
        return logged(make(ProximalOptionCritic, deliberation_cost=cost, **settings).learn(336))[
            "options/mean_duration"
        ]

    assert duration(0.0) < 1.5 and duration(2.0) > 5


@pytest.mark.parametrize(("batch_size", "updates"), [(3, 3), (100, 1), (None, 1)])
def test_each_epoch_trains_on_every_transition_once(batch_size, updates, monkeypatch):
    model, seen = make(ProximalOptionCritic, batch_size=batch_size), []
    update = model.learner.update
    monkeypatch.setattr(model.learner, "update", lambda x: update(seen.append(x["observation"][:, 0]) or x))
    model.learn(8)
    first, second = torch.cat(seen).view(2, 8)
    assert len(seen) == 2 * updates and not torch.equal(first, second)
    stored = sorted(model.rollout_buffer.observations[..., 0].flatten())
    assert sorted(first.tolist()) == sorted(second.tolist()) == stored


@both
@pytest.mark.parametrize("name", ["n_options", "has_target", "state_dependent_std"])
def test_a_misplaced_policy_argument_is_named(algorithm, name):
    with pytest.raises(ValueError, match=name):
        make(algorithm, policy_kwargs={name: 1})


def test_target_kl_stops_the_epochs():
    model = make(ProximalOptionCritic, n_epochs=50, learning_rate=1e-2, target_kl=0.01).learn(8)
    figures = logged(model)
    assert figures["train/epochs"] < 50 and figures["train/samples"] == 4 * model.learner.n_updates > 0


def test_logs_compare_the_policies_of_the_options_that_acted():
    model = make(ProximalOptionCritic, make_vec_env(partial(Aim, (1,)), 2), learning_rate=0.0).learn(8)
    model.policy.network[1].log_std.data[1] = math.log(2)
    figures = logged(model)
    share = figures["options/use_1"]
    assert 0 < share < 1 and figures["train/kl"] == pytest.approx(0.318 * share, abs=1e-3)
    assert figures["train/policy_variance"] == pytest.approx(1 + 3 * share)
