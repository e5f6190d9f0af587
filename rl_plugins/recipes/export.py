"""A trained agent as one module, for ``torch.export`` and ONNX. A host says how it reads its environment."""

import io
import os
from collections.abc import Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor, nn

from rl_plugins._migrations.state_dicts import without_part
from rl_plugins._util.files import atomic_write
from rl_plugins._util.observations import count_observations
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules import ActionShield, Agent, Alarm
from rl_plugins.modules.agents.belief import TaskAgent
from rl_plugins.modules.agents.protocol import State
from rl_plugins.modules.graph_checks import NOT_FINITE, checked
from rl_plugins.modules.units import forget_readings

EXAMPLE_BATCH = 2  # torch.export takes a size of 1 to be fixed
File = str | os.PathLike[str]


class ExportedPolicy(nn.Module):
    """What ``export()`` returns: the deterministic policy, on a CPU copy of the weights.

    It maps a batch ``(observation, state, is_first)`` to ``(action, state)``. Observations and actions are
    the environment's own, and ``state`` is a tuple, which is empty for an agent that keeps none.

    Attributes:
        state_names: what each part of the state is.
        takes_masks: whether the agent learned with action masks beside its observation. It then takes those
            as a fourth input.
    """

    state_names: tuple[str, ...]
    takes_masks: bool
    shield: ActionShield | None
    _gives_alarm = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(without_part(state, "shield"))

    def initial_state(self, n: int = 1) -> State:
        """The state of ``n`` environments before their first step."""
        return self._agent().initial_state(n)

    def forward(
        self, observation: Any, state: State, is_first: Tensor, action_masks: Tensor | None = None
    ) -> tuple[Any, ...]:
        if self.takes_masks and action_masks is None:
            raise ValueError("This agent learned with its environment's action masks: pass action_masks too.")
        raw, seen, mask = self._inputs(observation, None if action_masks is None else action_masks.bool())
        action, state, _ = self._agent(raw).act(seen, tuple(state), is_first, True, mask)
        alarm: Any = ()
        if self.shield is not None:
            action, alarm = self.shield(raw, action, mask)
        elif self._gives_alarm:
            alarm = self._agent_alarm(seen, raw, mask, action)
        return self._env_action(action), state, *(alarm if self._gives_alarm else ())

    def with_alarm(self) -> Self:
        """The same policy, with the three fields of its shield's ``Alarm`` as further outputs."""
        alarming = copy(self)
        alarming._gives_alarm = True
        return alarming

    def observe(
        self, state: State, observation: Any, action: Tensor, reward: Tensor, next_observation: Any
    ) -> State:
        """The state after a batch of transitions in the environment's own units, with ``reward`` ``[n]``."""
        if not (agent := self._agent()).observes:
            return tuple(state)
        before, after = self._agent_observation(observation), self._agent_observation(next_observation)
        n = count_observations(before)
        require_shape("reward", reward, (n,), (n, 1))
        following = {"observation": after, "reward": reward.reshape(-1, 1).float()}
        transition = TensorDict(observation=before, action=self._agent_action(action), next=following)
        return agent.observe(tuple(state), transition)

    def surprise(self, state: State) -> Tensor:
        """For PEARL and VariBAD, the evidence that the task has changed: ``task_belief``'s last column."""
        if not isinstance(agent := self._agent(), TaskAgent):
            raise ValueError("This agent has no belief about its task, and so no surprise.")
        return agent.surprise(state)

    def observer(self) -> "ExportedObserver":
        """``observe`` as a module, to export beside this one."""
        return ExportedObserver(self)

    def program(self, observation: Any = None) -> torch.export.ExportedProgram:
        """Run ``torch.export``, with a dynamic batch.

        Args:
            observation: an example, or a batch of them. By default, one in the environment's own form.
        """
        flags = [torch.ones(EXAMPLE_BATCH, dtype=torch.bool)]
        if self.takes_masks:
            flags.append(torch.ones(EXAMPLE_BATCH, self._mask_size(), dtype=torch.bool))
        state = self.initial_state(EXAMPLE_BATCH)
        return _program(self, self._example_observation(observation), state, *flags)

    def save(self, path: File, observation: Any = None) -> None:
        """Write ``program(observation)`` as a ``.pt2`` file, which ``torch.export.load`` opens."""
        _write_program(self.program(observation), path)

    def to_onnx(self, path: File, observation: Any = None) -> None:
        """Write one ONNX file, with a dynamic batch. It needs ``pip install rl-plugins[onnx]``.

        Its inputs are ``observation`` or, for each key of a Dict or index of a Tuple, ``observation_<key>``;
        the ``state_names``; ``is_first``; and any ``action_masks``. Its outputs are ``action``, and ``next_``
        before each of the ``state_names``; after ``with_alarm``, the alarm's three follow.
        """
        observed = _names("observation", self._example_observation(observation))
        inputs = [*observed, *self.state_names, "is_first", *["action_masks"] * self.takes_masks]
        outputs = ["action", *_following(self.state_names), *(Alarm._fields if self._gives_alarm else ())]
        _write_onnx(self.program(observation), path, inputs, outputs)

    # What a host defines

    def _agent(self, raw: Any = None) -> Agent:
        raise NotImplementedError

    def _inputs(self, observation: Any, mask: Tensor | None) -> tuple[Any, Any, Tensor | None]:
        """A batch of observations before and after any normalization, and all that masks their actions."""
        raise NotImplementedError

    def _agent_alarm(self, seen: Any, raw: Any, mask: Tensor | None, action: Tensor) -> Alarm:
        raise NotImplementedError

    def _env_action(self, action: Tensor) -> Tensor:
        """The reverse of ``_agent_action``."""
        raise NotImplementedError

    def _agent_observation(self, observation: Any) -> Any:
        """A batch of the environment's observations, as the agent reads them."""
        raise NotImplementedError

    def _agent_action(self, action: Tensor) -> Tensor:
        """A batch of the environment's actions, as the agent gives them."""
        raise NotImplementedError

    def _example_observation(self, given: Any) -> Any:
        """A batch of ``EXAMPLE_BATCH``, from the user's example if there is one."""
        raise NotImplementedError

    def _example_action(self) -> Tensor:
        raise NotImplementedError

    def _mask_size(self) -> int:
        raise NotImplementedError


