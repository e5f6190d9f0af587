"""Opening pickles that name a class or a function where it no longer is.

Models, buffers, policies and options are all read through ``Unpickler``. To move a module, a package or
anything in one, add it to ``MOVED``.
"""

import io
import pickle
from typing import Any

# From "module" or "module:name" to its new place. A package takes its modules along, and moves may chain.
MOVED = {
    "rl_plugins.modules.acting_rules": "rl_plugins.modules.values.acting_rules",
    "rl_plugins.modules.ensemble": "rl_plugins.modules.values.ensemble",
    "rl_plugins.modules.q_networks": "rl_plugins.modules.values.q_networks",
    "rl_plugins.modules.scales": "rl_plugins.modules.values.scales",
    "rl_plugins.modules.values.scales:InputScale": "rl_plugins.modules.units:ColumnScale",
    "rl_plugins.modules.bound_rules": "rl_plugins.modules.gp.bound_rules",
    "rl_plugins.modules.calibration": "rl_plugins.modules.gp.calibration",
    "rl_plugins.modules.inducing_points": "rl_plugins.modules.gp.inducing_points",
    "rl_plugins.modules.kernels": "rl_plugins.modules.gp.kernels",
    "rl_plugins.modules.linear_algebra": "rl_plugins.modules.gp.linear_algebra",
    "rl_plugins.modules.reward_gp": "rl_plugins.modules.gp.reward_gp",
    "rl_plugins.modules.reward_model": "rl_plugins.modules.gp.reward_model",
    "rl_plugins.modules.cost_model": "rl_plugins.modules.safety.cost_model",
    "rl_plugins.modules.safety_critic": "rl_plugins.modules.safety.critic",
    "rl_plugins.modules.shield": "rl_plugins.modules.safety.shield",
    "rl_plugins.modules.duration": "rl_plugins.modules.options.duration",
    "rl_plugins.modules.given_options": "rl_plugins.modules.options.given",
    "rl_plugins.modules.option": "rl_plugins.modules.options.option",
    "rl_plugins.modules.option_actor": "rl_plugins.modules.options.actor",
    "rl_plugins.modules.option_critic": "rl_plugins.modules.options.option_critic",
    "rl_plugins.modules.option_dqn": "rl_plugins.modules.options.option_dqn",
    "rl_plugins.modules.belief_encoder": "rl_plugins.modules.meta.belief_encoder",
    "rl_plugins.modules.context_encoders": "rl_plugins.modules.meta.context_encoders",
    "rl_plugins.modules.context_features": "rl_plugins.modules.meta.context_features",
    "rl_plugins.modules.factor_encoders": "rl_plugins.modules.meta.factor_encoders",
    "rl_plugins.modules.task_latent": "rl_plugins.modules.meta.task_latent",
    "rl_plugins.modules.trial_encoders": "rl_plugins.modules.meta.trial_encoders",
    "rl_plugins.sb3.common.checks": "rl_plugins.sb3.common.env.checks",
    "rl_plugins.sb3.common.masks": "rl_plugins.sb3.common.env.masks",
    "rl_plugins.sb3.common.normalization": "rl_plugins.sb3.common.env.normalization",
    "rl_plugins.sb3.common.spaces": "rl_plugins.sb3.common.env.spaces",
    "rl_plugins.sb3.common.stepping": "rl_plugins.sb3.common.env.stepping",
    "rl_plugins.sb3.common.replay": "rl_plugins.sb3.common.buffers.replay",
    "rl_plugins.sb3.common.replay_buffers": "rl_plugins.sb3.common.buffers.replay_buffers",
    "rl_plugins.sb3.common.rollout_buffers": "rl_plugins.sb3.common.buffers.rollout_buffers",
    "rl_plugins.sb3.common.sizes": "rl_plugins.sb3.common.buffers.sizes",
    "rl_plugins.sb3.common.drop_in": "rl_plugins.sb3.common.io.drop_in",
    "rl_plugins.sb3.common.export": "rl_plugins.sb3.common.io.export",
    "rl_plugins.sb3.common.files": "rl_plugins.sb3.common.io.files",
    "rl_plugins.sb3.common.statistics": "rl_plugins.sb3.common.io.statistics",
    "rl_plugins.sb3.common.tensor_spaces": "rl_plugins.sb3.common.io.tensor_spaces",
    "rl_plugins.sb3.options.taking": "rl_plugins.sb3.options.from_model",
    "rl_plugins.sb3._bridge": "rl_plugins.sb3.common.policy",
    "rl_plugins.sb3._replay_buffers": "rl_plugins.sb3.common.buffers.replay_buffers",
    "rl_plugins.sb3.common.export:ExportedPolicy": "rl_plugins.sb3.common.io.export:ExportedModel",
    "rl_plugins.sb3.dqn.networks": "rl_plugins.modules.values.q_layout",
    "rl_plugins.sb3.dqn.algorithm:_Exploration": "types:SimpleNamespace",
    "rl_plugins.sb3.dqn.costs:SafetyLog": "types:SimpleNamespace",
    "rl_plugins.sb3.dqn.head_training:HeadTraining": "types:SimpleNamespace",
    "rl_plugins.recipes.parts.head_training:HeadTraining": "types:SimpleNamespace",
    "rl_plugins.sb3.dqn.buffers": "rl_plugins.sb3.common.buffers.replay_buffers",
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
    "rl_plugins.sb3.varibad.policies:_BlindEncoder": "rl_plugins.modules.meta.trial_encoders:BlindEncoder",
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
