"""A recipe inside TorchRL's ``Trainer``."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import Collector
from torchrl.collectors.distributed import RayCollector
from torchrl.trainers import Trainer
from torchrl.trainers.trainers import OptimizationStepper

from rl_plugins.recipes.base.settings import COUNT, require

_N_LOGS, _RETURN = 100, "rollout/ep_rew_mean"
# The Trainer's other arguments shape updates or seed them, which is the recipe's job.
_TRAINER_ARGUMENTS = (
    *("progress_bar", "log_timings", "save_trainer_file", "save_trainer_interval"),
    *("checkpoint", "checkpoint_rotation", "checkpoint_metadata"),
)


class RecipeStepper(OptimizationStepper):
    """Hands each collected batch to the recipe, and puts the recipe's state into the trainer's checkpoint."""

    def __init__(self, recipe: Any) -> None:
        self.recipe = recipe

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        self.recipe.learn_from(sub_batch)
        return TensorDict()

    def state_dict(self) -> dict[str, Any]:
        return self.recipe.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.recipe.load_state_dict(state_dict)


class _PresentLoss:
    """The recipe's loss, which it may replace. Its weights are saved with the recipe's state."""

    def __init__(self, recipe: Any) -> None:
        self.recipe = recipe

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return self.recipe.loss(batch)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It has none."""


class _Logs:
    """Asks for the figures only when they are due, since some take time to compute."""

    def __init__(self, host: Any, interval: int, logger: Any) -> None:
        self.host, self.interval, self.logger, self.n_written = host, interval, logger, 0

    def __call__(self, _batch: TensorDictBase) -> dict[str, Any] | None:
        """Writes to the logger, but for the return, which the trainer logs and its progress bar shows."""
        steps, episodes = self.host.recipe.progress.steps, self.host.episodes
        if steps // self.interval == self.n_written and steps < self.host.total_frames:
            return None
        self.n_written = steps // self.interval
        for name, value in self.host.logs().items() if self.logger is not None else ():
            if name != _RETURN:
                self.logger.log_scalar(name, value, step=steps)
        return {_RETURN: sum(x for x, _ in episodes) / len(episodes), "log_pbar": True} if episodes else None


def require_frames_left(recipe: Any, total_frames: int) -> None:
    if total_frames <= (steps := recipe.progress.steps):
        raise ValueError(
            f"total_frames counts the {steps} frames that the recipe has had. To go on, pass more."
        )


def make_trainer(
    host: Any, total_frames: int, collector: Any, logger: Any, log_interval: int | None = None, **kwargs: Any
) -> Trainer:
    """``log_interval`` is in frames. By default, a run writes 100 logs."""
    recipe, owns_collector = host.recipe, collector is None
    if unknown := [name for name in kwargs if name not in _TRAINER_ARGUMENTS]:
        raise TypeError(
            f"trainer() takes no {unknown[0]!r}: the recipe's settings shape the updates. It takes "
            f"log_interval and the Trainer's {', '.join(_TRAINER_ARGUMENTS)}."
        )
    if log_interval is not None:
        require("log_interval", log_interval, COUNT)
    if any(kwargs.get(name) is not None for name in ("save_trainer_file", "checkpoint_rotation")):
        kwargs["checkpoint"] = Checkpoint() if kwargs.get("checkpoint") is None else kwargs["checkpoint"]
    if owns_collector:
        host.policy.on_new_collector()
        # A shield must learn a violation before the next action.
        frames = (host.steps_per_batch() if host.policy.shield is None else 1) * host.env.batch_size.numel()
        collector = Collector(
            host.env, host.policy, frames_per_batch=frames, auto_register_policy_transforms=True
        )
    elif collector.init_random_frames > 0 or getattr(collector, "replay_buffer", None) is not None:
        raise ValueError(
            "The recipe has its own warm-up and buffer, and must see every batch. Give the collector neither "
            "init_random_frames nor a replay_buffer."
        )
    # Its one "optimization step" is recipe.learn_from, which stores a batch and takes all due updates.
    trainer = Trainer(
        collector=collector,
        total_frames=total_frames,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=_PresentLoss(recipe),
        optimization_stepper=RecipeStepper(recipe),
        logger=logger,
        log_interval=0,
        auto_log_optim_steps=False,
        **kwargs,
    )
    trainer.collected_frames = recipe.progress.steps
    # A checkpoint may be loaded before training starts.
    trainer.register_op("setup", lambda: require_frames_left(recipe, trainer.total_frames))
    trainer.register_op(
        "post_steps_log", _Logs(host, log_interval or max(total_frames // _N_LOGS, 1), logger)
    )
    if not (isinstance(collector, Collector) and collector.policy is host.policy):  # it acts with a copy
        for moment in ("setup", "post_steps"):
            trainer.register_op(moment, send_weights, policy=host.policy, collector=collector)
    if owns_collector:
        trainer.register_op("setup", host.lend_env, is_lent=True)
        trainer.register_op("shutdown", host.lend_env, is_lent=False)
    trainer.register_op("shutdown", host.finish)
    return trainer


def send_weights(policy: Any, collector: Any) -> None:
    """Bring the collector's copies of ``policy`` up to date."""
    if isinstance(collector, RayCollector):  # through Ray itself, which needs no port for a sync scheme
        weights = TensorDict.from_module(policy).data.cpu()
        collector.map_fn("update_policy_weights_", [(weights,)] * collector.num_collectors)
    else:
        collector.update_policy_weights_(policy)
