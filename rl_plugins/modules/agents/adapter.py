"""An agent as a TorchRL policy."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
)
from torchrl.envs import ExplorationType, TensorDictPrimer, exploration_type

from rl_plugins.functional.acting import valid_actions
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules.agents.protocol import Agent


def is_exploring() -> bool:
    """Whether to act at random, by the same rule as TorchRL's ``EGreedyModule``."""
    return exploration_type() in (ExplorationType.RANDOM, None)


def sibling(key: NestedKey, name: str) -> NestedKey:
    """``name`` in the same group as ``key``."""
    return name if isinstance(key, str) else (*key[:-1], name)


def keys_named(keys: Iterable[NestedKey], name: str) -> list[NestedKey]:
    """Those of ``keys`` that are ``name``, in any group."""
    return [key for key in keys if unravel_key(sibling(key, name)) == unravel_key(key)]


def unclipped_key(action_key: NestedKey) -> NestedKey:
    """Where a continuous action is kept as it was drawn. Its probability is that of the draw."""
    return sibling(action_key, "unclipped_action")


def find_mask_key(data: TensorDictBase, action_key: NestedKey, chosen: NestedKey | None) -> NestedKey | None:
    """``chosen`` or else, if ``data`` has it, the entry that TorchRL's ``ActionMask`` reads by default."""
    if chosen is not None:
        return chosen
    key = sibling(action_key, "action_mask")
    return None if data.get(key, None) is None else key


def set_next(data: TensorDictBase, key: NestedKey, value: Tensor) -> None:
    """Write ``key`` under ``next``. A new group there takes the batch size of its present one."""
    if (group := _path(key)[:-1]) and data.get(("next", group), None) is None:
        data.set(("next", group), data.get(group, data).empty())
    data.set(("next", key), value)


class Adapter(TensorDictModuleBase):
    """Runs an agent on a TensorDict, and writes its action as the spec wants it.

    The agent's state and columns go into the action's group. A subclass says which agent acts, and on what.
    """

    action_mask_key: NestedKey | None = None
    is_init_key: NestedKey = "is_init"
    agent_shape: tuple[int, ...] = ()
    action_sizes: tuple[int, ...] | None = None

    def __init__(self, spec: TensorSpec, action_key: NestedKey, action_mask_key: NestedKey | None) -> None:
        self.continuous = isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point
        if not self.continuous and type(spec) not in (OneHot, Categorical, MultiOneHot, MultiCategorical):
            raise TypeError(
                f"{type(self).__name__} needs a discrete action (a OneHot or Categorical spec, or its Multi "
                f"form) or a vector of floats (a Bounded or Unbounded spec), got {type(spec).__name__}."
            )
        if self.continuous and action_mask_key is not None:
            raise ValueError("action_mask_key needs discrete actions.")
        super().__init__()
        self.action_key, self.action_mask_key = action_key, action_mask_key
        if isinstance(spec, MultiOneHot | MultiCategorical):
            self.action_sizes = _shared_sizes(spec)
            self._n_actions = sum(self.action_sizes)
        else:
            self._n_actions = int(spec.shape[-1:].numel() if self.continuous else spec.space.n)
        self._one_hot = isinstance(spec, OneHot)
        self._action_dtype = spec.dtype
        self._bounds = _shared_bounds(spec, self._n_actions) if isinstance(spec, Bounded) else None

    def _agent(self) -> Agent:
        raise NotImplementedError

    def _observation(self, data: TensorDictBase) -> Any:
        raise NotImplementedError

    def _state_keys(self) -> list[NestedKey]:
        return []

    def _declare_keys(self, *observed: NestedKey) -> None:
        state, mask = self._state_keys(), [] if self.action_mask_key is None else [self.action_mask_key]
        self.in_keys = list(dict.fromkeys([*observed, *mask, *state, *[self.is_init_key] * bool(state)]))
        self.out_keys = [
            self.action_key,
            *(sibling(self.action_key, name) for name in self._agent().column_keys),
            *(unravel_key(("next", key)) for key in state),
            *[unclipped_key(self.action_key)] * self.continuous,
        ]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        agent, keys, observation = self._agent(), self._state_keys(), self._observation(tensordict)
        state = tuple(read_carried(tensordict, key) for key in keys)
        is_first: Any = None
        if state:
            own_shape = next(iter(agent.state_layout().values()))[0]
            is_first = self._read_is_init(tensordict, state[0].shape[: state[0].ndim - len(own_shape)])
        mask = self._read_mask(tensordict)
        action, state, columns = agent.act(observation, state, is_first, not is_exploring(), mask)
        for key, part in zip(keys, state, strict=True):
            set_next(tensordict, key, part.clone())
        for name, column in columns.items():
            tensordict.set(sibling(self.action_key, name), column)
        return self._write_action(tensordict, action)

    def _read_mask(self, data: TensorDictBase) -> Tensor | None:
        key = None if self.continuous else find_mask_key(data, self.action_key, self.action_mask_key)
        return None if key is None else valid_actions(data[key], self.action_sizes)

    def _read_is_init(self, data: TensorDictBase, shape: torch.Size) -> Tensor:
        """An episode starts for all agents at once, so one flag may serve them all."""
        flag = read_carried(data, self.is_init_key)
        require_shape(self.is_init_key, flag, (*shape, 1), (*data.shape, 1))
        return flag.reshape((*flag.shape[:-1], *[1] * (len(shape) - flag.ndim + 1))).expand(shape)

    def _require_actions(self, n_actions: int) -> None:
        if n_actions != self._n_actions:
            raise ValueError(f"The network scores {n_actions} actions, but the spec has {self._n_actions}.")

    def _write_action(self, data: TensorDictBase, action: Tensor) -> TensorDictBase:
        if self.continuous:
            data.set(unclipped_key(self.action_key), action)
            if self._bounds is not None:
                action = action.clamp(*(bound.to(action) for bound in self._bounds))
        elif self._one_hot and self.action_sizes is None:
            action = one_hot(action, self._n_actions)
        elif self._one_hot and self.action_sizes is not None:
            action = torch.cat([one_hot(action[..., i], n) for i, n in enumerate(self.action_sizes)], -1)
        return data.set(self.action_key, action.to(self._action_dtype))


