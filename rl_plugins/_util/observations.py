"""An observation that is one entry of a TensorDict, or several."""

from typing import Any, TypeAlias

from tensordict import NestedKey, TensorDictBase

ObservationKey: TypeAlias = NestedKey | list[NestedKey]


def as_keys(key: ObservationKey) -> list[NestedKey]:
    return key if isinstance(key, list) else [key]


def read_observation(data: TensorDictBase, key: ObservationKey) -> Any:
    """The entry or, for a list of keys, a dict of the entries."""
    return {name: data[name] for name in key} if isinstance(key, list) else data[key]


def count_observations(observation: Any) -> int:
    """Not ``len``, which would fix the batch size of an exported graph."""
    while not hasattr(observation, "shape"):
        observation = next(iter(observation.values() if isinstance(observation, dict) else observation))
    return observation.shape[0]
