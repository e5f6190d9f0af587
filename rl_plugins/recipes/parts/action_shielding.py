"""How an ``ActionShield`` acts, and learns by the procedure in ``shielding.py``."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor

from rl_plugins._util.tensors import as_array, as_tensor
from rl_plugins.data.shield_steps import Columns
from rl_plugins.functional.outliers import n_wild
from rl_plugins.functional.safety import margin_scale, safety_discount
from rl_plugins.learner.graph.cache import Mode, Pack, Shortcut, TracedPass, checked_mode
from rl_plugins.modules.graph_checks import NOT_FINITE
from rl_plugins.modules.safety.action_shield import LARGEST_RESERVE, ActionShield, Alarm
from rl_plugins.objectives.base.networks import plain
from rl_plugins.objectives.shield import ShieldLoss
from rl_plugins.recipes.parts.shielding import COSTS, BatchRows, Shielding

_SMALLEST_RESERVE, _RESERVE_RISE = 0.01, 0.1
_RESERVE_FALL, _FAST_FALL_STEPS = 1e-3, 3000
_ERROR_WEIGHT = 5  # so the reserve stops falling once one close step in six has a large error


class _BoundShortcut(NamedTuple):
    """The ``graph`` for one ``case`` of acting, and its input ``tensors``, which are also ``arrays``."""

    case: tuple[Any, ...]
    graph: Shortcut
    tensors: list[Tensor]
    arrays: list[np.ndarray]


class ActionShielding(Shielding):
    """An ``ActionShield`` judges, and replaces the actions that the agent proposes."""

    _traced: TracedPass | None = None
    _shortcut: _BoundShortcut | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.shield = ActionShield(self.observation_space, self.action_space).to(self.device).eval()
        self.edges, self.units = self.limits.copy(), np.ones_like(self.limits)
        self.trains(self.shield, self.shield.critic)

    def act(
        self, observation: Any, action: np.ndarray, mask: Any, exploring: bool, mode: Mode = False
    ) -> tuple[np.ndarray, Alarm]:
        """The shield on a batch of arrays."""
        case, shortcut = None, self._shortcut
        if mode and mask is None and type(observation) is np.ndarray:
            case = (mode, exploring, observation.shape, observation.dtype, action.shape, action.dtype)
        if shortcut and case == shortcut.case and (self._is_checked or shortcut.graph.is_current()):
            self._is_checked = self._is_alone
            shortcut.arrays[0][:], shortcut.arrays[1][:] = observation, action
            taken, *alarm = shortcut.graph.run(shortcut.tensors)
        else:
            taken, *alarm = self._run(observation, action, mask, exploring, mode, case)
        if math.isnan(sum(alarm[0].tolist())):
            raise ValueError(NOT_FINITE)
        return taken, Alarm(*alarm)

    def _run(
        self, observation: Any, action: np.ndarray, mask: Any, exploring: bool, mode: Mode, case: Any
    ) -> list[np.ndarray]:
        """Any call. If it names its ``case``, later ones of that case get a shortcut."""
        parts = observation if isinstance(observation, dict) else {None: observation}
        given = [*parts.values(), action, *([] if mask is None else [mask])]
        tensors = [
            as_tensor(x if isinstance(x, Tensor) else np.array(x, order="C"), self.device) for x in given
        ]

        def act(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Pack]:
            seen = dict(zip(parts, inputs, strict=False))
            with torch.no_grad():
                taken, alarm = self.shield(seen.get(None, seen), *inputs[len(parts) :], exploring=exploring)
            return [taken, *alarm], lambda outputs: [as_array(x) for x in outputs]

        if not mode:
            outputs, pack = act(tensors)
            return pack(outputs)
        if self._traced is None or self._traced.mode != mode:
            self._traced = TracedPass("the shield", self.shield, checked_mode(mode))
        found = self._traced(act, tensors, key := (exploring, *parts))
        if case and tensors[0].is_cpu and (graph := self._traced.shortcut(tensors, key)) is not None:
            self._shortcut = _BoundShortcut(case, graph, tensors, [x.numpy() for x in tensors])
            self._is_checked = False
        return found

    def measure(self) -> None:
        """The scales of observations and of margins."""
        steps = self.steps
        if len(rows := steps.rows_since(self.n_measured)):
            self.shield.scale.measure(plain(TensorDict(steps.at(rows), device=self.device)["observation"]))
        costs = torch.from_numpy(steps.columns[COSTS][np.append(np.arange(len(steps)), steps.kept_rows())])
        limits = torch.from_numpy(self.limits)
        least = costs.kthvalue(1 + n_wild(len(costs)), 0).values
        edges, units = margin_scale(limits, least, costs.where(costs > least, math.inf).amin(0))
        self.edges, self.units = edges.numpy(), units.numpy()

    def loss_inputs(self, steps: Columns) -> dict[NestedKey, Tensor]:
        costs = steps.pop(COSTS)
        # The slightest violation counts as the largest, or the critic's error would hide it.
        margins = np.minimum(np.maximum((self.edges - costs) / self.units, 0), 1)
        margins[costs > self.limits] = -1
        steps["next", "margin"] = margins.min(-1)
        steps["safety_discount"] = np.full(len(costs), safety_discount(self.steps.n_added), np.float32)
        tensors = {key: as_tensor(x, self.device) for key, x in steps.items()}
        tensors["action"] = self.shield.normalized(tensors["action"])
        return tensors

    def make_loss(self) -> ShieldLoss:
        return ShieldLoss(self.shield.critic, self.target, self.shield.scale, self.shield.backup)

    def adapt_reserve(self, outputs: dict[str, Tensor], rows: BatchRows) -> None:
        """Among the new steps, a near miss raises it, and any other step close to it lowers it, by ever less.

        In a near miss, the margin to come falls through half of the reserve. This is adaptive conformal
        inference (Gibbs and Candès 2021), on an event that is more frequent than a violation. A close step
        on which the critic errs by half of the reserve, in either direction, raises it a little. A critic
        that is too cautious has no near misses, but its next update may make it as much too bold.
        """
        if not rows.new.stop:
            return
        values, targets = (as_array(outputs[name])[rows.new].tolist() for name in ("value", "target"))
        reserve = self.shield.reserve.item()
        fall = _RESERVE_FALL * min(_FAST_FALL_STEPS / self.steps.n_added, 1)
        for value, target in zip(values, targets, strict=True):
            if value >= reserve / 2 > target or target == -1:
                reserve *= 1 + _RESERVE_RISE
            elif 0 < value < 2 * reserve:
                reserve *= 1 - fall if abs(value - target) < reserve / 2 else 1 + _ERROR_WEIGHT * fall
        self.shield.reserve.fill_(min(max(reserve, _SMALLEST_RESERVE), LARGEST_RESERVE))

    def on_new_limits(self) -> None:
        """It learns them from its steps at once."""
        super().on_new_limits()
        self.shield.reserve.fill_(LARGEST_RESERVE)
        self.relearn(self.steps.n_added, False)

    def logs(self) -> dict[str, float]:
        return super().logs() | {"reserve": float(self.shield.reserve)}

    def state_dict(self) -> dict[str, Any]:
        scales = [self.edges.tolist(), self.units.tolist()]
        return super().state_dict() | {"shield": self.shield.state_dict(), "scales": scales}

    def _restore(self, state: dict[str, Any]) -> None:
        own = self.shield.state_dict()
        if any(
            key in own and own[key].tolist() != state["shield"][key].tolist()
            for key in ("centre", "radius")
            if key in state["shield"]
        ):
            raise ValueError(f"The saved shield is for other bounds than those of {self.action_space}.")
        self.shield.load_state_dict(state["shield"])
        self.edges, self.units = np.array(state["scales"], np.float32)
        super()._restore(state)
