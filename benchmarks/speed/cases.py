"""The settings that every implementation is timed with."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    algorithm: str
    env: str
    settings: dict[str, Any]
    warm_up_steps: int
    steps_per_round: int

    def model(self, library: Any, **extra: Any) -> Any:
        """``library`` is SB3, or a package with its interface."""
        settings = {name: dict(x) if isinstance(x, dict) else x for name, x in self.settings.items()}
        return getattr(library, self.algorithm)("MlpPolicy", self.env, seed=0, **settings, **extra)


def off_policy(width: int) -> dict[str, Any]:
    return {"batch_size": width, "buffer_size": 100_000, "policy_kwargs": {"net_arch": [width, width]}}


# SB3 skips the network on a random step, so ε stays at the value that it has for most of a run.
CASES = {
    "sac-64": Case("SAC", "Pendulum-v1", off_policy(64), 650, 200),
    "sac-256": Case("SAC", "Pendulum-v1", off_policy(256), 650, 80),
    "dqn": Case("DQN", "CartPole-v1", {**off_policy(64), "exploration_fraction": 1e-6}, 1000, 2000),
    "ppo": Case("PPO", "CartPole-v1", {}, 2048, 2048),
    "a2c": Case("A2C", "CartPole-v1", {}, 600, 1500),
}
