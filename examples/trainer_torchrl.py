"""Option-Critic on CartPole under TorchRL's Trainer, with worker processes and a logger."""

from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymEnv, RewardSum, SerialEnv
from torchrl.objectives import ValueEstimators
from torchrl.record import CSVLogger
from torchrl.trainers import Trainer, UpdateWeights

from rl_plugins.builders import build_option_critic
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.objectives import OptionCriticLoss
from rl_plugins.trainers import LearnerStepper

FRAMES = 128


def make_env() -> EnvBase:
    return SerialEnv(4, partial(GymEnv, "CartPole-v1")).append_transform(RewardSum())


def episode_return(batch: TensorDictBase) -> dict[str, float]:
    ended = batch["next", "episode_reward"][batch["next", "done"]]
    return {"return": float(ended.mean())} if len(ended) else {}


def main(steps: int = 64_000, compile: bool = True, workers: int = 2) -> None:
    torch.manual_seed(0)
    actor, network = build_option_critic(make_env(), annealing_num_steps=steps // 2)
    processes = {"num_collectors": workers, "sync": True} if workers > 1 else {}
    collector = Collector(
        make_env, actor, frames_per_batch=FRAMES, auto_register_policy_transforms=True, **processes
    )
    loss = OptionCriticLoss(network, entropy_coeff=0.001)
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.99, lmbda=0.9)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
    learner = Learner(loss, optimizer, target_updater=TargetUpdate(loss, interval=4), compile=compile)

    logger = CSVLogger("option_critic", "runs")
    trainer = Trainer(
        collector=collector,
        total_frames=steps,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimization_stepper=LearnerStepper(learner),
        logger=logger,
        log_interval=steps // 50,
        seed=0,
    )
    trainer.register_op("post_steps", actor.step, frames=FRAMES)
    trainer.register_op("pre_steps_log", episode_return)
    UpdateWeights(collector, 1).register(trainer)
    trainer.train()
    print(f"Logged to {logger.experiment.log_dir}:", *sorted(logger.experiment.scalars))


if __name__ == "__main__":  # worker processes import this file
    main()
