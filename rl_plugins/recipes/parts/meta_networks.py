"""The networks of PEARL and VariBAD, and their optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import nn
from torchrl.modules import MLP

from rl_plugins._migrations.state_dicts import upgrade_task_optimizer
from rl_plugins.modules import (
    BeliefEncoder,
    ContextFeatures,
    NormalizedActor,
    NormalizedCritics,
    RewardScale,
    StackedCritics,
    StepPredictor,
)
from rl_plugins.modules.features import GaussianHead, Head
from rl_plugins.recipes.base.networks import target_of

HIDDEN = (128, 128)


def make_networks(
    algorithm: Any,
    make_features: Callable[[], Any],
    action_space: spaces.Space,
    choices: Mapping[str, Any],
    encoder: Any = None,
    actor: nn.Module | None = None,
    critic: nn.Module | None = None,
) -> dict[str, Any]:
    """The weights by name, for either host. Each network that is not given gets features of its own.

    Args:
        algorithm: the recipe's class, which says what the encoder is.
    """
    is_dqn, net_arch, activation = choices["base"] == "dqn", choices["net_arch"], choices["activation_fn"]
    named_layers = net_arch if isinstance(net_arch, dict) else {}
    if is_dqn and (choices["n_critics"] != 2 or "pi" in named_layers or actor is not None):
        raise ValueError(
            "DQN has one critic and no actor, so n_critics, an actor and net_arch['pi'] would do nothing."
        )
    if (callable(choices["encoder"]) or encoder is not None) and "encoder" in named_layers:
        raise ValueError("Your encoder sets its own layers: net_arch['encoder'] would do nothing.")
    hidden = {"pi": HIDDEN, "qf": HIDDEN, "encoder": algorithm.encoder_layers}
    if unknown := sorted(set(named_layers) - set(hidden)):
        raise ValueError(f"net_arch takes {tuple(hidden)}, not {unknown}.")
    hidden |= named_layers if isinstance(net_arch, dict | None) else dict.fromkeys(hidden, net_arch)

    features, n_actions = make_features(), spaces.flatdim(action_space)
    is_discrete = isinstance(action_space, spaces.Discrete)
    if encoder is None:
        rows = algorithm.context_features(choices, features, n_actions if is_discrete else None)
        own = {name: choices[name] for name in algorithm.encoder_settings}
        encoder = algorithm.make_encoder(rows, features.size, n_actions, hidden["encoder"], activation, **own)
    else:
        encoder = algorithm.agent_class.checked_encoder(encoder)
    width = features.size + algorithm.agent_class.latent_size(encoder)

    def mlp(part: str, n_outputs: int) -> nn.Module:
        return MLP(width, n_outputs, num_cells=list(hidden[part]), activation_class=activation)

    if is_dqn:
        values = mlp("qf", n_actions)
    elif choices["base"] == "xqc":
        values = NormalizedCritics(
            width + n_actions, n_critics=choices["n_critics"], hidden=hidden["qf"], activation=activation
        )
        if actor is None:
            layers = NormalizedActor(width, n_actions, hidden=hidden["pi"], activation=activation)
            actor = Head(make_features(), layers)
    else:
        shape = (width, n_actions) if is_discrete else (width + n_actions, 1)
        values = StackedCritics(*shape, choices["n_critics"], hidden=hidden["qf"], activation=activation)
        if actor is None:
            head, n_outputs = (Head, n_actions) if is_discrete else (GaussianHead, 2 * n_actions)
            actor = head(make_features(), mlp("pi", n_outputs))
    critic = Head(make_features(), values) if critic is None else critic
    return {
        "encoder": encoder,
        "actor": actor,
        "critic": critic,
        "critic_target": target_of(critic),
        "log_alpha": nn.Parameter(torch.zeros(())),
        "reward_units": RewardScale(),
        "predictor": _predictor_for(encoder, n_actions),
    }


def make_optimizer(parts: Mapping[str, Any], kind: Any, **options: Any) -> torch.optim.Optimizer:
    """For what ``make_networks`` returns."""
    weights = {x: parts[x].parameters() for x in ("critic", "encoder", "actor") if parts[x] is not None}
    weights["ent_coef"] = [parts["log_alpha"]]
    if parts["predictor"] is not None:
        weights["predictor"] = parts["predictor"].parameters()
    optimizer = kind([{"params": params, "name": name} for name, params in weights.items()], **options)
    optimizer.register_load_state_dict_pre_hook(upgrade_task_optimizer)
    return optimizer


def _predictor_for(encoder: BeliefEncoder, n_actions: int) -> StepPredictor | None:
    """It predicts as much of a row as the belief can know of. Its weights take none of the run's draws."""
    if type(encoder.features).forward is not ContextFeatures.forward:
        return None  # its rows are laid out in a way of the user's own
    has_changes = len(encoder.features.in_keys) > 3
    size = (encoder.in_features - n_actions - 1) // (1 + has_changes)
    n_changes = size * (has_changes and getattr(encoder, "predicts", None) != "reward")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # so that a file without one always opens alike
        return StepPredictor(size + n_actions, n_changes, encoder.latent_dim)
