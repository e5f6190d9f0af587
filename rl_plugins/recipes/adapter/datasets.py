"""Reading a dataset under the keys of a TorchRL environment."""

from collections.abc import Sequence
from typing import Any

from tensordict import NestedKey

from rl_plugins.recipes.adapter.entries import Entries, part_name
from rl_plugins.recipes.offline.reading import DatasetReader


class EntryReader(DatasetReader):
    """A TensorDict may use the environment's keys, or the plain ones that a recording of SB3's has."""

    def __init__(self, recipe: Any, entries: Entries) -> None:
        reads_masks = getattr(recipe.settings, "use_masking", False) and entries.mask_part is None
        super().__init__(recipe.problem, recipe.needs().info_keys, reads_masks)
        self.entries = entries
        self.action_keys = [entries.action.key, *self.action_keys]
        self.reward_keys = [entries.reward_key, *self.reward_keys]
        self.mask_keys = [*[entries.mask_key] * (entries.mask_key is not None), *self.mask_keys]
        self.done_keys, self.terminated_keys = (
            [entries.done_key, "done"],
            [entries.terminated_key, "terminated"],
        )

    def observation_keys(self, part: str | None) -> Sequence[NestedKey]:
        entry = next(iter(self.entries.parts.values())) if part is None else self.entries.parts[part]
        return [entry.key, *super().observation_keys(part)]

    def from_gymnasium(self, observations: Any) -> Any:
        if self.entries.changed_by:
            raise ValueError(
                "A Minari dataset holds the Gymnasium environment's own values, which the recipe's "
                f"environment changes by {self.entries.changed_by[0]}. Pass a TensorDict to which the same "
                "transform has been applied."
            )
        if not isinstance(observations, dict):
            return observations
        parts = dict(_leaves(observations))
        return parts if self.entries.is_dict else parts.get(next(iter(self.entries.parts)), parts)


def _leaves(parts: dict[Any, Any], path: tuple[str, ...] = ()) -> Any:
    for key, part in parts.items():
        if isinstance(part, dict):
            yield from _leaves(part, (*path, str(key)))
        else:
            yield part_name((*path, str(key)) if path else str(key)), part
