"""Double, dueling, noisy, prioritized 3-step DQN on CartPole, through TorchRL."""

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import QValueActor

from rl_plugins.data import NStep, PrioritizedSampler
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import FreshNoise, q_network
from rl_plugins.objectives import DQNLoss

GAMMA, FRAMES_PER_BATCH, UPDATES_PER_BATCH = 0.99, 100, 25


def main(steps: int = 50_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(0)
    actor = QValueActor(q_network(4, 2, dueling=True, noisy=True), spec=env.action_spec)
    collector = Collector(
        env,
        FreshNoise(actor),
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=steps,
        auto_register_policy_transforms=True,
    )
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(steps), sampler=PrioritizedSampler(steps), transform=NStep(3, GAMMA)
    )
    beta_schedule = LinearScheduler(buffer, "beta", 1.0, steps // FRAMES_PER_BATCH)

    loss = DQNLoss(actor, loss_function="smooth_l1", double_dqn=True)
    loss.make_value_estimator(gamma=GAMMA)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
    n_updates = steps // FRAMES_PER_BATCH * UPDATES_PER_BATCH
    learner = Learner(
        loss,
        optimizer,
        max_grad_norm=10,
        target_updater=TargetUpdate(loss, interval=50),
        scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, n_updates),
        compile=compile,
    )
    for frames in collector:
        buffer.extend(frames)
        for _ in range(UPDATES_PER_BATCH):
            batch = buffer.sample(64)
            learner.update(batch)
            buffer.update_tensordict_priority(batch)
        beta_schedule.step()

    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        print("Mean return:", sum(len(env.rollout(500, actor)) for _ in range(5)) / 5)
    collector.shutdown()


if __name__ == "__main__":
    main()
