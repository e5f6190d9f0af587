"""A recipe's exported policy, which reads and writes values as its TorchRL environment does."""

import pickle
from copy import deepcopy
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_plugins._util.pickles import portable_pickle
from rl_plugins._util.spaces import mask_size
from rl_plugins.modules import Agent, Alarm
from rl_plugins.modules.graph_checks import NOT_FINITE, checked
from rl_plugins.modules.units import forget_readings
from rl_plugins.recipes.adapter.entries import Entries
from rl_plugins.recipes.export import EXAMPLE_BATCH, ExportedPolicy, repeated, training_networks


class ExportedRecipe(ExportedPolicy):
    """An observation of several entries is a dict, under the names of the recipe's ``observation_space``."""

    def __init__(self, recipe: Any, entries: Entries) -> None:
        super().__init__()
        schedules = [
            x for name, x in vars(recipe.settings).items() if callable(x) and "learning_rate" in name
        ]
        left_out = [*training_networks(recipe.networks), *schedules]
        self.recipe, self.entries = pickle.loads(portable_pickle((recipe.for_acting(), entries), left_out))
        self.networks, self.recipe.problem.device = self.recipe.networks.cpu(), torch.device("cpu")
        self.takes_masks, self.state_names = entries.mask_key is not None, tuple(self._agent().state_layout())
        self.shield = recipe.constraints and deepcopy(recipe.constraints.shield)
        forget_readings(self.cpu().requires_grad_(False).eval())

    def _agent(self, raw: Any = None) -> Agent:
        return self.recipe.agent()

    def _inputs(self, observation: Any, mask: Tensor | None) -> tuple[Any, Any, Tensor | None]:
        part, seen = self.entries.mask_part, self._agent_observation(observation)
        if part is not None:
            mask = seen[part].bool() if mask is None else mask & seen[part].bool()
        return seen, seen, mask

    def _agent_alarm(self, seen: Any, raw: Any, mask: Tensor | None, action: Tensor) -> Alarm:
        return self.recipe.agent_alarm(seen, raw, mask, action)

    def _env_action(self, action: Tensor) -> Tensor:
        return self.entries.env_action(action, action.shape[:1])

    def _agent_observation(self, observation: Any) -> Any:
        entries, (padded, mask) = self.entries, self.recipe.needs().padding
        given = observation if entries.is_dict else dict.fromkeys(entries.parts, observation)
        parts = {}
        for name, entry in entries.parts.items():
            if given[name].shape[1:] != entry.shape:
                raise ValueError(
                    f"Expected a batch of {entry.key!r}, each of the shape {entry.shape}; got "
                    f"{tuple(given[name].shape)}."
                )
            parts[name] = part = entry.decode(given[name], given[name].shape[:1])
            if part.is_floating_point():
                is_padding = ~given[mask].bool().unsqueeze(-1) if name == padded else False
                parts[name] = checked(part, part.isfinite() | is_padding, NOT_FINITE)
        return parts if entries.is_dict else next(iter(parts.values()))

    def _agent_action(self, action: Tensor) -> Tensor:
        return self.entries.from_env_action(action, action.shape[:1])

    def _example_observation(self, given: Any) -> Any:
        entries, parts = self.entries, {}
        for name, entry in entries.parts.items():
            if given is None:
                part = torch.zeros(entry.shape, dtype=entry.dtype)
            elif isinstance(given, TensorDictBase):
                part = given[entry.key]
            else:
                part = given[name] if entries.is_dict else given
            parts[name] = repeated(part, entry.shape)
        return parts if entries.is_dict else next(iter(parts.values()))

    def _example_action(self) -> Tensor:
        return torch.zeros(EXAMPLE_BATCH, *self.entries.action.shape, dtype=self.entries.action.dtype)

    def _mask_size(self) -> int:
        return mask_size(self.entries.action.space)
