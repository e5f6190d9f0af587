"""Opening pickles that name a class or a function where it no longer is.

Models, buffers, policies and options are all read through ``Unpickler``. To move a module, a package or
anything in one, add it to ``MOVED``.
"""

import io
import pickle
from typing import Any

# From "module" or "module:name" to its new place. A package takes its modules along, and moves may chain.
MOVED = {
    "rl_plugins.sb3._bridge": "rl_plugins.sb3.common.policy",
    "rl_plugins.sb3._replay_buffers": "rl_plugins.sb3.common.replay_buffers",
    "rl_plugins.sb3.common.export:ExportedPolicy": "rl_plugins.sb3.common.export:ExportedModel",
    "rl_plugins.sb3.dqn.networks": "rl_plugins.modules.q_layout",
    "rl_plugins.sb3.dqn.algorithm:_Exploration": "types:SimpleNamespace",
    "rl_plugins.sb3.dqn.costs:SafetyLog": "types:SimpleNamespace",
    "rl_plugins.sb3.dqn.head_training": "rl_plugins.recipes.parts.head_training",
    "rl_plugins.sb3.dqn.buffers": "rl_plugins.sb3.common.replay_buffers",
    "rl_plugins.sb3.option_critic.collection:OptionCollection": (
        "rl_plugins.sb3.option_critic.base:OptionOnPolicy"
    ),
    "rl_plugins.sb3.options.holding:OptionPolicy": "rl_plugins.sb3.options.policy:OptionPolicy",
    "rl_plugins.sb3.meta.policy:_GaussianHead": "rl_plugins.modules.features:GaussianHead",
    "rl_plugins.sb3.meta.policy:_Head": "rl_plugins.modules.features:Head",
    "rl_plugins.sb3.options.features:_keep_linear_scale": (
        "rl_plugins._migrations.state_dicts:upgrade_image_features"
    ),
    "rl_plugins.sb3.pearl.policies:_GaussianHead": "rl_plugins.sb3.meta.policy:_GaussianHead",
    "rl_plugins.sb3.pearl.policies:_Head": "rl_plugins.sb3.meta.policy:_Head",
    "rl_plugins.sb3.varibad.policies:_BlindEncoder": "rl_plugins.modules.trial_encoders:BlindEncoder",
}


def present_name(module: str, name: str) -> tuple[str, str]:
    """Where ``name`` of ``module`` is today. The most specific entry of ``MOVED`` holds."""
    place = f"{module}:{name}"
    while moves := [old for old in MOVED if f"{place}.".startswith((f"{old}.", f"{old}:"))]:
        old = max(moves, key=len)
        place = MOVED[old] + place.removeprefix(old)
    module, _, name = place.partition(":")
    return module, name


class Unpickler(pickle.Unpickler):
    """With this, the module also serves as ``torch.load``'s ``pickle_module``."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_name(module, name))


def loads(content: bytes) -> Any:
    return Unpickler(io.BytesIO(content)).load()
