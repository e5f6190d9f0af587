"""What ``scripts/save_fixtures.py`` saves, and what is read from it to tell that it opened whole.

Saved files name the functions of this module, and their outputs come from its environment. Add to it, and
leave what is here as it is.
"""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDictBase

from rl_plugins import sb3
from rl_plugins.recording import load_recording

OBSERVATIONS = np.random.default_rng(0).uniform([-30, -1], [30, 1], (16, 2)).astype(np.float32)
IMAGES = np.random.default_rng(0).integers(0, 8, (16, 3, 3, 1), np.uint8)
MASKS = np.arange(3) != np.arange(16)[:, None] % 3
STEPS = 96


class Line(gym.Env):
    """Shows a position in large units and a random number. It costs to go far to the right."""

    observation_space = spaces.Box(-100, 100, (2,))
    action_space = spaces.Discrete(3)
    goal = 1

    def set_task(self, task):
        self.goal = task

    def observe(self):
        return np.array([10 * self.x, self.np_random.uniform(-1, 1)], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def move(self, action):
        return int(action) - 1

    def step(self, action):
        self.x, self.t = self.x + self.move(action) / 2, self.t + 1
        return self.observe(), -abs(self.x - self.goal), self.x < -2, self.t == 6, {"cost": self.x - 1.5}


class SmoothLine(Line):
    action_space = spaces.Box(-2, 2, (1,))

    def move(self, action):
        return float(action[0]) / 2


class MaskedLine(Line):
    def action_masks(self):
        return np.arange(3) != self.t % 3


class PicturedLine(Line):
    observation_space = spaces.Box(0, 255, (3, 3, 1), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 8, (3, 3, 1), np.uint8)


def towards_zero(observation):
    return 0 if observation[0] > 0 else 2


def is_near_zero(observation):
    return abs(observation[0]) < 5


def given_options():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Softmax(-1))
    return [sb3.Option(towards_zero, is_near_zero, name="home"), sb3.Option(network, 0.25)]


def constraints():
    return [sb3.Limit("cost"), sb3.Budget("cost", -12)]


REPLAY = {"buffer_size": 128, "learning_starts": 32, "batch_size": 8, "train_freq": 8, "gradient_steps": 1}
ROLLOUTS = {"n_steps": 8, "batch_size": 16, "n_epochs": 1}
GP = {**REPLAY, "gp_kwargs": {"capacity": 8}}
TASKS = {
    "train_tasks": [-1, 1],
    "learning_starts": 48,
    "tasks_per_update": 2,
    "batch_size": 4,
    "latent_dim": 2,
}
MEMORY = {"policy": "MlpLstmPolicy", "policy_kwargs": {"net_arch": [4], "lstm_hidden_size": 4}}
# The class, its environment and its settings.
CASES = {
    "a2c": ("A2C", Line, {}),
    "ppo_masks": ("PPO", MaskedLine, ROLLOUTS),
    "ppo_memory": ("PPO", Line, ROLLOUTS | MEMORY),
    "ppo_normalized": ("PPO", SmoothLine, ROLLOUTS),
    "dqn_masks": ("DQN", MaskedLine, {**REPLAY, "prioritized": True, "n_steps": 3, "dueling": True}),
    "dqn_normalized": ("DQN", Line, REPLAY),
    "sac": ("SAC", SmoothLine, REPLAY),
    "xqc": ("XQC", SmoothLine, {**REPLAY, "policy_kwargs": {"net_arch": [4], "n_atoms": 11}}),
    "dqn_constrained": ("DQN", Line, {**REPLAY, "constraints": constraints}),
    "ensemble_scales": ("BootstrappedDQN", Line, {**REPLAY, "n_members": 3}),
    "ensemble_shared": (
        "BootstrappedDQN",
        Line,
        {**REPLAY, "n_members": 4, "index_dim": 2, "balanced": True},
    ),
    "gp": ("GPBoundedDQN", Line, {**GP, "n_members": 2}),
    "gp_safe": ("GPBoundedDQN", Line, {**GP, "act": "safe", "cost_key": "cost"}),
    "gp_shield": ("GPBoundedDQN", Line, {**GP, "act": "shield", "safety_kwargs": {"hidden": [4]}}),
    "option_critic": ("OptionCritic", Line, {"n_options": 2, "n_steps": 8, "options": given_options}),
    "option_critic_images": ("OptionCritic", PicturedLine, {"n_options": 2, "n_steps": 8}),
    "proximal_option_critic": ("ProximalOptionCritic", SmoothLine, {**ROLLOUTS, "n_options": 2}),
    "option_dqn_normalized": ("OptionDQN", Line, {**REPLAY, "n_discovered": 2, "options": given_options}),
    "pearl": ("PEARL", SmoothLine, {**TASKS, "context_size": 4}),
    "varibad": ("VariBAD", Line, {**TASKS, "trial_episodes": 2}),
}


def environment(case, folder=None):
    """Under the ``VecNormalize`` that was saved in ``folder``, if the case has one."""
    env = make_vec_env(CASES[case][1], 2, seed=0)
    if not case.endswith("normalized"):
        return env
    return VecNormalize(env) if folder is None else VecNormalize.load(folder / "vecnormalize.pkl", env)


