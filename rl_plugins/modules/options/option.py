"""An option as a value."""

import os
import pickle
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from rl_plugins._migrations.names import loads
from rl_plugins._util.files import atomic_write
from rl_plugins._util.formats import FORMAT_VERSION, require_known_format
from rl_plugins._util.observations import count_observations
from rl_plugins._util.pickles import portable_pickle
from rl_plugins.functional.option_critic import option_probabilities
from rl_plugins.modules.agents.adapter import keys_named

_FILE_START = b"rl_plugins option, format "


@dataclass(frozen=True, eq=False)
class Option:
    """A policy, when it ends, and where it may start (Sutton, Precup and Singh 1999).

    Each part is a function of one observation, as the environment gives it. A part may also be an
    ``nn.Module``, which is given a batch of tensors; the option keeps a frozen copy of it on the CPU.
    Wrappers count as the environment: under a frame stack, an option gets the stack.
    ``VecNormalize`` alone is undone.

    Args:
        policy: gives an action or, if actions are discrete, the probability of each. It may be a TorchRL
            actor. It is asked only where the option may start or go on.
        termination: gives the probability of ending on arrival, or true or false. A number is the same
            probability everywhere.
        initiation: gives whether the option may start. By default it always may.
        name: for ``predict``, errors and plots.
        vectorized: whether the functions take and return a batch of arrays, which is faster.

    Examples:
        >>> left = Option(lambda x: 0, termination=lambda x: x[0] < -1, initiation=lambda x: x[0] > 0)
        >>> left.termination([-2.0])
        True
    """

    policy: Callable[[Any], Any]
    termination: Callable[[Any], Any] | float = 0.1
    initiation: Callable[[Any], Any] | None = None
    _: KW_ONLY
    name: str | None = None
    vectorized: bool = False

    def __post_init__(self) -> None:
        owner = getattr(self.policy, "__self__", self.policy)
        if hasattr(owner, "predict") and hasattr(owner, "action_space"):
            raise TypeError("To make an option of an SB3 model, call rl_plugins.sb3.option_from(model).")
        if not callable(self.policy) or not (self.initiation is None or callable(self.initiation)):
            raise TypeError("An option's policy and initiation must be functions of the observation.")
        ends = self.termination
        if not (callable(ends) or (isinstance(ends, Real) and 0 <= ends <= 1)):
            raise ValueError(f"termination must be a function or a probability, got {ends!r}.")
        for role in ("policy", "termination", "initiation"):
            part = getattr(self, role)
            if isinstance(part, nn.Module) and not isinstance(part, Head):
                if isinstance(part, TensorDictModuleBase):
                    part = KeyedOutputs(part, part.out_keys if len(part.out_keys) == 1 else ["action"])
                object.__setattr__(self, role, Head(Frozen(part)))

    def __reduce__(self) -> tuple[Any, ...]:
        """So that plain pickle, which worker processes and ``torch.save`` use, takes lambdas too."""
        heads = {role: part for role, part in vars(self).items() if isinstance(part, Head)}
        return _rebuilt, (
            portable_pickle({x: part for x, part in vars(self).items() if x not in heads}),
            heads,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the option to one file. A function that can be imported is saved by its name."""
        with atomic_write(path) as file:
            file.write(b"%b%d\n%b" % (_FILE_START, FORMAT_VERSION, portable_pickle(self)))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Option":
        """Read what ``save`` wrote. The file holds a pickle, so it must be trusted."""
        header, _, content = Path(path).read_bytes().partition(b"\n")
        version = header.removeprefix(_FILE_START)
        if not (header.startswith(_FILE_START) and version.isdigit()):
            raise ValueError(f"{path} was not written by Option.save().")
        require_known_format(str(path), int(version))
        try:
            return loads(content)
        except (EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}.") from error


def _rebuilt(fields: bytes, heads: dict[str, Any]) -> Option:
    return Option(**loads(fields), **heads)


class Frozen(nn.Module):
    """A copy of ``module`` on the CPU, which never trains. Any pickler takes it, and keeps it shared.

    It holds no optimizer, and none of the parts in ``left_out``.
    """

    def __init__(self, module: nn.Module | bytes, left_out: Iterable[Any] = ()) -> None:
        super().__init__()
        # Unlike deepcopy, pickling takes the tensors that a policy keeps of its last pass.
        self.module = loads(module if isinstance(module, bytes) else portable_pickle(module, left_out))
        self.cpu().requires_grad_(False).eval()

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (portable_pickle(self.module),)

    def forward(self, observation: Any) -> Any:
        return self.module(observation)


class Head(nn.Module):
    """What ``select`` picks of a frozen ``source``'s output. Heads with one source share a pass."""

    def __init__(self, source: nn.Module, select: Callable[[Any], Tensor] | None = None) -> None:
        super().__init__()
        self.source, self.select = source, select
        self.eval()

    def forward(self, observation: Any, passes: dict[nn.Module, Any] | None = None) -> Tensor:
        passes = {} if passes is None else passes
        if self.source not in passes:
            passes[self.source] = self.source(observation)
        return passes[self.source] if self.select is None else self.select(passes[self.source])


class KeyedOutputs(nn.Module):
    """A TorchRL module as a function of the observation, which is a dict if it reads several entries."""

    def __init__(self, module: TensorDictModuleBase, names: list[Any]) -> None:
        if keys_named(module.in_keys, "is_init") or any(key[0] == "next" for key in module.out_keys):
            raise TypeError("An option acts on the observation alone, but this actor keeps a state.")
        if missing := [name for name in names if name not in module.out_keys]:
            raise TypeError(f"The actor writes {module.out_keys}, and not {missing}.")
        super().__init__()
        self.module, self.names = module, names

    def forward(self, observation: Any) -> Any:
        keys = self.module.in_keys
        if isinstance(observation, Tensor):
            if len(keys) > 1:
                raise ValueError(f"The actor reads {keys}: give GivenOptions those as its observation_key.")
            entries, n = {keys[0]: observation}, observation.shape[0]
        else:
            is_group = "observation" not in observation and keys[0][0] == "observation"
            entries = {"observation": observation} if is_group else observation
            n = count_observations(observation)
        with set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True):
            outputs = self.module(TensorDict(entries, [n]))
        return outputs[self.names[0]] if len(self.names) == 1 else [outputs[name] for name in self.names]


def learned_policy(index: int, sizes: tuple[int, ...] | None, heads: Any) -> Tensor:
    """One option's probabilities or Gaussian mean, from the outputs of an Option-Critic network."""
    return heads[2][:, index] if len(heads) > 3 else option_probabilities(heads[2][:, index], sizes)


def learned_termination(index: int, heads: Any) -> Tensor:
    return heads[1][:, index]


def greedy_policy(index: int, values: Tensor) -> Tensor:
    return nn.functional.one_hot(values[:, index].argmax(-1), values.shape[-1])
