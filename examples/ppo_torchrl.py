"""PPO on Pendulum, through TorchRL, with a σ that depends on the state."""

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator

from rl_plugins.learner import Learner
from rl_plugins.objectives import ClipPPOLoss


def main(steps: int = 200_000, compile: bool = True, frames_per_batch: int = 2048) -> None:
    torch.manual_seed(0)
    # In any other autoreset mode, TorchRL stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = GymWrapper(gym.make_vec("Pendulum-v1", 16, vector_kwargs=same_step))
    env.set_seed(0)
    gaussian = torch.nn.Sequential(MLP(3, 2, num_cells=[64, 64]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(gaussian, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=IndependentNormal,  # Pendulum clips the action itself
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(3, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU))

    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.0, normalize_advantage=True)
    loss.make_value_estimator(gamma=0.95, lmbda=0.95)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps // frames_per_batch)
    learner = Learner(loss, optimizer, max_grad_norm=0.5, compile=compile)
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames_per_batch,
        total_frames=steps - steps % frames_per_batch,
        auto_register_policy_transforms=False,
    )
    for rollout in collector:
        transitions = loss.add_advantages(rollout).reshape(-1)
        for _ in range(10):
            for minibatch in transitions[torch.randperm(len(transitions))].split(256):
                learner.update(minibatch)
        scheduler.step()
    print("After the last rollout:", loss.diagnostics(rollout))

    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        print("Mean return:", env.rollout(200, actor)["next", "reward"].sum(1).mean().item())
    collector.shutdown()


if __name__ == "__main__":
    main()
