"""Asking a list of ``Option``s what they would do."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, TensorSpec, Unbounded
from torchrl.envs import Transform

from rl_plugins._util.observations import count_observations
from rl_plugins.functional.acting import by_part, require_all
from rl_plugins.functional.options import ADVICE_KEYS, Advice
from rl_plugins.modules.agents.adapter import Adapter
from rl_plugins.modules.options.option import Head, Option

_SUM_TOLERANCE = 1e-3


class OptionSet:
    """Some options, and the actions that they must fit.

    Args:
        width: the number of choices, over all parts of the action, or a continuous action's size.
        sizes: the number of choices in each part; None for a continuous action.
        start: the first choice of each part.
    """

    def __init__(
        self, options: Sequence[Option], width: int, sizes: tuple[int, ...] | None, start: Any = 0
    ) -> None:
        self.options, self.width, self.sizes = checked_options(options), width, sizes
        self.start = np.ravel(start).tolist()

    def __len__(self) -> int:
        return len(self.options)

    @torch.no_grad()
    def __call__(self, observation: Any, shape: Sequence[int], device: Any) -> Advice:
        """``observation`` holds tensors with the leading dimensions ``shape``."""
        flat = for_each(observation, lambda x: x.reshape(-1, *x.shape[len(shape) :]).cpu())
        batch = _Batch(flat)
        answers = [
            self._ask(option, f"Option {option.name or i!r}", batch) for i, option in enumerate(self.options)
        ]
        policy, termination, initiation = (torch.stack(x, 1) for x in zip(*answers, strict=True))
        return Advice(
            *(x.reshape(*shape, *x.shape[1:]).to(device) for x in (policy, termination, initiation))
        )

    def _ask(self, option: Option, label: str, batch: "_Batch") -> tuple[Tensor, Tensor, Tensor]:
        ends = _chances(option, option.termination, f"{label}'s termination", batch)
        starts = _chances(option, option.initiation or 1.0, f"{label}'s initiation", batch)
        if option.initiation is not None:
            require_all((starts == 0) | (starts == 1), f"{label}'s initiation must be true or false.")
        is_live = (starts > 0) | (ends < 1)
        if isinstance(option.policy, Head):
            policy = self._as_policy(batch.ask(option, option.policy, label), label)
            return policy * is_live.unsqueeze(-1), ends, starts > 0
        policy = torch.zeros(batch.size, self.width)
        batch.require_values(label)
        if len(rows := is_live.nonzero()[:, 0]):
            policy[rows] = self._as_policy(batch.ask(option, option.policy, label, rows.numpy()), label)
        return policy, ends, starts > 0

    def _as_policy(self, answer: Tensor, label: str) -> Tensor:
        found, sizes = answer.reshape(answer.shape[0], -1), self.sizes
        if sizes is not None and found.shape[1] == len(sizes):
            choice = found - torch.tensor(self.start)
            is_valid = (choice >= 0) & (choice < torch.tensor(sizes)) & (choice % 1 == 0)
            require_all(is_valid, f"{label}'s policy gave an action that is not in the action space.")
            return torch.cat([choice[:, i, None] == torch.arange(n) for i, n in enumerate(sizes)], -1).float()
        if found.shape[1] != self.width:
            wanted = f"{self.width} numbers" if sizes is None else f"an action or {self.width} probabilities"
            raise ValueError(f"{label}'s policy must give {wanted}, not the shape {tuple(answer.shape[1:])}.")
        found = found.float()
        if sizes is None:
            require_all(found.isfinite(), f"{label}'s policy gave an action that is not finite.")
        else:
            sums_to_1 = (by_part(found, sizes, 0).sum(-1) - 1).abs() < _SUM_TOLERANCE
            problem = f"{label}'s policy must give an action, or probabilities that add up to 1."
            require_all(sums_to_1 & (found >= 0).all(-1, keepdim=True), problem)
        return found


def _chances(option: Option, part: Any, label: str, batch: "_Batch") -> Tensor:
    if not callable(part):
        return torch.full((batch.size,), float(part))
    found = batch.ask(option, part, label).float()
    if found.shape[1:].numel() != 1:
        raise ValueError(f"{label} must give one number, not the shape {tuple(found.shape[1:])}.")
    require_all((found >= 0) & (found <= 1), f"{label} must be from 0 to 1.")
    return found.reshape(-1)


class _Batch:
    """Flat observations, in the form that each kind of part takes."""

    def __init__(self, observation: Any) -> None:
        self.tensors = for_each(observation, lambda x: x.float() if x.is_floating_point() else x)
        self.original, self.passes = observation, dict[Any, Any]()
        self.size = count_observations(observation)

    def require_values(self, label: str) -> None:
        if torch.compiler.is_exporting():
            raise TypeError(f"{label} is a Python function, which cannot be exported. Make it an nn.Module.")

    def ask(self, option: Option, part: Any, label: str, rows: np.ndarray | None = None) -> Tensor:
        if isinstance(part, Head):
            return part(self.tensors, self.passes)
        self.require_values(label)
        rows = np.arange(self.size) if rows is None else rows
        arrays = for_each(self.original, lambda x: x.numpy()[rows])  # a copy, which the function may change
        if option.vectorized:
            answers = part(arrays)
        else:
            answers = [part(for_each(arrays, lambda x, row=row: x[row])) for row in range(len(rows))]
        try:
            found = np.array(answers, np.float32)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{label} must give numbers of one shape, not {answers!r:.80}.") from error
        if found.shape[:1] != rows.shape:
            raise ValueError(f"{label} gave the shape {found.shape} for {len(rows)} observations.")
        return torch.from_numpy(found)


def for_each(observation: Any, function: Callable[..., Any]) -> Any:
    """``function`` of each array or tensor of an observation."""
    if isinstance(observation, Tensor | np.ndarray):
        return function(observation)
    if isinstance(observation, tuple):
        return tuple(for_each(part, function) for part in observation)
    return {key: for_each(part, function) for key, part in observation.items()}


def checked_options(options: Any) -> tuple[Option, ...]:
    options = (options,) if isinstance(options, Option) else tuple(options or ())
    if wrong := [type(option).__name__ for option in options if not isinstance(option, Option)]:
        raise TypeError(f"options must be a list of Option, got a {wrong[0]} among them.")
    names = [option.name for option in options if option.name is not None]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"Two options are named {repeated[0]!r}. Use dataclasses.replace(option, name=...).")
    return options


class GivenOptions(Transform):
    """Adds what some options would do to each observation, for the actors and losses over options.

    It writes ``given_policy``, ``given_termination`` and ``given_initiation``. Append it to the environment,
    before any transform that changes what the options should see. Called on stored steps, or as a replay
    buffer's transform, it labels those.

    Args:
        options: a list of ``Option``. They give discrete actions as indices, whatever the spec's form.
        spec: the environment's action spec.
        observation_key: the entry that the options are given, or a list of entries, given as a dict.

    Examples:
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("CartPole-v1")
        >>> env = env.append_transform(GivenOptions([Option(lambda x: 1)], env.action_spec))
        >>> env.reset()["given_policy"]
        tensor([[0., 1.]])
    """

    def __init__(
        self,
        options: Sequence[Option],
        spec: TensorSpec,
        observation_key: NestedKey | list[str] = "observation",
    ) -> None:
        keys = observation_key if isinstance(observation_key, list) else [observation_key]
        super().__init__(in_keys=keys, out_keys=list(ADVICE_KEYS))
        actions = Adapter(spec, "action", None)
        sizes = None if actions.continuous else actions.action_sizes or (actions._n_actions,)
        self.options, self.observation_key = OptionSet(options, actions._n_actions, sizes), observation_key
        if not self.options:
            raise ValueError("GivenOptions needs at least one option.")

    def _call(self, data: TensorDictBase) -> TensorDictBase:
        key = self.observation_key
        observation = data.select(*key) if isinstance(key, list) else data[key]
        advice = self.options(observation, data.shape, data[self.in_keys[0]].device)
        return data.update(dict(zip(ADVICE_KEYS, advice, strict=True)))

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict_reset)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "next" in tensordict:
            self._call(tensordict["next"])
        return self._call(tensordict)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        shape, device = (*observation_spec.shape, len(self.options)), observation_spec.device
        specs = (
            Unbounded((*shape, self.options.width), device=device),
            Unbounded(shape, device=device),
            Binary(shape=shape, dtype=torch.bool, device=device),
        )
        return observation_spec.update(dict(zip(ADVICE_KEYS, specs, strict=True)))
