"""Short seeded runs of every class and actor give the numbers in ``snapshots.npz``.

To change a run on purpose, or add one: ``python -m tests.test_snapshots NAME ...``.
"""

import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper

from rl_plugins import builders, modules, sb3
from rl_plugins.envs import TaskCycle
from tests.sb3.test_contract import SETTINGS

FILE = Path(__file__).with_name("snapshots.npz")
CART, PENDULUM, SLATES = "CartPole-v1", "Pendulum-v1", "rl_plugins/Recommender-v0"
POINT, GRID = "rl_plugins/Point-v0", "rl_plugins/DiscretePoint-v0"
CANDIDATES = {"action_mask_key": "action_mask", "candidate_key": "candidates"}
PLAIN = {"double": False, "dueling": False, "noisy": False, "prioritized": False, "n_steps": 1}
GP = {"gp_kwargs": {"capacity": 128, "update_interval": 5, "fit_interval": None}}
NUMBER = {"prior_scale": 5.0, "mask_probability": 0.5}
UNCLIPPED = {"ent_coef": 0.001, "max_grad_norm": None}
LEAN = modules.Option(lambda x: x[2] > 0, 0.3, lambda x: x[0] > 0)
TASKS = {"train_tasks": [(0, 1), (1, 0), (-1, 0)]}


def short(name):
    return gym.make(name, max_episode_steps=6)


def trained(algorithm, name, normalize=False, **settings):
    """The weights after training, and the actions of a stochastic evaluation."""
    env = make_vec_env(partial(short, name), 2)
    env = VecNormalize(env) if normalize else env
    # With Adam's usual ε, a gradient that is only rounding error becomes a full step.
    policy_kwargs = {"net_arch": [4], "optimizer_kwargs": {"eps": 1e-3}}
    if algorithm is sb3.A2C:
        policy_kwargs["optimizer_class"] = torch.optim.RMSprop
    settings = {**SETTINGS[algorithm], "learning_rate": 3e-3, "policy_kwargs": policy_kwargs, **settings}
    policy = "MultiInputPolicy" if name == SLATES else "MlpPolicy"
    model = algorithm(policy, env, seed=0, device="cpu", **settings).learn(80)
    acting = [x.detach().flatten() for name, x in model.policy.named_parameters() if "predictor" not in name]
    found, observation, state, starts = [torch.cat(acting).numpy()], env.reset(), None, None
    for _ in range(8):
        action, state = model.predict(observation, state, starts)
        observation, _, starts, _ = env.step(action)
        found.append(action.ravel())
    return np.concatenate(found)


def collected(build, name, *keys):
    torch.manual_seed(0)
    env = GymWrapper(TaskCycle(short(name), TASKS["train_tasks"]) if name == POINT else short(name))
    env.set_seed(0)
    collector = Collector(
        env, build(env), frames_per_batch=30, total_frames=30, auto_register_policy_transforms=True
    )
    batch = next(iter(collector))
    return torch.cat([batch[key].flatten().float() for key in ("action", *keys)]).numpy()


def safely(env):
    _, network, model = builders.build_gp_bounded(env, fit_interval=None, update_interval=1)
    model.gp.observe(torch.randn(20, 6), torch.randn(20))
    rule = modules.SafeAction(env.action_spec, model, -2.0, epsilon=0.5)
    return TensorDictSequential(network, modules.SelectBound("upper"), rule)


def first(builder):
    return lambda env: builder(env)[0]


