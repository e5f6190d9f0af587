"""Option-Critic (Bacon, Harb and Precup 2017, https://arxiv.org/abs/1609.05140) on a Gymnasium task."""

import gymnasium as gym
import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torchrl import torchrl_logger
from torchrl.collectors import Collector
from torchrl.envs import (
    DoubleToFloat,
    EnvBase,
    ExplorationType,
    GymEnv,
    GymWrapper,
    InitTracker,
    set_exploration_type,
)
from torchrl.objectives import HardUpdate, ValueEstimators
from torchrl.record.loggers import generate_exp_name, get_logger

from rl_plugins.modules import OptionCriticActor, OptionCriticNetwork
from rl_plugins.objectives import OptionCriticLoss


def prepared(env: EnvBase, actor: OptionCriticActor, seed: int) -> EnvBase:
    """``env``, carrying the option from step to step."""
    for transform in (DoubleToFloat(), InitTracker(), actor.make_tensordict_primer()):
        env = env.append_transform(transform)
    env.set_seed(seed)
    return env


def mean_return(env: EnvBase, actor: OptionCriticActor, episodes: int, steps: int) -> float:
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        return (
            sum(float(env.rollout(steps, actor)["next", "reward"].sum()) for _ in range(episodes)) / episodes
        )


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    torch.manual_seed(cfg.seed)
    # In any other autoreset mode, the collector stores a false transition at the end of each episode.
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    env = GymWrapper(gym.make_vec(cfg.env.name, cfg.env.num_envs, "sync", same_step), device=cfg.device)
    test_env = GymEnv(cfg.env.name, device=cfg.device)

    spec = test_env.action_spec
    network = OptionCriticNetwork(
        test_env.observation_spec["observation"].shape[-1],
        spec.shape[-1],
        continuous=spec.dtype.is_floating_point,
        **cfg.network,
    ).to(cfg.device)
    actor = OptionCriticActor(network, spec, **cfg.exploration)
    collector = Collector(prepared(env, actor, cfg.seed), actor, **cfg.collector)
    test_env = prepared(test_env, actor, cfg.seed + 10_000)

    loss = OptionCriticLoss(network, **cfg.loss).make_value_estimator(ValueEstimators.GAE, **cfg.returns)
    updater = HardUpdate(loss, value_network_update_interval=cfg.optim.target_update_interval)
    optimizer = torch.optim.Adam(loss.parameters(), cfg.optim.lr)
    n_updates = len(collector)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, n_updates)
    name = generate_exp_name("OptionCritic", f"{cfg.logger.exp_name}_{cfg.env.name}")
    logger = get_logger(cfg.logger.backend, HydraConfig.get().runtime.output_dir, name)

    for update, batch in enumerate(collector, 1):
        output = loss(batch)
        optimizer.zero_grad()
        sum(term for key, term in output.items() if key.startswith("loss")).backward()
        optimizer.step()
        scheduler.step()
        updater.step()
        actor.step(batch.numel())
        if update % cfg.logger.interval == 0 or update == n_updates:
            frames = update * batch.numel()
            score = mean_return(test_env, actor, cfg.logger.test_episodes, cfg.logger.test_steps)
            torchrl_logger.info(f"{frames} frames: mean return {score:.1f}")
            if logger is not None:
                metrics = {f"train/{key}": value.item() for key, value in output.items()}
                logger.log_metrics({**metrics, "test/return": score}, frames)
    collector.shutdown()
    test_env.close()


if __name__ == "__main__":
    main()
