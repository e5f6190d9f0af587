"""Peak memory of GPBoundedDQN among ten thousand candidates. Run one variant in each process."""

import resource
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.common import parser, report
from rl_plugins.sb3 import GPBoundedDQN

N_CANDIDATES, N_FEATURES = 10_000, 8
VARIANTS: dict[str, dict[str, Any]] = {
    "mean": {},
    "safe": {"act": "safe", "safety_threshold": 0.0},
    "cost": {"act": "safe", "cost_key": "cost"},
    "shield": {"act": "shield"},
}


class Slate(gym.Env):
    """The chosen candidate's first feature is the reward, and its second the cost."""

    action_space = spaces.Discrete(N_CANDIDATES)
    observation_space = spaces.Dict(
        slate=spaces.Box(-1, 1, (N_CANDIDATES, N_FEATURES)), mask=spaces.MultiBinary(N_CANDIDATES)
    )

    def observe(self) -> dict[str, np.ndarray]:
        self.slate = self.np_random.uniform(-1, 1, (N_CANDIDATES, N_FEATURES)).astype(np.float32)
        return {"slate": self.slate, "mask": np.ones(N_CANDIDATES, np.int8)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        reward, cost = self.slate[action, :2]
        return self.observe(), float(reward), False, False, {"cost": cost - 1}


def run(variant: str, seed: int, **changes: Any) -> dict[str, Any]:
    """Two updates, once the GP is full."""
    settings = {"buffer_size": 300, "learning_starts": 296, "seed": seed, **VARIANTS[variant], **changes}
    keys = {"candidate_key": "slate", "action_mask_key": "mask"}
    GPBoundedDQN("MultiInputPolicy", Slate(), **keys, **settings).learn(300)
    return {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


if __name__ == "__main__":
    report(parser(__doc__, list(VARIANTS)).parse_args(), run)
