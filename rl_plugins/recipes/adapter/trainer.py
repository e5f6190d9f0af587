"""A recipe inside TorchRL's ``Trainer``."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.trainers import Trainer
from torchrl.trainers.trainers import OptimizationStepper

_N_LOGS = 100


class RecipeStepper(OptimizationStepper):
    """Hands each collected batch to the recipe, and puts the recipe's state into the trainer's checkpoints."""

    def __init__(self, recipe: Any) -> None:
        self.recipe = recipe

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        self.recipe.learn_from(sub_batch)
        return TensorDict()

    def state_dict(self) -> dict[str, Any]:
        return self.recipe.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.recipe.load_state_dict(state_dict)


class _Logs:
    """Asks for the figures only when they are due, since some take time to compute."""

    def __init__(self, host: Any, interval: int, logger: Any) -> None:
        self.host, self.interval, self.logger, self.n_written = host, interval, logger, 0

    def __call__(self, _batch: TensorDictBase) -> dict[str, Any] | None:
        """Writes to the logger, and returns what the progress bar shows."""
        steps, episodes = self.host.recipe.progress.steps, self.host.episodes
        if steps // self.interval == self.n_written:
            return None
        self.n_written = steps // self.interval
        for name, value in self.host.logs().items() if self.logger is not None else ():
            self.logger.log_scalar(name, value, step=steps)
        return {"return": sum(x for x, _ in episodes) / len(episodes), "log_pbar": True} if episodes else None


def make_trainer(
    host: Any, total_frames: int, collector: Any, logger: Any, log_interval: int | None = None, **kwargs: Any
) -> Trainer:
    """``log_interval`` is in frames. By default, a run writes 100 logs."""
    recipe = host.recipe
    if collector is None:
        frames = host.steps_per_batch() * host.env.batch_size.numel()
        collector = Collector(
            host.env, host.policy, frames_per_batch=frames, auto_register_policy_transforms=True
        )
    trainer = Trainer(
        collector=collector,
        total_frames=total_frames,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=recipe.loss,
        optimization_stepper=RecipeStepper(recipe),
        logger=logger,
        log_interval=0,
        auto_log_optim_steps=False,
        **kwargs,
    )
    trainer.register_op(
        "post_steps_log", _Logs(host, log_interval or max(total_frames // _N_LOGS, 1), logger)
    )
    if getattr(collector, "policy", None) is not host.policy:  # it acts with a copy
        trainer.register_op("post_steps", collector.update_policy_weights_)
    trainer.register_op("shutdown", host.finish)
    return trainer
