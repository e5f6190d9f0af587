"""PEARL on a point robot whose moves are rotated by an unknown angle, through TorchRL."""

from functools import partial

import gymnasium as gym
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymWrapper, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.envs import RotatedPoint, TaskCycle
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.modules import ContextFeatures, GaussianContextEncoder, StackedCritics, TaskLatent
from rl_plugins.objectives import PEARLLoss, SACLoss

LATENT, HIDDEN, EPISODE, FRAMES = 5, [64, 64], 20, 80
STATE = ["observation", "task_latent"]


def make_env(tasks: list[float], start: int = 0) -> GymWrapper:
    env = gym.wrappers.RescaleAction(gym.make("rl_plugins/RotatedPoint-v0"), -1.0, 1.0)
    return GymWrapper(TaskCycle(env, tasks, n_episodes=3, start=start))


def main(steps: int = 24_000, compile: bool = True, seed: int = 0, n_test_tasks: int = 20) -> list[float]:
    torch.manual_seed(seed)
    tasks = RotatedPoint().sample_tasks(80 + n_test_tasks, seed)
    env = SerialEnv(4, [partial(make_env, tasks[:80], start) for start in (0, 20, 40, 60)])
    env.set_seed(seed)

    # A context row is s, a, r and s' - s.
    encoder = GaussianContextEncoder(
        2 + 2 + 1 + 2, LATENT, HIDDEN, features=ContextFeatures(next_observation=True)
    )
    head = TensorDictSequential(
        TensorDictModule(
            MLP(2 + LATENT, 4, num_cells=HIDDEN, activation_class=torch.nn.ReLU), STATE, ["head"]
        ),
        TensorDictModule(NormalParamExtractor(), ["head"], ["loc", "scale"]),
    )
    actor = ProbabilisticActor(head, ["loc", "scale"], distribution_class=TanhNormal)
    critics = StackedCritics(2 + LATENT + 2, hidden=HIDDEN)
    critics = TensorDictModule(critics, [*STATE, "action"], ["state_action_value"])
    sac = SACLoss(actor, critics, num_qvalue_nets=None, alpha_init=0.1, target_entropy=-2)
    loss = PEARLLoss(sac, encoder, kl_coeff=1e-4).make_value_estimator(gamma=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, tau=0.02), compile=compile)

    collect = partial(Collector, auto_register_policy_transforms=True)
    policy = TensorDictSequential(TaskLatent(encoder, context_episodes=2), actor)
    collector = collect(env, policy, frames_per_batch=FRAMES, total_frames=steps)
    buffer = TaskReplayBuffer(80, keys=[key for key in loss.in_keys if "context" not in key])
    for frames in collector:
        buffer.extend(frames)
        for _ in range(FRAMES // 4):
            learner.update(buffer.sample(n_tasks=16, batch_size=16, context_size=20))
    collector.shutdown()

    frames = n_test_tasks * 3 * EPISODE
    test = collect(
        make_env(tasks[80:]),
        policy,
        frames_per_batch=frames,
        total_frames=frames,
        exploration_type=ExplorationType.DETERMINISTIC,
    )
    returns = next(iter(test))["next", "reward"].reshape(n_test_tasks, 3, EPISODE).sum(-1).mean(0)
    test.shutdown()
    print("Mean return by episode:", returns.numpy().round(1))
    return returns.tolist()


if __name__ == "__main__":
    main()