class ExportedObserver(nn.Module):
    """Maps a batch ``(state, observation, action, reward, next_observation)`` to the next state.

    With its ``ExportedPolicy``, PEARL and VariBAD adapt wherever the two are run.
    """

    def __init__(self, policy: ExportedPolicy) -> None:
        if not policy._agent().observes:
            raise ValueError(
                "This agent learns nothing from a transition, so there is no observer to export."
            )
        super().__init__()
        self.policy = policy
        self.eval()

    def forward(
        self, state: State, observation: Any, action: Tensor, reward: Tensor, next_observation: Any
    ) -> State:
        return self.policy.observe(state, observation, action, reward, next_observation)

    def program(self, observation: Any = None) -> torch.export.ExportedProgram:
        """As ``ExportedPolicy.program``."""
        policy, n = self.policy, EXAMPLE_BATCH
        before, after = (policy._example_observation(observation) for _ in range(2))
        return _program(
            self, policy.initial_state(n), before, policy._example_action(), torch.zeros(n), after
        )

    def save(self, path: File, observation: Any = None) -> None:
        """As ``ExportedPolicy.save``."""
        _write_program(self.program(observation), path)

    def to_onnx(self, path: File, observation: Any = None) -> None:
        """As ``ExportedPolicy.to_onnx``, with the inputs ``action``, ``reward`` and ``next_observation``."""
        example, state = self.policy._example_observation(observation), self.policy.state_names
        before, after = _names("observation", example), _names("next_observation", example)
        _write_onnx(
            self.program(observation), path, [*state, *before, "action", "reward", *after], _following(state)
        )


