"""A recipe's way of acting, as a policy for TorchRL's collectors."""

import math
import os
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import TensorDictPrimer

from rl_plugins.functional import random_choice
from rl_plugins.modules import Alarm, Decision
from rl_plugins.modules.agents.adapter import StatePrimer, is_exploring, read_carried
from rl_plugins.recipes.adapter.entries import AGENT_ACTION, Entries
from rl_plugins.recipes.parts.prices import is_deterministic_turn

PROPOSED_ACTION, ALARM = "proposed_action", "shield_alarm"
DRAWN_ACTION, IS_DETERMINISTIC = "drawn_action", "is_deterministic"
EPISODE = ("collector", "traj_ids")
_ALARM_KEYS = [(ALARM, name) for name in Alarm._fields]


class RecipePolicy(TensorDictModuleBase):
    """Acts as ``recipe.agent()`` does, with the recipe's warm-up and its random actions.

    All that changes in training is a parameter or a buffer, so a collector's weight update carries it to
    any worker: the networks, any shield, the progress, and the recipe's ``acting_settings`` and state.
    With a shield, it also writes ``proposed_action``, in the agent's units, and a ``shield_alarm``.
    With a budget, some of a collector's episodes do not explore. It marks their steps as
    ``is_deterministic``, and keeps what it would have explored as ``drawn_action``.
    """

    def __init__(self, recipe: Any, entries: Entries) -> None:
        super().__init__()
        self.recipe, self.entries, self.networks = recipe, entries, recipe.networks
        self.shield = recipe.constraints and recipe.constraints.shield
        self.steps, self.schedules = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.zeros(2))
        self.numbers = nn.Buffer(torch.zeros(len(self._shared()), dtype=torch.float64))
        self.has_budget = bool(recipe.constraints and recipe.constraints.prices)
        if self.has_budget:
            self.tests_deterministic = nn.Buffer(torch.tensor(False))
            self.earlier_episodes = nn.Buffer(torch.tensor(0))
        self.process: int | None = os.getpid()
        agent = recipe.agent()
        self.state_keys, self.column_keys = list(agent.state_layout()), list(agent.column_keys)
        self.in_keys = [*entries.in_keys, *self.state_keys, *["is_init"] * bool(self.state_keys)]
        self.out_keys = [
            entries.action.key,
            *[AGENT_ACTION] * (entries.bounds is not None),
            *(key for key in self.column_keys if key not in self.state_keys),
            *(("next", key) for key in self.state_keys),
            *(() if self.shield is None else (PROPOSED_ACTION, *_ALARM_KEYS)),
            *(DRAWN_ACTION, IS_DETERMINISTIC) * self.has_budget,
        ]
        self.publish_progress()

    def publish_progress(self) -> None:
        """Write the recipe's progress where copies of this policy will find it."""
        progress = self.recipe.progress
        self.steps.fill_(progress.steps)
        self.schedules.copy_(torch.tensor([progress.remaining, progress.epsilon]))
        if self.has_budget:
            self.tests_deterministic.fill_(self.recipe.constraints.prices.tests_deterministic)
        for i, (owner, name) in enumerate(self._shared()):
            self.numbers[i] = math.nan if (value := getattr(owner, name)) is None else value

    def _shared(self) -> list[tuple[Any, str]]:
        """The owner and the name of each of ``numbers``."""
        recipe = self.recipe
        settings = [(recipe.settings, name) for name in recipe.acting_settings]
        return settings + [(recipe.state, name) for name in recipe.acting_state]

    def on_new_collector(self) -> None:
        """It abandons the episodes under way, and numbers its own from 0."""
        if self.has_budget:
            self.recipe.constraints.prices.cut()
            self.earlier_episodes.fill_(self.recipe.constraints.prices.n_begun)

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets a recipe that can only act: one without the environment, the buffer or the learner."""
        return {**super().__getstate__(), "recipe": self.recipe.for_acting(), "process": None}

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """This is where a trainer's checkpoint first meets the networks."""
        try:
            return super().load_state_dict(*args, **kwargs)
        except RuntimeError as error:
            fixed = [name for name, rule in self.recipe.Settings.rules().items() if rule.fixed]
            raise RuntimeError(
                "The saved weights are of other networks. A checkpoint holds no settings, so build the "
                f"recipe as before, with the same {', '.join(['policy_kwargs', *fixed])}. {error}"
            ) from error

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        n, shape = tensordict.shape.numel(), tensordict.shape
        state = tuple(_rows(read_carried(tensordict, key), shape) for key in self.state_keys)
        is_first = (
            read_carried(tensordict, "is_init").reshape(n) if state else torch.zeros(n, dtype=torch.bool)
        )
        state, columns = self.act(tensordict, state, is_first, not is_exploring())
        for key, value in columns.items():
            if key not in self.state_keys:
                tensordict.set(key, value.reshape((*shape, *value.shape[1:])))
        for key, part in zip(self.state_keys, state, strict=True):
            tensordict.set(("next", key), part.reshape((*shape, *part.shape[1:])).clone())
        return tensordict

    def act(
        self, data: TensorDictBase, state: tuple[Tensor, ...], is_first: Tensor, deterministic: bool
    ) -> tuple[tuple[Tensor, ...], dict[Any, Tensor]]:
        """Write the action into ``data``. Returns the next state and the columns, in one batch dimension."""
        if self.process != os.getpid():  # a copy, made by pickling or by a fork
            progress = self.recipe.progress
            progress.steps, (progress.remaining, progress.epsilon) = int(self.steps), self.schedules.tolist()
            for (owner, name), value in zip(self._shared(), self.numbers.tolist(), strict=True):
                vars(owner)[name] = None if math.isnan(value) else value
        self.networks.set_training_mode(False)
        device, home = self.steps.device, data[self.in_keys[0]].device
        observation, mask = (
            _each(lambda x: _rows(x, data.shape).to(device), given)
            for given in (self.entries.observation(data), self.entries.mask(data))
        )
        _each(_require_finite, observation, self.recipe.needs().padding[0])
        state = tuple(part.to(device) for part in state)
        given = (observation, state, is_first.to(device))
        action, state, columns = self.decide(*given, deterministic, mask)
        if self.has_budget:
            rows = torch.zeros(len(action), dtype=torch.bool, device=device)
            if self.tests_deterministic and (episodes := data.get(EPISODE, None)) is not None:
                rows = is_deterministic_turn(self.earlier_episodes + episodes.reshape(-1).to(device))
            columns = columns | {DRAWN_ACTION: action, IS_DETERMINISTIC: rows}
            if rows.any() and not deterministic:
                best = self.decide(*given, True, mask).action
                action = torch.where(rows.reshape(-1, *[1] * (action.ndim - 1)), best, action)
        if self.shield is not None:
            taken, alarm = self.shield(observation, action, mask, not deterministic)
            said: Any = dict(zip(_ALARM_KEYS, alarm, strict=True))
            action, columns = taken, columns | said | {PROPOSED_ACTION: action}
        self.entries.write_action(data, action.reshape((*data.shape, *action.shape[1:])).to(home))
        return tuple(part.to(home) for part in state), {key: x.to(home) for key, x in columns.items()}

    def decide(
        self, observation: Any, state: Any, is_first: Tensor, deterministic: bool, mask: Any
    ) -> Decision:
        """The agent's decision, on tensors with one batch dimension, or a random action where that is due."""
        recipe = self.recipe
        decision = recipe.agent().act(observation, state, is_first, deterministic, mask)
        if deterministic or not (share := 1.0 if recipe.is_warming_up() else recipe.random_share()):
            return decision
        action, space = decision.action, recipe.problem.action_space
        if isinstance(space, spaces.Box):
            other = 2 * torch.rand_like(action) - 1
        else:
            other = random_choice(
                action.new_ones(len(action), int(space.n), dtype=torch.bool) if mask is None else mask
            )
        explores = torch.rand(len(action), *[1] * (action.ndim - 1), device=action.device) < share
        return decision._replace(action=torch.where(explores, other, action))


class StatefulRecipePolicy(RecipePolicy):
    """For an agent with a state, which travels in the TensorDict."""

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that makes an environment carry the agent's state."""
        return StatePrimer(self.recipe.agent(), self.state_keys)


def _rows(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor.reshape(shape.numel(), *tensor.shape[len(shape) :])


def _each(function: Any, value: Any, but: str | None = None) -> Any:
    if isinstance(value, dict):
        return {key: function(part) for key, part in value.items() if key != but}
    return None if value is None else function(value)


def _require_finite(part: Tensor) -> None:
    if part.is_floating_point() and not part.isfinite().all():
        raise ValueError(f"The policy needs a finite observation, but got {part[~part.isfinite()][0]}.")