OPTIONS = ("option", "previous_option", "option_switched", "option_epsilon", "action_log_prob")
RUNS = {
    "OptionCritic": partial(trained, sb3.OptionCritic, CART, deliberation_cost=0.1, tau=0.5, **UNCLIPPED),
    "OptionCritic-box": partial(
        trained, sb3.OptionCritic, PENDULUM, True, state_value="epsilon_greedy", **UNCLIPPED
    ),
    "OptionCritic-given": partial(trained, sb3.OptionCritic, CART, options=[LEAN], option_duration=3),
    "OptionDQN": partial(trained, sb3.OptionDQN, CART, True, options=[LEAN]),
    "ProximalOptionCritic": partial(trained, sb3.ProximalOptionCritic, CART),
    "ProximalOptionCritic-box": partial(trained, sb3.ProximalOptionCritic, PENDULUM, True, clip_range_vf=0.1),
    "PPO": partial(trained, sb3.PPO, CART),
    "PPO-gsde": partial(trained, sb3.PPO, PENDULUM, True, use_sde=True, target_kl=0.5),
    "A2C": partial(trained, sb3.A2C, CART),
    "DQN": partial(trained, sb3.DQN, CART, **PLAIN),
    "DQN-extended": partial(trained, sb3.DQN, CART, True),
    "DQN-candidates": partial(trained, sb3.DQN, SLATES, **PLAIN, **CANDIDATES),
    "BootstrappedDQN": partial(trained, sb3.BootstrappedDQN, CART, n_steps=2, **NUMBER),
    "BootstrappedDQN-auto": partial(trained, sb3.BootstrappedDQN, CART),
    "BootstrappedDQN-shared": partial(trained, sb3.BootstrappedDQN, SLATES, index_dim=2, **CANDIDATES),
    "BootstrappedDQN-vote": partial(trained, sb3.BootstrappedDQN, SLATES, act="vote", **NUMBER, **CANDIDATES),
    "BootstrappedDQN-mean": partial(
        trained, sb3.BootstrappedDQN, CART, act="mean", kappa=1.0, noisy=True, **NUMBER
    ),
    "GPBoundedDQN": partial(trained, sb3.GPBoundedDQN, CART, True, n_members=2, n_steps=2, **NUMBER, **GP),
    "GPBoundedDQN-safe": partial(trained, sb3.GPBoundedDQN, CART, act="safe", safety_threshold=0.0, **GP),
    "SAC": partial(trained, sb3.SAC, PENDULUM),
    "XQC": partial(trained, sb3.XQC, PENDULUM),
    "SAC-gsde": partial(trained, sb3.SAC, PENDULUM, True, use_sde=True, ent_coef=0.1, mean_penalty=0.1),
    "PEARL": partial(trained, sb3.PEARL, POINT, True, reward_scale=1.0, **TASKS),
    "PEARL-auto": partial(trained, sb3.PEARL, POINT, **TASKS),
    "PEARL-discrete": partial(trained, sb3.PEARL, GRID, encoder="recurrent", reward_scale=1.0, **TASKS),
    "PEARL-dqn": partial(
        trained, sb3.PEARL, GRID, base="dqn", encoder="deterministic", reward_scale=1.0, **TASKS
    ),
    "VariBAD": partial(trained, sb3.VariBAD, POINT, True, predicts="both", **TASKS),
    "VariBAD-dqn": partial(trained, sb3.VariBAD, GRID, base="dqn", encoder="recurrent", **TASKS),
    "OptionCriticActor": partial(collected, first(builders.build_option_critic), CART, *OPTIONS),
    "OptionCriticActor-box": partial(collected, first(builders.build_option_critic), PENDULUM, *OPTIONS),
    "MemberPerEpisode": partial(collected, first(builders.build_ensemble), CART, "member"),
    "SafeAction": partial(collected, safely, CART),
    "TaskLatent": partial(collected, first(builders.build_pearl), POINT, "task_latent", "task_belief"),
}


def test_every_class_has_a_run():
    assert {algorithm.__name__ for algorithm in SETTINGS} <= set(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_is_as_it_was(name):
    with np.load(FILE) as expected:
        np.testing.assert_allclose(RUNS[name](), expected[name], atol=5e-5, rtol=1e-4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    kept = dict(np.load(FILE)) if FILE.exists() else {}
    np.savez_compressed(
        FILE, **kept | {name: RUNS[name]().astype(np.float32) for name in sys.argv[1:] or RUNS}
    )
