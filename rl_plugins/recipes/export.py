"""A trained agent as one module, for ``torch.export`` and ONNX. A host says how it reads its environment."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_plugins._util.files import atomic_write
from rl_plugins._util.observations import count_observations
from rl_plugins.functional.tensors import require_shape
from rl_plugins.modules import Agent
from rl_plugins.modules.agents.protocol import State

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

    def initial_state(self, n: int = 1) -> State:
        """The state of ``n`` environments before their first step."""
        return self._agent().initial_state(n)

    def forward(
        self, observation: Any, state: State, is_first: Tensor, action_masks: Tensor | None = None
    ) -> tuple[Tensor, State]:
        if self.takes_masks and action_masks is None:
            raise ValueError("This agent learned with its environment's action masks: pass action_masks too.")
        return self._act(observation, tuple(state), is_first, action_masks)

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
        before each of the ``state_names``.
        """
        observed = _names("observation", self._example_observation(observation))
        inputs = [*observed, *self.state_names, "is_first", *["action_masks"] * self.takes_masks]
        _write_onnx(self.program(observation), path, inputs, ["action"], self.state_names)

    # What a host defines

    def _agent(self) -> Agent:
        raise NotImplementedError

    def _act(self, observation: Any, state: State, is_first: Tensor, mask: Any) -> tuple[Tensor, State]:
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
        _write_onnx(self.program(observation), path, [*state, *before, "action", "reward", *after], [], state)


def training_networks(holder: nn.Module) -> list[nn.Module]:
    """Those of ``holder``'s networks that no action depends on: targets, and a critic beside an actor."""
    networks = dict(holder.named_children())
    unused = ("target", "representation", *["critic"] * ("actor" in networks))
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


def _write_onnx(
    program: Any, path: File, inputs: list[str], outputs: list[str], state: Sequence[str]
) -> None:
    outputs = [*outputs, *(f"next_{name}" for name in state)]
    converted: Any = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # converting adds stack traces of its own
    with atomic_write(path) as file:
        file.write(converted.model_proto.SerializeToString())
