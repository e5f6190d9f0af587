"""Options out of trained models."""

import os
from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from rl_plugins._util.observations import count_observations
from rl_plugins._util.spaces import mask_size
from rl_plugins.modules import Option
from rl_plugins.modules.options.option import Frozen, Head
from rl_plugins.recipes.constraints import Limit, constraints_of
from rl_plugins.sb3.common.algorithm import Algorithm
from rl_plugins.sb3.common.io.export import ExportedPolicy, find_normalizer, training_parts
from rl_plugins.sb3.common.io.statistics import normalization_statistics, normalized
from rl_plugins.sb3.common.io.tensor_spaces import env_action, model_observation

Normalizer = VecNormalize | str | os.PathLike[str] | None
_REDRAWN_STATE = {"member", "previous_option"}  # the greedy choice of these needs no history
_KEEPS_STATE = "An option acts on the observation alone, but this model keeps a memory or a belief."
_NEEDS_MASKS = (
    "This model learned under its environment's action masks, which an option is not given, so its greedy "
    "action could be a forbidden one. Train it with the mask in the observation and action_mask_key, or keep "
    "a PPO's or A2C's probabilities by option_from(model, deterministic=False). To take the greedy action "
    "among all, set model.use_masking = False first."
)


def option_from(
    model: BaseAlgorithm,
    termination: Callable[[Any], Any] | float = 0.1,
    initiation: Callable[[Any], Any] | None = None,
    *,
    name: str | None = None,
    deterministic: bool = True,
    vec_normalize: Normalizer = None,
) -> Option:
    """An ``Option`` whose policy is a frozen copy of any SB3 model's, with its normalization inside.

    ``termination``, ``initiation`` and ``name`` are those of ``Option``.

    Args:
        deterministic: False keeps the action probabilities of a PPO or A2C with discrete actions.
        vec_normalize: the environment's by default; it may be the path of a saved one.
    """
    policy: Any = model.policy
    if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in policy.modules()):
        raise TypeError(_KEEPS_STATE)
    if deterministic and (getattr(model, "_expects_masks", False) or "Maskable" in type(model).__name__):
        raise ValueError(_NEEDS_MASKS)
    if not deterministic:
        if constraints_of(model, Limit):
            raise ValueError(
                "The policy's own probabilities would bypass its shield. Pass deterministic=True."
            )
        is_discrete = isinstance(model.action_space, spaces.Discrete | spaces.MultiDiscrete)
        if not (is_discrete and hasattr(policy, "get_distribution")):
            raise ValueError("deterministic=False needs a policy with probabilities over discrete actions.")
        source = reading(model, _Probabilities(policy), vec_normalize)
    elif isinstance(model, Algorithm):
        source = Frozen(_FirstAction(model.export(find_normalizer(model, vec_normalize, "option_from()"))))
    else:
        source = reading(model, _StockAction(policy), vec_normalize)
    return Option(Head(source), termination, initiation, name=name)


def reading(model: Any, network: nn.Module, vec_normalize: Normalizer) -> nn.Module:
    """A frozen copy of one of ``model``'s networks, which takes the environment's own observations."""
    statistics = normalization_statistics(
        find_normalizer(model, vec_normalize, "this call"), model.observation_space
    )
    space = (getattr(model, "_original_spaces", None) or [model.observation_space])[0]
    return Frozen(_Reading(network, space, model.observation_space, statistics), training_parts(model))


class _Reading(nn.Module):
    def __init__(
        self, network: nn.Module, space: spaces.Space, wanted: spaces.Space, statistics: Any
    ) -> None:
        super().__init__()
        self.network, self.space, self.wanted, self.statistics = network, space, wanted, statistics

    def forward(self, observation: Any) -> Any:
        return self.network(
            normalized(model_observation(observation, self.space, self.wanted), self.statistics)
        )


class _StockAction(nn.Module):
    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: Any) -> Tensor:
        return env_action(
            self.policy._predict(observation, deterministic=True), self.policy, self.policy.action_space
        )


class _Probabilities(_StockAction):
    def forward(self, observation: Any) -> Tensor:
        found = self.policy.get_distribution(observation).distribution
        return torch.cat([part.probs for part in (found if isinstance(found, list) else [found])], -1)


class _FirstAction(nn.Module):
    """What one of this package's models would do if an episode started here."""

    def __init__(self, exported: ExportedPolicy) -> None:
        if not set(exported.state_names) <= _REDRAWN_STATE:
            raise TypeError(_KEEPS_STATE)
        super().__init__()
        self.exported: Any = exported

    def forward(self, observation: Any) -> Tensor:
        policy, n = self.exported, count_observations(observation)
        masks = torch.ones(n, mask_size(policy.env_spaces[1])) if policy.takes_masks else None
        return policy(observation, policy.initial_state(n), torch.ones(n, dtype=torch.bool), masks)[0]
