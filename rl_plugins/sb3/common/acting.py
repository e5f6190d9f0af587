"""One step of an agent during ``learn``: from arrays to arrays, as Python or as a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_plugins._util.library_code import is_library_code
from rl_plugins._util.tensors import as_array, as_tensor
from rl_plugins.learner.graph.cache import Mode, Pack, Shortcut, TracedPass, checked_mode
from rl_plugins.modules import Agent, Decision
from rl_plugins.sb3.common.env.masks import masking
from rl_plugins.sb3.common.policy import AgentPolicy, State

LAST_PASS = ("distribution", "log_probs", "gaussian_actions", "_latent_sde")  # kept by SB3's distributions


class Choice(NamedTuple):
    actions: np.ndarray
    state: State
    columns: dict[str, Any]


@dataclass(unsafe_hash=True)
class PolicyAgent(Agent):
    """One of SB3's own policies, which keeps no state. ``forward`` gives the action, and then any columns.

    Args:
        masked: the actor-critic policy that ``forward`` runs, if it may be given a mask.
    """

    forward: Callable[..., Any]
    column_keys: tuple[str, ...] = ()
    masked: nn.Module | None = None

    def act(
        self, observation: Any, state: Any, is_first: Any, deterministic: bool = False, mask: Any = None
    ) -> Decision:
        if mask is not None:
            with masking(self.masked, mask):
                return self.act(observation, state, is_first, deterministic)
        found = self.forward(observation, deterministic=True) if deterministic else self.forward(observation)
        action, *columns = found if self.column_keys else [found]
        return Decision(action, state, dict(zip(self.column_keys, columns, strict=True)))


def predicting_agent(policy: Any, usual: Agent, has_mask: bool) -> Agent:
    """``usual``, unless a user has overridden the ``_predict`` of one of SB3's policies."""
    if isinstance(policy, AgentPolicy) or is_library_code(policy._predict):
        return usual
    if has_mask and not hasattr(policy, "action_net"):
        raise TypeError(
            f"{type(policy).__name__} overrides _predict, which cannot be given an action mask. Put the mask "
            "in the observation and obey it there, or pass use_masking=False."
        )
    return PolicyAgent(policy._predict, masked=policy)


class Actor:
    """Runs agents on a ``VecEnv``'s observations."""

    def __init__(self, observation_space: spaces.Space) -> None:
        self._keys: list[str] = list(getattr(observation_space, "spaces", ()))
        self.traced: TracedPass | None = None
        self._shortcut: Shortcut | None = None
        self._shortcut_for: tuple[Any, ...] = ()
        self._is_alone = self._is_checked = False

    def expect(self, is_alone: bool) -> None:
        """With ``is_alone``, nothing will edit the networks until the next call, so one check will do."""
        self._is_alone, self._is_checked = is_alone, False

    def __call__(
        self,
        agent: Agent,
        module: nn.Module,
        mode: Mode,
        device: torch.device,
        observation: Any,
        state: Sequence[Any] | None,
        is_first: Any,
        mask: Any,
    ) -> Choice:
        if self._keys or state or state is None or mask is not None or type(observation) is not np.ndarray:
            return self._packed(agent, module, mode, device, observation, state, is_first, mask)
        tensor = as_tensor(observation.copy(), device)
        if not mode:
            no_flags: Any = None
            with torch.no_grad():
                action, _, columns = agent.act(tensor, (), no_flags, False, None)
            return Choice(as_array(action), (), columns)
        case, shortcut = (agent, module, mode, device, observation.shape, observation.dtype), self._shortcut
        if (
            shortcut is not None
            and case == self._shortcut_for
            and (self._is_checked or shortcut.is_current())
        ):
            if not self._is_checked:
                forget_last_pass(module)
                self._is_checked = self._is_alone
            return shortcut.run([tensor])
        choice = self._packed(agent, module, mode, device, observation, state, is_first, mask)
        self._shortcut = self.traced.shortcut([tensor], agent) if self.traced and agent.traceable else None
        self._shortcut_for, self._is_checked = case, False
        return choice

    def _packed(
        self,
        agent: Agent,
        module: nn.Module,
        mode: Mode,
        device: torch.device,
        observation: Any,
        state: Sequence[Any] | None,
        is_first: Any,
        mask: Any,
    ) -> Choice:
        """Any call, with all of its inputs as one list of tensors."""
        keys = self._keys
        parts = [observation[key] for key in keys] if keys else [observation]
        if state is None:
            state, is_first = agent.initial_state(len(parts[0])), np.ones(len(parts[0]), bool)
        given = [*parts, *state, is_first] if state else parts
        tensors = [_tensor(x, device) for x in (given if mask is None else [*given, mask])]
        n_parts, n_state, has_mask = len(parts), len(state), mask is not None

        def act(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Pack]:
            seen = dict(zip(keys, inputs, strict=False)) if keys else inputs[0]
            carried = tuple(inputs[n_parts : n_parts + n_state])
            starts: Any = inputs[n_parts + n_state] if n_state else None
            with torch.no_grad():
                action, carried, columns = agent.act(
                    seen, carried, starts, False, inputs[-1] if has_mask else None
                )
            names, end = list(columns), 1 + n_state

            def pack(outputs: Sequence[Tensor]) -> Choice:
                following = tuple(map(as_array, outputs[1:end])) if n_state else ()
                found = dict(zip(names, outputs[end:], strict=True)) if names else {}
                return Choice(as_array(outputs[0]), following, found)

            return [action, *carried, *columns.values()], pack

        if not (mode and agent.traceable):
            outputs, pack = act(tensors)
            return pack(outputs)
        if self.traced is None or self.traced.module is not module or self.traced.mode != mode:
            self.traced = TracedPass("the agent", module, checked_mode(mode), stock_only=True)
        choice = self.traced(act, tensors, agent)
        forget_last_pass(module)
        return choice


def _tensor(x: Any, device: torch.device) -> Tensor:
    """Arrays are copied, since a features extractor may work in place on what is yet to be stored."""
    return as_tensor(x.contiguous() if isinstance(x, Tensor) else np.array(x, order="C"), device)


def forget_last_pass(module: nn.Module) -> None:
    """Drop what one of SB3's policies keeps of its last pass, which a graph would never renew."""
    if (holder := vars(module).get("action_dist")) is not None:
        for name in LAST_PASS:
            vars(holder).pop(name, None)
