"""A Hydra config for each recipe, generated from its ``Settings``. Importing this module registers them.

They join TorchRL's in Hydra's config store: ``recipe=dqn`` and so on, and ``trainer=recipe``. It needs
``pip install hydra-core``.
"""

import dataclasses
import re
from dataclasses import dataclass, field, make_dataclass
from typing import Any, get_args, get_origin, get_type_hints

import torchrl.trainers.algorithms.configs  # noqa: F401  (it registers TorchRL's environments and loggers)
from hydra.core.config_store import ConfigStore
from hydra.utils import get_class
from omegaconf import MISSING
from torchrl.envs import EnvBase
from torchrl.trainers import Trainer

from rl_plugins import recipes
from rl_plugins.recipes.base.settings import Default

__all__ = ["RecipeConfig", "RecipeTrainerConfig", "make_recipe", "make_trainer", "register"]


@dataclass
class RecipeConfig:
    """The arguments that every recipe has. Each recipe's config adds a field for each of its settings."""

    recipe_class: str = MISSING
    env: Any = MISSING
    seed: int | None = None
    total_frames: int | None = None
    networks: Any = None
    policy_kwargs: Any = None
    observation_keys: Any = None
    device: str | None = None
    _target_: str = f"{__name__}.make_recipe"
    _convert_: str = "all"


@dataclass
class RecipeTrainerConfig:
    """The arguments of ``Recipe.trainer``."""

    recipe: Any = "${recipe}"
    total_frames: int = MISSING
    logger: Any = None
    log_interval: int | None = None
    progress_bar: bool = True
    save_trainer_file: str | None = None
    save_trainer_interval: int = 10_000
    checkpoint: Any = None
    checkpoint_rotation: Any = None
    _target_: str = f"{__name__}.make_trainer"
    _convert_: str = "all"


def register(recipe_class: type[recipes.Recipe], name: str | None = None) -> type[RecipeConfig]:
    """Store the config of a recipe, such as one of your own, as ``recipe/<name>``, and return it.

    By default, ``GPBoundedDQN`` is named ``gp_bounded_dqn``. A setting whose default depends on others,
    or that a config cannot hold, is None there, which stands for that default.
    """
    hints, path = get_type_hints(recipe_class.Settings), _path_of(recipe_class)
    fields: list[Any] = [("recipe_class", str, path)]
    for setting, default in recipe_class.Settings.defaults().items():
        held = _as_config(default)
        kind = hints[setting] if hints[setting] in (bool, int, float, str) and held is not None else Any
        fields.append((setting, kind, field(default_factory=lambda held=held: held)))  # type: ignore[misc]
    config = make_dataclass(f"{recipe_class.__name__}Config", fields, bases=(RecipeConfig,))
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", recipe_class.__name__)
    ConfigStore.instance().store(group="recipe", name=name or words.lower(), node=config)
    return config


def make_recipe(recipe_class: str, env: EnvBase, **arguments: Any) -> recipes.Recipe:
    """What a recipe's config instantiates. A config has lists in place of tuples."""
    kind: Any = get_class(recipe_class)
    hints = get_type_hints(kind.Settings)
    for name, default in kind.Settings.defaults().items():
        if arguments.get(name) is None and _as_config(default) is None:
            arguments.pop(name, None)
        elif isinstance(arguments.get(name), list) and _takes_tuples(hints[name]):
            arguments[name] = tuple(arguments[name])
    if (keys := arguments.get("observation_keys")) is not None and not isinstance(keys, str):
        arguments["observation_keys"] = [tuple(key) if isinstance(key, list) else key for key in keys]
    return kind(env, **arguments)


def make_trainer(recipe: recipes.Recipe, **arguments: Any) -> Trainer:
    """What ``trainer=recipe`` instantiates."""
    return recipe.trainer(**arguments)


def _takes_tuples(hint: Any) -> bool:
    return any(get_origin(each) is tuple for each in (hint, *get_args(hint)))


def _as_config(default: Any) -> Any:
    if isinstance(default, recipes.Linear):
        return {"_target_": "rl_plugins.recipes.Linear", **dataclasses.asdict(default)}
    if isinstance(default, tuple) and all(isinstance(x, int | float | str) for x in default):
        return list(default)
    return default if isinstance(default, int | float | str) and not isinstance(default, Default) else None


def _path_of(kind: type) -> str:
    """By the package's root where that has it, so that a saved config outlasts a move of the file."""
    module = recipes.__name__ if getattr(recipes, kind.__name__, None) is kind else kind.__module__
    return f"{module}.{kind.__qualname__}"


for _kind in (getattr(recipes, name) for name in recipes.__all__):
    if isinstance(_kind, type) and issubclass(_kind, recipes.Recipe) and _kind is not recipes.Recipe:
        register(_kind, "varibad" if _kind.__name__ == "VariBAD" else None)
ConfigStore.instance().store(group="trainer", name="recipe", node=RecipeTrainerConfig)
