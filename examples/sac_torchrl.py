"""SAC on Pendulum, through TorchRL."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import StackedCritics
from rl_plugins.objectives import SACLoss

FRAMES = 50


def main(steps: int = 15_000, compile: bool = True, seed: int = 0) -> float:
    torch.manual_seed(seed)
    env = GymEnv("Pendulum-v1")
    env.set_seed(seed)
    layers = torch.nn.Sequential(
        MLP(3, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), NormalParamExtractor()
    )
    actor = ProbabilisticActor(
        TensorDictModule(layers, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": env.action_spec.low, "high": env.action_spec.high},
    )
    critics = TensorDictModule(
        StackedCritics(4, hidden=[64, 64]), ["observation", "action"], ["state_action_value"]
    )
    collector = Collector(env, actor, frames_per_batch=FRAMES, total_frames=steps)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps))

    loss = SACLoss(actor, critics, num_qvalue_nets=None)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, tau=0.005), compile=compile)
    for frames in collector:
        buffer.extend(frames.select(*loss.in_keys))
        for _ in range(FRAMES):
            learner.update(buffer.sample(128))

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        mean = sum(float(env.rollout(200, actor)["next", "reward"].sum()) for _ in range(10)) / 10
    collector.shutdown()
    print(f"Mean return: {mean:.0f}")
    return mean


if __name__ == "__main__":
    main()
