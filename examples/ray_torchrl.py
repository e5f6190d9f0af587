"""Option-Critic and a bootstrapped ensemble, with collection spread over Ray workers.

From the repository's root: `python -m examples.ray_torchrl` runs on this machine alone, and
`python -m examples.ray_torchrl HOST:PORT` on a cluster whose nodes have this package installed.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import ray
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymEnv, SerialEnv
from torchrl.objectives import ValueEstimators

from examples.local_ray import local_ray
from rl_plugins.builders import build_ensemble, build_option_critic
from rl_plugins.data import BootstrapMask
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.objectives import EnsembleDQNLoss, OptionCriticLoss

WORKERS, ENVS_PER_WORKER, FRAMES, MEMBERS = 2, 4, 128, 20


def collect(make_env: Callable[[], EnvBase], policy: torch.nn.Module, steps: int) -> Iterator[TensorDictBase]:
    """Batches ``[worker, env, time]``, each collected with the policy's weights of that moment."""
    collector = Collector(
        [partial(SerialEnv, ENVS_PER_WORKER, make_env)] * WORKERS,
        policy,
        frames_per_batch=FRAMES,
        total_frames=steps,
        backend="ray",
        sync=True,
        backend_options={
            # Each worker's environments carry the option or the member, from one batch into the next.
            "collector_kwargs": {"auto_register_policy_transforms": True},
            "remote_configs": {"num_cpus": 1},
            # The default scheme opens ports of its own, on every interface. Weights go through Ray instead.
            "weight_sync_schemes": {},
        },
    )
    try:
        collector.set_seed(0)
        for batch in collector:
            yield batch
            weights = TensorDict.from_module(policy).data  # with the buffers, and so with ε
            collector.map_fn("update_policy_weights_", [(weights,)] * WORKERS)
    finally:
        collector.shutdown()


def option_critic(steps: int, compile: bool) -> None:
    make_env = partial(GymEnv, "CartPole-v1")
    actor, network = build_option_critic(make_env(), annealing_num_steps=steps // 2)
    loss = OptionCriticLoss(network, entropy_coeff=0.001)
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.99, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, interval=4), compile=compile)
    ended = []
    for batch in collect(make_env, actor, steps):
        learner.update(batch)
        actor.step(batch.numel())
        ended.append(int(batch["next", "done"].sum()))
    length = FRAMES * len(ended[-50:]) / max(sum(ended[-50:]), 1)
    print(f"Option-Critic on CartPole: {length:.0f} steps per episode at the end")


def ensemble(steps: int, compile: bool) -> None:
    make_env = partial(GymEnv, "rl_plugins:rl_plugins/DeepSea-v0", size=8, categorical_action_encoding=True)
    policy, network = build_ensemble(make_env(), MEMBERS)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), transform=BootstrapMask(MEMBERS))
    loss = EnsembleDQNLoss(network)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, interval=25), compile=compile)
    for batch in collect(make_env, policy, steps):
        buffer.extend(batch.reshape(-1))
        for _ in range(FRAMES // 8):
            learner.update(buffer.sample(128))
    found = batch["next", "reward"][batch["next", "done"]] > 0.5
    print(f"The ensemble on deep sea: treasure in {found.float().mean():.0%} of the last episodes")


def main(address: str | None = None, steps: int = 64_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    with local_ray(WORKERS) if address is None else ray.init(address):
        option_critic(steps, compile)
        ensemble(max(steps // 10, 2 * FRAMES), compile)


if __name__ == "__main__":
    main(*sys.argv[1:2])