class ExportedShield(nn.Module):
    """Maps a batch ``(observation, action)`` to ``(action, margin, intervened, no_safe_action)``.

    An observation is a Box, or a Dict of them; any other is as ``gymnasium.spaces.flatten`` gives it. With
    ``takes_masks``, the valid actions are a third input.
    """

    def __init__(
        self, shield: ActionShield, observations: spaces.Space, actions: Any, takes_masks: bool
    ) -> None:
        super().__init__()
        self.shield, self.observations, self.actions, self.takes_masks = (
            shield,
            observations,
            actions,
            takes_masks,
        )
        forget_readings(self.requires_grad_(False).eval())

    def forward(
        self, observation: Any, action: Tensor, action_masks: Tensor | None = None
    ) -> tuple[Any, ...]:
        if self.takes_masks and action_masks is None:
            raise ValueError(
                "This shield learned with its environment's action masks: pass action_masks too."
            )
        parts = observation if isinstance(observation, dict) else {None: observation}
        parts = {
            key: checked(x, x.isfinite(), NOT_FINITE) if x.is_floating_point() else x
            for key, x in parts.items()
        }
        start = int(getattr(self.actions, "start", 0))
        if isinstance(self.actions, spaces.Box):
            action = checked(action, action.isfinite(), "The proposed action is NaN or infinite.")
            action = action.clamp(
                *(torch.tensor(x).to(action) for x in (self.actions.low, self.actions.high))
            )
        mask = None if action_masks is None else action_masks.bool()
        taken, alarm = self.shield(parts.get(None, parts), action - start, mask)
        return taken + start, *alarm

    def _example(self) -> list[Any]:
        def zeros(space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: zeros(part) for key, part in space.items()}
            return repeated(np.zeros(space.shape, space.dtype) + getattr(space, "start", 0), space.shape)

        masks = [torch.ones(EXAMPLE_BATCH, int(self.actions.n), dtype=torch.bool)] if self.takes_masks else []
        return [zeros(self.observations), zeros(self.actions), *masks]

    def program(self) -> torch.export.ExportedProgram:
        """Run ``torch.export``, with a dynamic batch."""
        return _program(self, *self._example())

    def save(self, path: File) -> None:
        """As ``ExportedPolicy.save``."""
        _write_program(self.program(), path)

    def to_onnx(self, path: File) -> None:
        """As ``ExportedPolicy.to_onnx``. The action goes in as ``proposed_action``."""
        inputs = [*_names("observation", self._example()[0]), "proposed_action"]
        inputs += ["action_masks"] * self.takes_masks
        _write_onnx(self.program(), path, inputs, ["action", *Alarm._fields])


def training_networks(holder: nn.Module) -> list[nn.Module]:
    """Those of ``holder``'s networks that no action depends on: targets, and a critic beside an actor."""
    networks = dict(holder.named_children())
    unused = ("target", "representation", "goal_memory", *["critic"] * ("actor" in networks))
    return [network for name, network in networks.items() if name.endswith(unused)]


def repeated(example: Any, shape: Sequence[int]) -> Tensor:
    """A batch of ``EXAMPLE_BATCH``, from one value of ``shape`` or from a batch of them."""
    tensor = example.detach().cpu() if isinstance(example, Tensor) else torch.from_numpy(np.array(example))
    return torch.stack([tensor[0] if tensor.ndim > len(shape) else tensor] * EXAMPLE_BATCH)


def _program(module: nn.Module, *inputs: Any) -> torch.export.ExportedProgram:
    sizes, batch = torch.export.ShapesCollection(), torch.export.Dim("batch")
    for given in inputs:
        for tensor in (
            given.values() if isinstance(given, dict) else given if isinstance(given, tuple) else [given]
        ):
            sizes[tensor] = {0: batch}
    with torch.no_grad():  # or each no_grad within becomes a subgraph, and torch cannot load an empty one
        program = torch.export.export(module, inputs, dynamic_shapes=sizes)  # type: ignore[arg-type]
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it names this machine's folders, and quotes the source
    return program


def _write_program(program: torch.export.ExportedProgram, path: File) -> None:
    # Not straight into the file: torch's writer ends the process if the disk fills.
    torch.export.save(program, content := io.BytesIO())
    with atomic_write(path) as file:
        file.write(content.getbuffer())


def _names(name: str, example: Any) -> list[str]:
    if isinstance(example, Tensor):
        return [name]
    return [f"{name}_{key}" for key in (example if isinstance(example, dict) else range(len(example)))]


def _following(state: Sequence[str]) -> list[str]:
    return [f"next_{name}" for name in state]


def _write_onnx(program: Any, path: File, inputs: list[str], outputs: list[str]) -> None:
    converted: Any = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # converting adds stack traces of its own
    with atomic_write(path) as file:
        file.write(converted.model_proto.SerializeToString())
