"""The part of the procedure that all algorithms share: from settings and a batch to one gradient update."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from rl_plugins._util.batch import Batch, as_tensordict
from rl_plugins._util.spaces import module_name
from rl_plugins.learner import Learner, TargetUpdate, UpdateResult
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.modules import Agent, Alarm
from rl_plugins.recipes.adapter.export import ExportedRecipe
from rl_plugins.recipes.adapter.host import Host
from rl_plugins.recipes.base import settings as base
from rl_plugins.recipes.base.run import Needs, Problem, Progress
from rl_plugins.recipes.constraints import Limit, constraints_of
from rl_plugins.recipes.export import ExportedPolicy
from rl_plugins.recipes.offline.checking import Steps
from rl_plugins.recipes.offline.updates import LOG_INTERVAL, PESSIMISM, OfflinePlan
from rl_plugins.recipes.parts.constraints import Constraints, Infos, require_shield_for
from rl_plugins.recipes.parts.shielding import TakenStep
from rl_plugins.recipes.parts.units import Units

if TYPE_CHECKING:
    from torchrl.envs import EnvBase
    from torchrl.trainers import Trainer

_LOSS_SMOOTHING = 0.01
_WRAP_FOR_A_LIMIT = "For a Limit, wrap the environment in rl_plugins.recipes.ShieldedEnv."


@dataclass
class State:
    """What a recipe carries from one update to the next, as plain data. Either host saves it."""

    running_loss: float | None = None
    has_default_rate: bool = False
    has_default_gamma: bool = False


class Recipe:
    """An algorithm's settings and training procedure. Given a TorchRL environment, it trains there.

    Args:
        env: a TorchRL environment, single or batched.
        seed: seeds torch, NumPy and the environment.
        total_frames: the length of training, which schedules need. ``trainer`` sets it too.
        networks: modules of your own, by the names that ``build_networks`` takes.
        policy_kwargs: the other arguments of ``build_networks``, such as ``net_arch``.
        observation_keys: the entries that the networks read. By default, all that the environment observes.
        device: where the networks train. By default, the environment's device or the CPU.
        **settings: the fields of the recipe's ``Settings``.

    Attributes:
        settings: they can be assigned during training. Under SB3, the model is this object.
        networks: the weights, targets included, and the ``optimizer``. Under SB3, the policy has them.
        constraints: the part that keeps the settings' ``constraints``, or None.
    """

    Settings: ClassVar[type[base.Settings]] = base.Settings
    State: ClassVar[type[Any]] = State
    host_class: ClassVar[type[Host]] = Host
    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = ()
    squashes_actions: ClassVar[bool] = False  # whether the agent's Box actions lie in [-1, 1]
    acting_settings: ClassVar[tuple[str, ...]] = ()  # numbers whose changes must reach a collector's workers
    acting_state: ClassVar[tuple[str, ...]] = ()  # the numbers in ``state`` that acting reads
    takes_constraints: ClassVar[bool] = True  # if its settings have them

    settings: Any
    networks: Any
    constraints: Constraints | None = None
    last_update: UpdateResult | None = None
    last_batch: Batch | None = None

    def __init__(
        self,
        env: EnvBase,
        *,
        seed: int | None = None,
        total_frames: int | None = None,
        networks: Mapping[str, nn.Module] | None = None,
        policy_kwargs: Mapping[str, Any] | None = None,
        observation_keys: Sequence[NestedKey] | None = None,
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> None:
        chosen = self.Settings(**settings)
        self.host = self.host_class(env, self, chosen, observation_keys, device, seed, total_frames)
        self._attach(chosen, None, self.host.problem, Progress(), {}, self.host.replay)
        self.check_settings()
        self.host.check_sizes()
        self.networks = self.build_networks(**(policy_kwargs or {}), **(networks or {}))
        self.networks.to(self.problem.device).set_training_mode(False)
        self.constraints = self.build_constraints(seed)
        chosen.make_live()
        self.on_training_start()
        self.host.start()

    @classmethod
    def for_host(
        cls,
        settings: Any,
        networks: Any,
        problem: Problem,
        progress: Progress,
        state: dict[str, Any],
        replay: Callable[[], Any],
    ) -> Self:
        """The recipe on another host's objects. It keeps its ``State`` in the dict ``state``."""
        recipe = cls.__new__(cls)
        recipe._attach(settings, networks, problem, progress, state, replay)
        return recipe

    def _attach(
        self,
        settings: Any,
        networks: Any,
        problem: Problem,
        progress: Progress,
        state: dict[str, Any],
        replay: Callable[[], Any],
    ) -> None:
        self.settings, self.networks, self.problem, self.progress = settings, networks, problem, progress
        self.state, self._find_replay = self.State(), replay
        state.update(vars(self.state) | state)
        self.state.__dict__ = state
        self.state.has_default_rate |= isinstance(settings.learning_rate, base.Default)
        self.state.has_default_gamma |= isinstance(settings.gamma, base.Default)
        self._learner: Any = None
        self._built_from: Sequence[Any] = ()
        self._written: dict[str, float] = {}

    def for_acting(self) -> Self:
        """A copy that can act but not train, and so is small enough to send to a worker."""
        acting = copy(self)
        training = ("_find_replay", "_learner", "_built_from", "last_update", "last_batch", "constraints")
        for name in ("host", *training):
            vars(acting).pop(name, None)
        return acting

    # What an algorithm defines

    def check_settings(self) -> None:
        """Raise if the settings do not suit each other, or the problem."""

    def build_networks(self) -> nn.Module:
        """The networks and their optimizer, for TorchRL."""
        raise NotImplementedError

    def needs(self) -> Needs:
        """What the recipe reads of a step, beside the transition."""
        has_limit = bool(constraints_of(self.settings, Limit))
        return Needs(keeps_finals=has_limit, info_keys=self.cost_keys(self.settings))

    @classmethod
    def cost_keys(cls, settings: Any) -> tuple[str, ...]:
        """The entries of a step's info that are costs."""
        return tuple(dict.fromkeys(x.key for x in constraints_of(settings)))

    def response_steps(self) -> int:
        """About how many steps the policy takes to follow a change of the rewards."""
        raise NotImplementedError

    def on_training_start(self) -> None:
        """Runs before the host collects anything."""

    def agent(self) -> Agent:
        """How to act now."""
        return self.networks.agent

    def exploration_schedule(self) -> Callable[[float], float] | None:
        """ε as a function of the share of training that remains. Its value is ``progress.epsilon``."""
        return None

    def is_warming_up(self) -> bool:
        """Whether the host takes uniformly random actions in place of the agent's."""
        return False

    def random_share(self) -> float | None:
        """The chance of a uniformly random action after the warm-up, or None if the agent explores itself."""
        return None

    def reward_unit(self) -> Tensor | None:
        """What the loss's rewards are divided by, if anything. The networks' values are in this unit."""
        return None

    def value_layers(self) -> Sequence[nn.Module]:
        """The last layers of networks whose values are in units of the typical reward, targets included."""
        return ()

    def loss_parts(self) -> dict[str, Any]:
        """The modules and choices that ``make_loss`` takes. If one is replaced, the loss is made anew."""
        raise NotImplementedError

    def make_loss(self, *args: Any, **parts: Any) -> LossModule:
        """The loss, from ``loss_parts`` alone."""
        raise NotImplementedError

    def loss_methods(self) -> dict[str, Callable[..., Any]]:
        """Methods of the recipe for the loss to call, by the names of its attributes."""
        return {}

    def loss_coefficients(self) -> dict[str, float]:
        """The present value of the loss's buffers, by their paths in it."""
        return {"value_estimator.gamma": self.discount}

    def loss_weights(self) -> dict[str, float] | None:
        """The weights of the loss's terms in the next update, if the recipe sets them."""
        return None

    def target_schedule(self) -> tuple[float, int] | None:
        """τ and the interval in updates, if the targets move with the updates."""
        return None

    def learning_rates(self, rate: float) -> dict[str, float]:
        """The rates of those parameter groups, by name, that do not take the scheduled ``rate``."""
        return {}

    def compile_mode(self) -> Mode:
        """How updates run."""
        return self.settings.compile

    def logs(self) -> dict[str, Any]:
        """The figures to log. It runs only when logs are written."""
        kept = {} if self.constraints is None else self.constraints.logs()
        if self.last_update is None:
            return kept
        figures = {**self.last_update.diagnostics(), "loss_running_mean": self.state.running_loss}
        return in_group("train", figures) | kept

    # Constraints

    def build_constraints(self, seed: int | None) -> Constraints | None:
        """The part for ``constraints``. Its shield takes actions as the agent gives them."""
        if not (constraints := constraints_of(self.settings)):
            return None
        if not self.takes_constraints:
            raise ValueError(f"{type(self).__name__} takes no constraints. {_WRAP_FOR_A_LIMIT}")
        part = getattr(self.settings, "action_mask_key", None)
        return Constraints(constraints, self.problem, self.squashes_actions, part and module_name(part), seed)

    def keep_constraints(self, step: TakenStep, infos: Infos) -> None:
        """With ``constraints``, the host calls this after each step, before it stores that."""
        part: Any = self.constraints
        part.on_step(step, infos, self.settings.compile, self.response_steps() if part.prices else 0)

    def learn_constraints(self, steps: Steps) -> None:
        """The host calls this with a dataset that it has stored."""
        if self.constraints is not None:
            self.constraints.learn_dataset(steps, self.settings.compile)

    def agent_alarm(self, observation: Any, raw: Any, mask: Tensor | None, action: Tensor) -> Alarm:
        """The alarm for ``action``, from a shield inside the agent. ``raw`` is before normalizing."""
        takes_limit = self.takes_constraints and "constraints" in self.Settings.rules()
        remedy = "Give the algorithm constraints=[Limit(...)]." if takes_limit else _WRAP_FOR_A_LIMIT
        raise ValueError(f"Only a shield raises alarms. {remedy}")

    # One update

    @property
    def replay(self) -> Any:
        """The host's replay buffer or rollout."""
        return self._find_replay()

    @property
    def discount(self) -> float:
        """γ as it stands now."""
        return self.settings.gamma

    @property
    def units(self) -> Units:
        """Estimates the scales of observations and rewards. DQN, SAC, PPO and A2C have no scales."""
        return Units(self.networks, self.discount, self.value_layers)

    @property
    def learner(self) -> Learner:
        """The learner, on the present networks, optimizer and settings."""
        parts, targets, optimizer = self.loss_parts(), self.target_schedule(), self.networks.optimizer
        built_from, methods = [optimizer, *parts.values()], self.loss_methods()
        if methods:  # they may read any setting, whose value a graph would keep
            built_from += [getattr(self.settings, name) for name in self.Settings.rules()]
        if self._learner is None or not all(map(is_, built_from, self._built_from)):
            loss = self.make_loss(**parts)
            vars(loss).update(methods)
            self._make_learner(loss, optimizer, targets)
            self._built_from = built_from
        learner, settings = self._learner, self.settings
        for path, value in self.loss_coefficients().items():
            if self._written.get(path) != value:
                attrgetter(path)(learner.loss).detach().fill_(value)
                self._written[path] = value
        if targets is not None:
            learner.target_updater.tau, learner.target_updater.interval = targets
        learner.compile = self.compile_mode()
        if learner.clipping != (limits := (settings.max_grad_norm, settings.max_grad_value)):
            learner.set_clipping(*limits)
        return learner

    def _make_learner(self, loss: LossModule, optimizer: Any, targets: tuple[float, int] | None) -> None:
        updater = None
        if targets is not None:
            updater = TargetUpdate(loss)
            updater.counter = self.progress.updates % targets[1]  # it counts updates from before a load too
        learner = Learner(loss, optimizer, target_updater=updater)
        if self._learner is not None:
            learner.n_updates = self._learner.n_updates
        self._learner, self._written = learner, {}

    def set_learning_rates(self, rate: float) -> float:
        """Give the optimizer the scheduled ``rate`` before an ``update``. Returns the rate that it took."""
        own = self.learning_rates(rate)
        for group in self.networks.optimizer.param_groups:
            group["lr"] = own.get(group.get("name"), rate)
        return rate

    def updating(self, reads_results: bool = False) -> Updating:
        """A context for several updates, each of which is a call of what it gives.

        Args:
            reads_results: whether an update needs the result of the one before. If not, a GPU may run behind.
        """
        return Updating(self, reads_results or self.problem.device.type != "cuda")

    # Under TorchRL

    @property
    def policy(self) -> nn.Module:
        """The policy for a collector, which needs ``auto_register_policy_transforms=True``."""
        return self.host.policy

    @property
    def loss(self) -> LossModule:
        """The loss that is being trained."""
        return self.learner.loss

    @property
    def buffer(self) -> Any:
        """The replay buffer that ``learn_from`` fills."""
        return self.host.buffer

    def learn_from(self, batch: TensorDictBase) -> None:
        """Store a collector's batch, ``[*environments, time]``, and take the updates that are due."""
        self.host.learn_from(batch)

    def trainer(
        self, total_frames: int | None = None, collector: Any = None, logger: Any = None, **kwargs: Any
    ) -> Trainer:
        """A ``torchrl.trainers.Trainer``, ready to ``train()``.

        Args:
            total_frames: the length of training, with any frames that the recipe has had already.
            collector: one that runs ``self.policy``. By default, one on the recipe's environment.
            **kwargs: for the ``Trainer``, such as ``save_trainer_file`` and ``log_interval``.
        """
        return self.host.trainer(total_frames, collector, logger, **kwargs)

    def evaluate(self, env: EnvBase, n_episodes: int = 10) -> np.ndarray:
        """Each episode's return, as a NumPy array, acting deterministically."""
        self.host.prepare_evaluation(env)
        return self.host.evaluate(env, n_episodes)

    def learn_offline(
        self,
        data: Any,
        gradient_steps: int,
        *,
        pessimism: float = PESSIMISM,
        logger: Any = None,
        log_interval: int | None = LOG_INTERVAL,
        progress_bar: bool = False,
    ) -> Self:
        """Add a dataset to the replay buffer, take ``gradient_steps`` updates, and return the recipe.

        It is for the DQN family, SAC and XQC. Schedules run from start to end over these updates.

        Args:
            data: a TensorDict with the environment's entries, the folder of a recording or a Minari dataset;
                or None to train on what the buffer holds. If any of it is malformed, none is stored.
            pessimism: how strongly to keep to the actions that the dataset took. It biases the values.
            logger: one of TorchRL's. It gets the figures every ``log_interval`` updates.
        """
        self.host.learn_offline(
            data, OfflinePlan(gradient_steps, pessimism, log_interval, progress_bar), logger
        )
        return self

    def export(self) -> ExportedPolicy:
        """The deterministic policy as a module of its own. The environment's transforms stay outside."""
        return ExportedRecipe(self, self.host.entries)

    def state_dict(self) -> dict[str, Any]:
        """The networks, optimizer, buffer and counters, as tensors and plain data."""
        return {
            "networks": self.networks.state_dict(),
            "optimizer": self.networks.optimizer.state_dict(),
            "progress": dict(vars(self.progress)),
            "state": deepcopy(vars(self.state)),
            "host": self.host.state_dict(),
            "constraints": self.constraints and self.constraints.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a ``state_dict`` into a recipe that was built in the same way."""
        require_shield_for(saved := state_dict.get("constraints"), self.constraints)
        if self.constraints is not None:
            self.constraints.load_state_dict(saved or {})
        self.networks.load_state_dict(state_dict["networks"])
        self.networks.optimizer.load_state_dict(state_dict["optimizer"])
        vars(self.progress).update(state_dict["progress"])
        vars(self.state).update(deepcopy(state_dict["state"]))
        self.host.load_state_dict(state_dict["host"])
        if (targets := self.target_schedule()) is not None:
            self.learner.target_updater.counter = self.progress.updates % targets[1]  # type: ignore[union-attr]


class Updating:
    """Takes updates, and keeps their count and their running loss."""

    def __init__(self, recipe: Recipe, waits: bool) -> None:
        self.recipe, self.waits = recipe, waits

    def __enter__(self) -> Self:
        self.recipe.networks.set_training_mode(True)
        self.learner = self.recipe.learner
        return self

    def __call__(self, batch: Batch) -> UpdateResult:
        recipe, learner = self.recipe, self.learner
        if (weights := recipe.loss_weights()) is not None:
            learner.set_loss_weights(weights)
        if "update" in vars(learner):  # a user's wrapper takes a TensorDict, and nothing else
            self.waits, result = True, learner.update(batch := as_tensordict(batch))
        else:
            result = learner.update(batch, wait=self.waits)
        recipe.last_update, recipe.last_batch = result, batch
        recipe.progress.updates += 1
        if self.waits:
            self._note(result.loss)
        return result

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        for loss in () if self.waits or error_type else self.learner.wait():
            self._note(loss)

    def _note(self, loss: float) -> None:
        state = self.recipe.state
        previous = loss if state.running_loss is None else state.running_loss
        state.running_loss = previous + _LOSS_SMOOTHING * (loss - previous)


def in_group(group: str, figures: Mapping[str, Any]) -> dict[str, Any]:
    """``figures`` under their names in the logs."""
    return {f"{group}/{name}": value for name, value in figures.items()}
