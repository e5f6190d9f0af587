"""Evaluating a model whose environment has ``action_masks()``."""

from typing import Any

from stable_baselines3.common.callbacks import EvalCallback


class MaskedEvalCallback(EvalCallback):
    """SB3's ``EvalCallback``, under the masks of its environment's ``action_masks()``, if it has that."""

    model: Any

    def _on_step(self) -> bool:
        with self.model.masks_from(self.eval_env):
            return super()._on_step()