def trained(case):
    name, _, settings = CASES[case]
    settings = {"policy": "MlpPolicy", "policy_kwargs": {"net_arch": [4]}} | settings
    settings |= {name: settings[name]() for name in ("options", "constraints") if name in settings}
    return getattr(sb3, name)(env=environment(case), seed=0, device="cpu", **settings).learn(STEPS)


def options_of(models):
    """An option of every origin, by name."""
    taken = ["dqn_normalized", "sac", "ppo_normalized", "ensemble_scales", "gp_shield", "option_critic"]
    stock = stable_baselines3.DQN("MlpPolicy", Line(), seed=0, policy_kwargs={"net_arch": [4]}, **REPLAY)
    return {
        **dict(zip(("function", "module"), given_options(), strict=True)),
        **{f"from_{case}": sb3.option_from(models[case], is_near_zero) for case in taken},
        "from_stock": sb3.option_from(stock.learn(STEPS)),
        "probabilities": sb3.option_from(models["a2c"], deterministic=False),
        "learned": models["option_critic"].option(1),
        "learned_images": models["option_critic_images"].option(0),
        "learned_continuous": models["proximal_option_critic"].option(0),
        "discovered": models["option_dqn_normalized"].option("discovered 1"),
    }


def arrays(value, path=""):
    """Every tensor and array within ``value``, by path."""
    if isinstance(value, dict | TensorDictBase):
        return {k: x for key, part in value.items() for k, x in arrays(part, f"{path}/{key}").items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        return {path: np.array(value.detach().numpy() if isinstance(value, torch.Tensor) else value)}
    return {}


def columns(buffer):
    if hasattr(buffer, "state_dict"):
        return arrays(buffer.state_dict(), "stored")
    parts = {name: getattr(buffer, name) for name in ("priorities", "balance")}
    states = {name: part.state_dict() for name, part in parts.items() if part is not None}
    return arrays(vars(buffer) | states | {"pos": np.array(buffer.pos)}, "stored")


def observations_for(name):
    return IMAGES if name.endswith("images") else OBSERVATIONS


def outputs(case, model):
    """What the model does over two steps, and all else that it can be asked."""
    seen, normalizer = observations_for(case), model.get_vec_normalize_env()
    seen = seen if normalizer is None else normalizer.normalize_obs(seen)
    masks = {"action_masks": MASKS} if case.endswith("masks") else {}
    first, state = model.predict(seen, deterministic=True, **masks)
    state = model.observe(state, seen, first, OBSERVATIONS[:, 1], seen[::-1].copy())
    second, state = model.predict(seen[::-1].copy(), state, deterministic=True, **masks)
    found = {"first": first, "second": second, "steps": np.array(model.num_timesteps)}
    if isinstance(model, sb3.PEARL | sb3.VariBAD) or case.endswith("memory"):
        found["state"] = state[0]
    if case.endswith("constrained"):
        found["alarm"] = model.predict(seen, deterministic=True, return_alarm=True)[2]._asdict()
    questions = ["q_mean_std", "reward_bounds", "inspect_options"]
    questions += ["cost_bounds", "safety_values"] if getattr(model, "cost_key", None) else []
    found |= {x: dict(enumerate(getattr(model, x)(seen))) for x in questions if hasattr(model, x)}
    return arrays(found, "outputs")


def option_outputs(name, option):
    seen = observations_for(name)

    def answers(part):
        if isinstance(part, torch.nn.Module):
            return part(torch.from_numpy(seen))
        return np.array([part(row) for row in seen] if callable(part) else part)

    return arrays({"policy": answers(option.policy), "termination": answers(option.termination)}, name)


def save_all(folder: Path) -> None:
    models = {case: trained(case) for case in CASES}
    for case, model in models.items():
        model.save(folder / case / "model.zip")
        expected = outputs(case, model)
        if hasattr(model, "save_replay_buffer"):
            model.save_replay_buffer(path := folder / case / "buffer.pkl")
            is_by_task = hasattr(model.replay_buffer, "state_dict")  # its file also holds unfinished episodes
            expected |= arrays(torch.load(path), "stored") if is_by_task else columns(model.replay_buffer)
        if (normalizer := model.get_vec_normalize_env()) is not None:
            (folder / case / "vecnormalize.pkl").write_bytes(pickle.dumps(normalizer))
        np.savez_compressed(folder / case / "expected.npz", **expected)
    for case in ("a2c", "dqn_masks", "sac", "ensemble_scales", "proximal_option_critic", "pearl"):
        models[case].policy.save(folder / case / "policy.pth")

    (folder / "options").mkdir()
    expected = {}
    for name, option in options_of(models).items():
        option.save(folder / "options" / f"{name}.option")
        expected |= option_outputs(name, option)
    np.savez_compressed(folder / "options" / "expected.npz", **expected)

    recorded = sb3.VecRecorder(environment("a2c"), folder / "recording" / "steps", 32, info_keys=["cost"])
    recorded.reset()
    for step in range(14):
        recorded.step(np.array([step % 3, 0]))
    recorded.close()
    steps = arrays(load_recording(folder / "recording" / "steps"))
    np.savez_compressed(folder / "recording" / "expected.npz", **steps)
