"""Proximal Option-Critic on Pendulum, through TorchRL."""

import gymnasium as gym
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymWrapper, InitTracker, set_exploration_type

from rl_plugins.learner import Learner
from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import ProximalOptionCriticLoss


def main(steps: int = 200_000, compile: bool = True, frames_per_batch: int = 2048) -> None:
    torch.manual_seed(0)
    # In any other autoreset mode, TorchRL stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = GymWrapper(gym.make_vec("Pendulum-v1", 16, vector_kwargs=same_step)).append_transform(InitTracker())
    env.set_seed(0)
    network = OptionCriticNetwork(in_features=3, n_actions=1, n_options=2, continuous=True)
    actor = OptionCriticActor(network, env.action_spec, eps_end=0.1, annealing_num_steps=steps // 2)
    env.append_transform(actor.make_tensordict_primer())  # carries the option from step to step

    loss = ProximalOptionCriticLoss(
        network, entropy_coeff=0.0, normalize_advantage=True, deliberation_cost=0.1
    )
    loss.make_value_estimator(gamma=0.9, lmbda=0.95)
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 1e-3), max_grad_norm=0.5, compile=compile)
    total_frames = steps - steps % frames_per_batch
    collector = Collector(env, actor, frames_per_batch=frames_per_batch, total_frames=total_frames)
    for rollout in collector:
        transitions = loss.add_advantages(rollout).reshape(-1)
        for _ in range(10):
            for minibatch in transitions[torch.randperm(len(transitions))].split(256):
                learner.update(minibatch)
        actor.step(rollout.numel())

    with set_exploration_type(ExplorationType.DETERMINISTIC):
        episodes = env.rollout(200, actor)
    print("Mean return:", episodes["next", "reward"].sum(1).mean().item())
    print("Steps under each option:", episodes["option"].flatten().bincount().tolist())
    collector.shutdown()


if __name__ == "__main__":
    main()
