"""Option-Critic on CartPole under TorchRL's Trainer, with worker processes, a logger and a checkpoint."""

from functools import partial

from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymEnv, SerialEnv
from torchrl.record import CSVLogger

from rl_plugins import recipes


def make_env() -> EnvBase:
    return SerialEnv(8, partial(GymEnv, "CartPole-v1"))


def main(steps: int = 64_000, compile: bool = True, workers: int = 2) -> None:
    recipe = recipes.OptionCritic(make_env(), seed=0, n_steps=8, compile=compile)
    processes = {"num_collectors": workers, "sync": True} if workers > 1 else {}
    collector = Collector(
        make_env,
        recipe.policy,
        frames_per_batch=8 * 8 * workers,  # n_steps of each environment
        auto_register_policy_transforms=True,
        **processes,
    )
    collector.set_seed(0)
    logger = CSVLogger("option_critic", "runs")
    recipe.trainer(steps, collector, logger, save_trainer_file="runs/option_critic/checkpoint").train()
    print(f"Logged to {logger.experiment.log_dir}:", *sorted(logger.experiment.scalars))


if __name__ == "__main__":  # worker processes import this file
    main()
