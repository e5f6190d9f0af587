"""Safe exploration and bounds on Q, from half of the rewards, through TorchRL."""

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv

from rl_plugins.data import GPRewardBounds, RewardObservedReader
from rl_plugins.envs import HazardGrid
from rl_plugins.functional import q_bounds
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import EnsembleQNetwork, RewardModel, SafeAction, SelectBound
from rl_plugins.objectives import EnsembleDQNLoss

GAMMA, FRAMES_PER_BATCH = 0.9, 20


def main(steps: int = 16_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    env = GymEnv("rl_plugins/HazardGrid-v0", observe_probability=0.5, categorical_action_encoding=True)
    env.set_info_dict_reader(RewardObservedReader())  # or every reward would count as observed
    env.set_seed(0)

    model = RewardModel(state_dim=2, n_actions=4)
    heads = EnsembleQNetwork(2, n_actions=4, n_members=1, copies=3, hidden=(64, 64), prior_scale=0.0)
    network = TensorDictModule(heads, ["observation"], ["action_value"])
    safe = SafeAction(env.action_spec, model, threshold=-1.0, beta=2.0)
    actor = TensorDictSequential(network, SelectBound("middle"), safe)
    collector = Collector(
        env,
        actor,
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=steps,
        auto_register_policy_transforms=True,
    )
    transform = GPRewardBounds(model, beta=2.0, threshold=-1.0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), transform=transform)

    loss = EnsembleDQNLoss(network, bootstrap=False)
    loss.set_keys(action_mask="safe_actions")  # Q counts on no action that the rule would refuse
    loss.make_value_estimator(gamma=GAMMA)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
    learner = Learner(
        loss,
        optimizer,
        target_updater=TargetUpdate(loss, interval=50),
        scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps // 2),
        compile=compile,
    )
    for frames in collector:
        buffer.extend(frames)  # trains the GP
        for _ in range(FRAMES_PER_BATCH // 2):
            learner.update(buffer.sample(128))  # rewards are [128, 3]: lower, middle, upper
    collector.shutdown()

    grid = HazardGrid()
    bounds = q_bounds(heads(torch.from_numpy(grid.observations[0])).detach())
    for name, values in zip(("lower", "middle", "upper"), bounds, strict=True):
        print(f"{name:>6} Q at the start:", values.numpy().round(2))
    print("  true Q at the start:", grid.optimal_q(GAMMA)[0].round(2))


if __name__ == "__main__":
    main()