class StatefulAdapter(Adapter):
    """An adapter whose agent has a state, which travels in the TensorDict."""

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform that makes an environment carry the agent's state, and calls its ``observe``."""
        return StatePrimer(self._agent(), self._state_keys(), self.agent_shape)

    def _state_keys(self) -> list[NestedKey]:
        return [sibling(self.action_key, name) for name in self._agent().state_layout()]


class AgentModule(StatefulAdapter):
    """Any ``Agent`` as a policy for TorchRL's collectors.

    The agent's state travels in the TensorDict: the environment needs an ``InitTracker`` and this module's
    ``make_tensordict_primer()``, which a ``Collector`` adds given ``auto_register_policy_transforms=True``.

    Args:
        agent: those of its attributes that are modules count as this module's.
        spec: the environment's action spec.
        action_key: where to write the action. The agent's state and columns go into the same group.
        action_mask_key: the boolean mask of valid actions. By default, ``action_mask`` if it is there.
        agent_shape: dimensions beyond the environment's batch size, when agents share the policy. By
            default, those of the action's group.
    """

    def __init__(
        self,
        agent: Agent,
        spec: TensorSpec,
        *,
        observation_key: NestedKey = "observation",
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
        is_init_key: NestedKey = "is_init",
        agent_shape: Sequence[int] = (),
    ) -> None:
        super().__init__(spec, action_key, action_mask_key)
        self.agent, self.observation_key = agent, observation_key
        self.networks = nn.ModuleList(part for part in vars(agent).values() if isinstance(part, nn.Module))
        self.is_init_key, self.agent_shape = is_init_key, tuple(agent_shape)
        self._declare_keys(observation_key)

    def _agent(self) -> Agent:
        return self.agent

    def _observation(self, data: TensorDictBase) -> Any:
        return data[self.observation_key]


