"""Option-Critic and a bootstrapped ensemble, with collection spread over Ray workers.

From the repository's root: `python -m examples.ray_torchrl` runs on this machine alone, and
`python -m examples.ray_torchrl HOST:PORT` on a cluster whose nodes have this package installed.
"""

import sys
from collections.abc import Callable
from functools import partial

import ray
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymEnv, SerialEnv

from examples.local_ray import local_ray
from rl_plugins import recipes

WORKERS, ENVS_PER_WORKER, FRAMES = 2, 4, 64


def train(recipe: recipes.Recipe, make_env: Callable[[], EnvBase], steps: int) -> float:
    """Returns the trained policy's mean return."""
    collector = Collector(
        [partial(SerialEnv, ENVS_PER_WORKER, make_env)] * WORKERS,
        recipe.policy,
        frames_per_batch=FRAMES,
        total_frames=steps,
        backend="ray",
        sync=True,
        backend_options={
            # Each worker's environments carry the option or the member, from one batch into the next.
            "collector_kwargs": {"auto_register_policy_transforms": True},
            "remote_configs": {"num_cpus": 1},
            # The default scheme opens ports of its own, on every interface. The trainer sends weights by Ray.
            "weight_sync_schemes": {},
        },
    )
    collector.set_seed(0)
    recipe.trainer(steps, collector).train()
    return recipe.evaluate(make_env(), n_episodes=5).mean()


def main(address: str | None = None, steps: int = 64_000, compile: bool = True) -> None:
    cart_pole = partial(GymEnv, "CartPole-v1")
    deep_sea = partial(GymEnv, "rl_plugins:rl_plugins/DeepSea-v0", size=8)
    with local_ray(WORKERS) if address is None else ray.init(address):
        n_steps = FRAMES // (WORKERS * ENVS_PER_WORKER)
        options = recipes.OptionCritic(cart_pole(), seed=0, n_steps=n_steps, compile=compile)
        print(f"Option-Critic on CartPole: {train(options, cart_pole, steps):.0f} steps per episode")
        ensemble = recipes.BootstrappedDQN(deep_sea(), seed=0, gradient_steps=4, compile=compile)
        found = train(ensemble, deep_sea, max(steps // 10, 4 * FRAMES))
        print(f"The ensemble on deep sea, where the treasure pays 0.99: {found:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
