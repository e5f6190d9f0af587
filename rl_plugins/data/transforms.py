"""Replay-buffer transforms for ensembles and n-step returns. They act when data is stored."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.envs import Transform

from rl_plugins._util.plain import plain_arguments
from rl_plugins.data.layout import DISCOUNT_KEY, FILLED_KEY, LENGTH_KEY, OBSERVED_KEY
from rl_plugins.data.padding import real_steps
from rl_plugins.functional import bootstrap_mask, n_step_window
from rl_plugins.functional.returns import discounted_sum, n_step_discount, trajectory_ends

STEPS_KEY = "steps"
GP_INPUT_KEY = "gp_input"
GP_OBSERVED_KEY = FILLED_KEY


class BootstrapMask(Transform):
    """Draws, once for each stored transition, which members train on it.

    ``copies`` must match the network's: all the heads of a member share its draw.
    """

    @plain_arguments
    def __init__(
        self, n_members: int, probability: float = 0.5, *, copies: int = 1, key: NestedKey = "bootstrap_mask"
    ) -> None:
        bootstrap_mask((0,), n_members, probability)  # rejects a bad probability now
        super().__init__()
        self.n_members, self.probability, self.copies, self.key = n_members, probability, copies, key

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        group = tensordict if isinstance(self.key, str) else tensordict[self.key[:-1]]
        return tensordict.set(
            self.key, bootstrap_mask(group.shape, self.n_members, self.probability, self.copies)
        )


class NStep(Transform):
    """Stores n-step transitions: a discounted reward, and the last step's ``next``, end flags included.

    Extend the buffer with consecutive batches in time order along their last dimension; the last
    ``n_steps - 1`` steps wait for the next batch, and are saved with the buffer. Batches of several
    environments need a storage with ``ndim=2``.

    Give the loss the same ``gamma``. This package's losses, and any loss under a ``Learner``, refuse another.

    ``step_keys`` that are present are also kept for every step of the window, under ``steps``.
    """

    @plain_arguments
    def __init__(
        self,
        n_steps: int,
        gamma: float,
        step_keys: Sequence[NestedKey] = (GP_INPUT_KEY, GP_OBSERVED_KEY),
    ) -> None:
        if n_steps < 1 or not 0 <= gamma <= 1:
            raise ValueError(f"Need n_steps ≥ 1 and gamma in [0, 1], got {n_steps} and {gamma}.")
        super().__init__()
        self.n_steps, self.gamma, self.step_keys = n_steps, gamma, tuple(step_keys)
        self._waiting: TensorDictBase | None = None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # Rows from an older saved buffer have a discount, and no length or a false one.
        if (discount := tensordict.get(DISCOUNT_KEY, None)) is None:
            return tensordict
        discount = discount.unsqueeze(-1)
        if 0 < self.gamma < 1:
            length = (
                discount.clamp(min=torch.finfo(discount.dtype).tiny).log() / math.log(self.gamma)
            ).round()
        else:  # every length gives the same discount
            length = tensordict.get(LENGTH_KEY, torch.ones_like(discount))
        return tensordict.set(LENGTH_KEY, length.long().clamp(min=1))

    def clear(self) -> None:
        """Drop the waiting steps, as after emptying the buffer."""
        self._waiting = None

    def get_extra_state(self) -> dict[str, Any]:
        waiting = self._waiting
        return {} if waiting is None else {"data": waiting.to_dict(), "shape": list(waiting.shape)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._waiting = TensorDict(state["data"], state["shape"]) if state else None

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase | None:
        if tensordict.ndim == 0:
            raise ValueError("NStep needs a time dimension: use extend(), not add().")
        parts = [tensordict] if self._waiting is None else [self._waiting, tensordict]
        data = TensorDict.cat([part.to(tensordict.device) for part in parts], -1)
        ready = max(data.shape[-1] - self.n_steps + 1, 0)
        self._waiting = data[..., ready:].clone()
        if ready == 0:
            return None
        window = torch.arange(ready).unsqueeze(-1) + torch.arange(self.n_steps)
        kept = data.select(("next", "reward"), ("next", "done"), *self.step_keys, strict=False)
        kept.names = None
        steps = kept[..., window]
        weights, length = n_step_window(self._ends(data)[..., window], self.gamma)
        last = torch.arange(ready, device=length.device) + length - 1

        stored = data[..., :ready].clone(False)
        stored["next"] = data["next"].gather(-1, last)
        stored["next", "reward"] = discounted_sum(steps["next", "reward"], weights)
        if (observed := data.get(("next", OBSERVED_KEY), None)) is not None:  # known if all its terms are
            known = observed.reshape(*data.shape, -1).bool()[..., window, :] | (weights == 0).unsqueeze(-1)
            stored["next", OBSERVED_KEY] = known.all(-2).view_as(stored["next", OBSERVED_KEY]).to(observed)
        stored[DISCOUNT_KEY] = n_step_discount(length, self.gamma)
        stored[LENGTH_KEY] = length.unsqueeze(-1)  # DistributionalDQNLoss needs the reward's shape
        if any(key in steps.keys(True) for key in self.step_keys):
            if STEPS_KEY in stored:
                raise ValueError(
                    f"NStep keeps each window under {STEPS_KEY!r}; rename the batch's own entry."
                )
            stored[STEPS_KEY] = TensorDict(steps.set("weight", weights).to_dict(), stored.shape)
        return stored

    @staticmethod
    def _ends(data: TensorDictBase) -> torch.Tensor:
        """Steps that the next one does not continue: episode ends, resets, and those beside padding."""
        done = data["next", "done"].reshape(data.shape)
        marks = (data.get(key, None) for key in (("collector", "traj_ids"), "is_init"))
        trajectory, is_init = (x if x is None else x.reshape(data.shape).to(done.device) for x in marks)
        is_padding = ~real_steps(data).to(done.device)
        is_init = is_padding if is_init is None else is_init.bool() | is_padding
        return trajectory_ends(done | is_padding, trajectory, is_init, -1)