class StatePrimer(TensorDictPrimer):
    """Carries an agent's state under ``keys``. It is zeroed on reset, unless the agent observes."""

    layout: Sequence[tuple[tuple[int, ...], torch.dtype]] = ()
    _found_reset_key: NestedKey | None = None

    def __init__(self, agent: Agent, keys: Sequence[NestedKey], agent_shape: Sequence[int] = ()) -> None:
        layout = agent.state_layout().values()
        specs = [Unbounded((*agent_shape, *shape), dtype=dtype) for shape, dtype in layout]
        super().__init__(dict(zip(keys, specs, strict=True)), expand_specs=True)
        # Not a submodule, or the environment would set the networks' device and mode.
        self.__dict__["observer"] = agent if agent.observes else None
        self.state_keys, self.layout, self.agent_shape = list(keys), list(layout), tuple(agent_shape)
        # TorchRL hides the last step from a reset, so this environment's transform hands the state across.
        self._latest: dict[NestedKey, Tensor] = {}

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        """In a group of agents, the state takes the batch size that the environment gives the group."""
        if self.layout and (group := _path(self.state_keys[0])[:-1]):
            batch, shape = observation_spec.shape, self.parent.full_action_spec[group].shape
            leading = (*batch, *self.agent_shape) if self.agent_shape else shape
            self.primers = Composite({group: Composite(shape=shape)}, shape=batch)
            for key, (own, dtype) in zip(self.state_keys, self.layout, strict=True):
                self.primers[key] = Unbounded((*leading, *own), dtype=dtype)
            self.primers = self.primers.to(observation_spec.device)
        return super().transform_observation_spec(observation_spec)

    @property
    def reset_key(self) -> NestedKey:
        """Unless one is assigned, the outermost over the state: the one that an ``InitTracker`` follows."""
        if self._found_reset_key is None:
            path = _path(self.state_keys[0])
            groups = {_path(key)[:-1]: key for key in self.parent.reset_keys}
            self._found_reset_key = next(groups[path[:n]] for n in range(len(path)) if path[:n] in groups)
        return self._found_reset_key

    @reset_key.setter
    def reset_key(self, key: NestedKey | None) -> None:
        self._found_reset_key = key

    @torch.no_grad()
    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        next_tensordict = super()._step(tensordict, next_tensordict)
        if self.observer is not None:
            state = tuple(next_tensordict[key] for key in self.state_keys)
            state = self.observer.observe(state, tensordict.copy().set("next", next_tensordict))
            self._latest = {key: part.clone() for key, part in zip(self.state_keys, state, strict=True)}
            next_tensordict.update(self._latest, clone=True)
        return next_tensordict

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return super()._reset(tensordict, tensordict_reset).update(self._latest, clone=True)


def _path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def read_carried(data: TensorDictBase, key: NestedKey) -> Tensor:
    """An entry that the environment's transforms supply."""
    if (value := data.get(key, None)) is None:
        raise KeyError(
            f"{key!r} is missing. Append InitTracker() and get_primers_from_module(policy) to the "
            "environment, or give the Collector auto_register_policy_transforms=True."
        )
    return value


def _shared_sizes(spec: MultiOneHot | MultiCategorical) -> tuple[int, ...]:
    """The number of choices in each part of the action, without the spec's batch dimensions."""
    sizes = torch.as_tensor(spec.nvec)
    sizes = sizes.reshape(-1, sizes.shape[-1])
    if (sizes != sizes[0]).any():
        raise ValueError("Environments and agents that share a policy must have the same action sizes.")
    return tuple(sizes[0].tolist())


def _shared_bounds(spec: Bounded, size: int) -> list[Tensor]:
    """The bounds without the spec's batch dimensions, so that the actor serves a batch of any shape."""
    bounds = [bound.reshape(-1, size) for bound in (spec.space.low, spec.space.high)]
    if any((bound != bound[0]).any() for bound in bounds):
        raise ValueError("Environments and agents that share a policy must have the same action bounds.")
    return [bound[0] for bound in bounds]
