"""Option-Critic on four rooms, through TorchRL."""

import gymnasium as gym
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymEnv, GymWrapper, InitTracker, set_exploration_type
from torchrl.objectives import ValueEstimators

from rl_plugins.envs import FourRooms
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import OptionCriticLoss

FRAMES_PER_BATCH = 256


def main(steps: int = 300_000, compile: bool = True, seed: int = 0, episodes: int = 300) -> float:
    torch.manual_seed(seed)
    # In any other autoreset mode, TorchRL stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    one_hot = [gym.wrappers.FlattenObservation]
    env = GymWrapper(gym.make_vec("rl_plugins/FourRooms-v0", 32, vector_kwargs=same_step, wrappers=one_hot))
    env.set_seed(seed)
    network = OptionCriticNetwork(in_features=104, n_actions=4, n_options=4)
    actor = OptionCriticActor(network, env.action_spec, annealing_num_steps=steps // 2)
    n_batches = steps // FRAMES_PER_BATCH
    collector = Collector(
        env,
        actor,
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=n_batches * FRAMES_PER_BATCH,
        auto_register_policy_transforms=True,  # carries the option from step to step
    )

    loss = OptionCriticLoss(network, entropy_coeff=0.001)
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.99, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
    learner = Learner(
        loss,
        optimizer,
        target_updater=TargetUpdate(loss, interval=4),
        scheduler=torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, n_batches),
        compile=compile,
    )
    for batch in collector:
        learner.update(batch)
        actor.step(batch.numel())
    collector.shutdown()

    test_env = GymEnv("rl_plugins/FourRooms-v0").append_transform(InitTracker())
    test_env.append_transform(actor.make_tensordict_primer())
    test_env.set_seed(seed + 10_000)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        mean_steps = sum(len(test_env.rollout(1000, actor)) for _ in range(episodes)) / episodes
    print(f"Mean steps to the goal: {mean_steps:.1f} (optimum {FourRooms().optimal_steps():.1f})")
    return mean_steps


if __name__ == "__main__":
    main()
