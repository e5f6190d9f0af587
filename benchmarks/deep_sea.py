"""Episodes until deep sea is solved: until fewer than 90% of all episodes so far missed the treasure."""

from functools import partial
from typing import Any

import gymnasium as gym
import stable_baselines3
from torchrl.collectors import Collector

from benchmarks import hosts
from benchmarks.common import parser, report
from rl_plugins.recipes import DEEP_EXPLORATION


class Treasures(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episodes = self.treasures = 0
        self.first_treasure: int | None = None

    @property
    def solved(self) -> bool:
        return self.episodes - self.treasures < 0.9 * self.episodes

    def step(self, action: Any) -> Any:
        *_, terminated, truncated, info = outcome = self.env.step(action)
        if terminated or truncated:
            self.episodes += 1
            self.treasures += info["is_success"]
            if self.treasures and self.first_treasure is None:
                self.first_treasure = self.episodes
        return outcome

    def goes_on(self, *_: Any) -> bool:
        return not self.solved


def train_until_solved(agent: Any, steps: int, progress: Treasures) -> None:
    if isinstance(agent, stable_baselines3.DQN):
        agent.learn(steps, progress.goes_on)
        return
    frames = agent.settings.train_freq
    collector = Collector(
        agent.host.env, agent.policy, frames_per_batch=frames, auto_register_policy_transforms=True
    )
    for batch in collector:
        agent.learn_from(batch)
        if agent.progress.steps >= steps or not progress.goes_on():
            break
    collector.shutdown()


def run(
    size: int, episodes: int, variant: str, seed: int, host: str = "sb3", **settings: Any
) -> dict[str, Any]:
    make_env = partial(gym.make, "rl_plugins/DeepSea-v0", size=size, mapping_seed=seed)
    episodes, progress = min(episodes, 2**size + 100), Treasures(make_env())
    if variant != "sb3":
        preset = DEEP_EXPLORATION if variant == "preset" else {}
        length = {"total_frames": size * episodes} if host == "torchrl" else {}
        settings = {"compile": True, **length, **preset, **settings}
        agent = hosts.build(host, "BootstrappedDQN", lambda: progress, seed, **settings)
    elif host == "sb3":
        agent = stable_baselines3.DQN("MlpPolicy", progress, seed=seed, **settings)
    else:
        raise ValueError("The variant 'sb3' is SB3's own DQN, which TorchRL cannot run.")
    train_until_solved(agent, size * episodes, progress)
    return {
        "solved": progress.solved,
        "episodes": progress.episodes,
        "first_treasure": progress.first_treasure,
        "greedy_return": float(hosts.evaluate(agent, make_env, 1)[0]),
    }


if __name__ == "__main__":
    options = parser(__doc__, ["bootstrapped", "preset", "sb3"], hosts=True)
    options.add_argument("--size", type=int, default=20)
    options.add_argument("--episodes", type=int, default=2000)
    arguments = options.parse_args()
    report(arguments, partial(run, arguments.size, arguments.episodes))
