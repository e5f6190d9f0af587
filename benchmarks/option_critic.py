"""Option-Critic on four rooms: the final policy's steps to the goal, and how long its options last."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from benchmarks import hosts
from benchmarks.common import EVALUATION_SEED, parser, report
from rl_plugins.sb3 import OptionCritic, ProximalOptionCritic

FOUR_ROOMS = "rl_plugins/FourRooms-v0"
STEPS = 300_000

# name: (environment, how many of them, arguments, evaluation episodes)
VARIANTS = {
    "four-rooms": (FOUR_ROOMS, 16, {}, 1000),
    "four-rooms-duration": (FOUR_ROOMS, 16, {"option_duration": 6}, 1000),
}


def evaluate(model: OptionCritic | ProximalOptionCritic, env_id: str, episodes: int) -> dict[str, Any]:
    """Deterministic episodes. An option's run ends when β fires, even if it is chosen again."""
    env = make_vec_env(env_id, 50, EVALUATION_SEED)
    observations, state, starts = env.reset(), None, np.ones(50, bool)
    remaining = np.full(50, episodes // 50)
    results, options, runs = [], [], 0
    while (counted := remaining > 0).any():
        if normalizer := model.get_vec_normalize_env():
            observations = normalizer.normalize_obs(observations)
        runs += (starts | _option_ends(model, observations, state))[counted].sum()
        actions, state = model.predict(observations, state, starts, deterministic=True)
        options += state[0][counted].tolist()
        observations, _, starts, infos = env.step(actions)
        results += [infos[index]["episode"] for index in np.flatnonzero(starts & counted)]
        remaining -= starts
    return {
        "return": float(np.mean([episode["r"] for episode in results])),
        "steps": float(np.mean([episode["l"] for episode in results])),
        "option_duration": float(len(options) / runs),
        "option_use": (np.bincount(options, minlength=model.n_options) / len(options)).round(2).tolist(),
    }


def _option_ends(
    model: OptionCritic | ProximalOptionCritic, observations: np.ndarray, state: Any
) -> np.ndarray:
    if state is None:
        return np.zeros(len(observations), bool)
    return model.inspect_options(observations).termination[np.arange(len(observations)), state[0]] > 0.5


def evaluate_recipe(recipe: Any, env_id: str, episodes: int) -> dict[str, Any]:
    """Deterministic episodes under TorchRL, from the same starts as ``evaluate`` has."""
    returns, lengths = [], []
    for index in range(50):
        env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id), buffer_length=episodes)
        wrapped = hosts.torchrl_env(lambda env=env: env)
        wrapped.set_seed(EVALUATION_SEED + index)
        env.reset(seed=EVALUATION_SEED + index)
        returns += recipe.evaluate(wrapped, episodes // 50).tolist()
        lengths += env.length_queue
    return {"return": float(np.mean(returns)), "steps": float(np.mean(lengths))}


def run(variant: str, seed: int, host: str = "sb3", steps: int = STEPS, **settings: Any) -> dict[str, Any]:
    env_id, n_envs, arguments, episodes = VARIANTS[variant]
    seed *= 100  # environment i gets seed + i, so neighbouring seeds would share environments
    agent = hosts.build(
        host, "OptionCritic", env_id, seed, n_envs, **{"compile": True, **arguments, **settings}
    )
    return (evaluate if host == "sb3" else evaluate_recipe)(hosts.train(agent, steps), env_id, episodes)


if __name__ == "__main__":
    report(parser(__doc__, list(VARIANTS), hosts=True).parse_args(), run)
