"""Keeping limits: how a shield learns from each step that is taken.

1. ``on_step`` stores the step with the action that was taken, and takes the updates that are due: many at
   first and after a violation, and later one for eight steps.
2. A batch holds the steps that are new, some that led to violations, and a uniform sample of the rest.
3. Each update shows how far the shield can be trusted, which moves its reserve.

``Shielding`` is that procedure. ``action_shielding.py`` follows it for an ``ActionShield``, and
``gp_shielding.py`` for a ``SafetyCritic``.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import gt
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey
from torch import Tensor, nn

from rl_plugins._util.batch import FlatBatch
from rl_plugins._util.tensors import observation_leaves
from rl_plugins.data.shield_steps import Columns, ShieldSteps
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.learner.gradients import prefer_fast_steps
from rl_plugins.learner.graph.cache import Mode
from rl_plugins.learner.safety import LEARNING_RATE, TAU
from rl_plugins.modules.safety.action_shield import Alarm
from rl_plugins.modules.safety.critic import updates_to_relearn
from rl_plugins.objectives.shield import ShieldLoss
from rl_plugins.recipes.base.networks import target_of
from rl_plugins.recipes.constraints import Limit
from rl_plugins.recipes.parts.costs import ViolationLog

_NEW_SHARE, _KEPT_SHARE = 1 / 4, 3 / 16  # of a batch, at most
_FIRST_STEPS = 32  # before the first update, unless a violation comes sooner
_EAGER_STEPS, _MOST_STEPS_PER_UPDATE = 4000, 8
_MOST_UNMEASURED = 1024
COSTS = ("next", "costs")
_GRAPHS = ("_learner", "_traced", "_shortcut")


class TakenStep(NamedTuple):
    """One step of every environment, as arrays. Observations are in the environment's own units.

    Attributes:
        action: what the environment was given, in the form in which the agent proposes actions.
        next_mask: the actions that are valid where the step led, if there are masks.
        alarm: what the shield said of the action, if that is known.
        episodes: a number for each step's episode, where several environments take turns in one place.
        deterministic: which steps did not explore, for the sake of a budget.
    """

    observation: Any
    action: np.ndarray
    reward: np.ndarray
    following: Any
    terminated: np.ndarray
    done: np.ndarray
    next_mask: np.ndarray | None = None
    alarm: Alarm | None = None
    episodes: list[int] | None = None
    deterministic: np.ndarray | None = None


class BatchRows(NamedTuple):
    """Where a batch has the steps that no update has seen yet, and where those that were drawn uniformly."""

    new: slice
    uniform: slice


class Shielding:
    """The ``steps`` that a shield learns from, its updates, and its ``log`` of violations.

    A variant says what judges actions, and gives that to ``trains``. One that trains nothing only counts.

    Attributes:
        shield: the module that a host runs after the agent. None if the agent keeps to safe actions itself.
    """

    shield: Any = None
    optimizer: Any = None
    batch_size = 128
    _learner: Learner | None = None
    _saved: tuple[str, ...] = ()
    _is_alone = _is_checked = False

    def __init__(
        self,
        limits: Sequence[Limit],
        observations: spaces.Space,
        actions: spaces.Space,
        mask_part: str | None,
        device: torch.device,
    ) -> None:
        self.keys, self.limits = [x.key for x in limits], np.array([x.limit for x in limits], np.float32)
        self.observation_space, self.action_space, self.device = observations, actions, device
        self.steps, self.log = ShieldSteps(), ViolationLog()
        self.mask_part, self.has_masks = mask_part, False
        self._n_actions = int(actions.n) if isinstance(actions, spaces.Discrete) else 0
        self.n_measured = self.n_judged = 0
        self.updates_due = 0.0

    def trains(self, networks: nn.Module, critic: nn.Module) -> None:
        """Give ``networks`` an ``optimizer``, and the ``critic`` among them a ``target``."""
        self.target, self._saved = target_of(critic), ("target", "optimizer", "steps")
        self.optimizer = prefer_fast_steps(torch.optim.Adam(networks.parameters(), LEARNING_RATE))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _GRAPHS}

    # What a variant defines

    def features(self, observation: Any) -> Any:
        """What to store of a batch of observations."""
        return observation

    def measure(self) -> None:
        """Bring any scales up to date with the steps that came after the first ``n_measured``."""

    def loss_inputs(self, steps: Columns) -> dict[NestedKey, Tensor]:
        """What the loss reads of some stored ``steps``. Their costs become margins."""
        raise NotImplementedError

    def make_loss(self) -> ShieldLoss:
        raise NotImplementedError

    def adapt_reserve(self, outputs: dict[str, Tensor], rows: BatchRows) -> None:
        """From the loss's ``outputs`` on a batch."""
        raise NotImplementedError

    def on_new_limits(self) -> None:
        """Runs once ``limits`` differ from those under which the steps were stored."""
        self.steps.keep(np.flatnonzero((self.steps.columns[COSTS][: len(self.steps)] > self.limits).any(-1)))

    # Learning

    def expect(self, is_alone: bool) -> None:
        """With ``is_alone``, nothing else edits the networks until the next call, so one check will do."""
        self._is_alone, self._is_checked = is_alone, False

    def on_step(self, step: TakenStep, costs: np.ndarray, mode: Mode) -> None:
        """``costs`` are ``[environments, limits]``."""
        violated = self.store(step, costs)
        self.log.note_violations(violated, step.done.tolist(), step.episodes)
        if step.alarm is not None:
            self.log.note_alarms(step.alarm)
        if not (n := self.steps.n_added) or (n < _FIRST_STEPS and not self.log.violations):
            return
        self.updates_due += len(violated) * min(max(_EAGER_STEPS / n, 1 / _MOST_STEPS_PER_UPDATE), 1)
        extra, is_settled = self.log.head_updates_due(violated), n >= _EAGER_STEPS * _MOST_STEPS_PER_UPDATE
        # A discrete critic is so small that updates in a row, which find it in the cache, are much faster.
        if is_settled and self._n_actions and not extra and n - self.n_judged < self.batch_size * _NEW_SHARE:
            return
        regular, self.updates_due = divmod(self.updates_due, 1)
        if n_updates := int(regular) + extra:
            self.train(n_updates, mode)

    def store(self, step: TakenStep, costs: np.ndarray) -> list[bool]:
        """Returns which of the steps broke a limit."""
        limits, space = self.limits.tolist(), self.observation_space
        violated = [any(map(gt, own, limits)) for own in costs.tolist()]
        if self.optimizer is None:
            return violated
        before = self.features(_arrays(step.observation, space))
        after = self.features(_arrays(step.following, space))
        columns: dict[Any, Any] = observation_leaves(before) | observation_leaves(after, "next")
        columns["action"] = step.action.reshape(len(violated), -1)
        columns[COSTS], columns["next", "terminated"] = costs, step.terminated
        if self._n_actions:
            mask, self.has_masks = step.next_mask, self.has_masks or step.next_mask is not None
            if self.mask_part is not None:
                mask = step.following[self.mask_part] != 0
            if mask is None:
                columns["next", "action_mask"] = _all_valid(len(costs), self._n_actions)
            else:  # a final state may allow no action
                columns["next", "action_mask"] = mask | ~mask.any(-1, keepdims=True)
        if not self.steps.columns:  # the first step sets the columns' dtypes
            columns["action"] = columns["action"].astype(np.float32)
            columns["next", "terminated"] = step.terminated.astype(bool)
        self.steps.add(columns, violated, step.done.tolist(), step.episodes)
        return violated

    def relearn(self, n_steps: int, mode: Mode) -> None:
        """Learn ``n_steps`` that the shield did not guard, and which so are not new to it."""
        self.n_judged = self.steps.n_added
        self._measure()
        self.train(updates_to_relearn(n_steps), mode)

    @torch.inference_mode(False)  # a user's own loop may have turned it on
    def train(self, n_updates: int, mode: Mode) -> None:
        steps, size = self.steps, self.batch_size
        if steps.n_added - self.n_measured >= min(self.n_measured / 8, _MOST_UNMEASURED):
            self._measure()
        if self._learner is None:
            loss = self.make_loss()
            self._learner = Learner(loss, self.optimizer, target_updater=TargetUpdate(loss, tau=TAU))
        self._learner.compile = mode
        for _ in range(n_updates):
            new = steps.rows_since(max(self.n_judged, steps.n_added - int(size * _NEW_SHARE)))
            self.n_judged, kept = steps.n_added, steps.draw_kept(int(size * _KEPT_SHARE))
            n_chosen = len(new) + len(kept)
            rows = np.concatenate([new, kept, np.random.randint(len(steps), size=size - n_chosen)])
            batch = self.loss_inputs(steps.at(rows) | {"led_to_violation": rows >= steps.capacity})
            outputs = self._learner.update(FlatBatch(batch, (size,))).outputs
            self.adapt_reserve(outputs, BatchRows(slice(len(new)), slice(n_chosen, None)))

    def _measure(self) -> None:
        self.measure()
        self.n_measured, self._is_checked = self.steps.n_added, False

    # Logs and files

    def logs(self) -> dict[str, float]:
        return self.log.violation_figures() | self.log.alarm_figures()

    def state_dict(self) -> dict[str, Any]:
        return {
            "limits": dict(zip(self.keys, self.limits.tolist(), strict=True)),
            "counts": [self.n_measured, self.n_judged, self.updates_due],
            "has_masks": self.has_masks,
            "log": self.log.as_dict(),
            **{name: getattr(self, name).state_dict() for name in self._saved},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The limits stay as they are, and may differ from the saved ones."""
        if list(state["limits"]) != self.keys:
            raise ValueError(
                f"The saved shield keeps limits on {list(state['limits'])}, and this one on {self.keys}. A "
                "limit's value can change, but not which costs have one, or their order."
            )
        self._restore(state)
        if list(state["limits"].values()) != self.limits.tolist() and len(self.steps):
            self.on_new_limits()

    def _restore(self, state: dict[str, Any]) -> None:
        for name in filter(state.__contains__, self._saved):  # one that only counted has saved none
            getattr(self, name).load_state_dict(state[name])
        self.n_measured, self.n_judged, self.updates_due = state["counts"]
        self.has_masks, self.log = state["has_masks"], ViolationLog.from_dict(state["log"])


@lru_cache(maxsize=4)
def _all_valid(n_steps: int, n_actions: int) -> np.ndarray:
    return np.broadcast_to(True, (n_steps, n_actions))


def _arrays(observation: Any, space: Any) -> Any:
    """A batch in the shapes and dtypes of ``space``, whatever a log or a wrapper made of those."""
    if isinstance(observation, dict):
        return {key: _arrays(observation[key], part) for key, part in space.items()}
    if observation.dtype is space.dtype and observation.shape[1:] == space.shape:
        return observation
    dtype = observation.dtype if space.dtype.kind != "f" and observation.dtype.kind == "f" else space.dtype
    return observation.reshape(-1, *space.shape).astype(dtype, copy=False)
