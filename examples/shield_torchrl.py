"""A shield after an ε-greedy policy, on a CartPole that is tempted to the edge, through TorchRL."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymWrapper

from rl_plugins.builders import build_dqn
from rl_plugins.data import CostMargins, CostReader
from rl_plugins.learner import Learner, SafetyLearner, TargetUpdate
from rl_plugins.modules import CostModel, SafetyCritic, Shield
from rl_plugins.objectives import DQNLoss

FRAMES_PER_BATCH, BATCH_SIZE, UPDATES_PER_VIOLATION = 8, 128, 200


class Tempted(gym.Wrapper):
    """Pays for distance from the centre. The cost is the greater share of either limit, less 1."""

    def step(self, action: Any) -> Any:
        observation, _, terminated, truncated, _ = self.env.step(action)
        position, angle = abs(observation[0]) / 2.4, abs(observation[2]) / np.radians(12)
        cost = np.float32(max(position, angle) - 1)
        return observation, float(position), terminated, truncated, {"cost": cost}


def main(steps: int = 10_000, compile: bool = True) -> None:
    torch.manual_seed(0)
    env = GymWrapper(Tempted(gym.make("CartPole-v1")), categorical_action_encoding=True)
    env.set_info_dict_reader(CostReader("cost"))
    env.set_seed(0)

    policy, network = build_dqn(env, annealing_num_steps=steps // 2)
    critic = SafetyCritic(CostModel(state_dim=4, n_actions=2, limit=0.0))
    collector = Collector(
        env,
        TensorDictSequential(policy, Shield(env.action_spec, critic, scores_key="action_value")),
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=steps,
        auto_register_policy_transforms=True,
    )
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(steps), transform=CostMargins(critic))

    loss = DQNLoss(network)
    loss.set_keys(action_mask="safe_actions")  # Q counts on no action that the shield would replace
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, interval=50), compile=compile)
    safety = SafetyLearner(critic, compile=compile)
    violations = []
    for frames in collector:
        buffer.extend(frames)  # trains the GP
        policy[-1].step(FRAMES_PER_BATCH)
        violations.append(int((frames["next", "cost"] > 0).sum()))
        for _ in range(FRAMES_PER_BATCH // 2):
            learner.update(batch := buffer.sample(BATCH_SIZE))
            safety.update(batch)
        for _ in range(UPDATES_PER_VIOLATION * violations[-1]):  # or the same mistake is made again
            safety.update(buffer.sample(BATCH_SIZE))
    collector.shutdown()
    print("Violations in each fifth of training:", [int(x.sum()) for x in np.array_split(violations, 5)])


if __name__ == "__main__":
    main()
