"""The recipes' Hydra configs."""

import pytest
from hydra import compose, initialize_config_dir
from hydra.errors import ConfigCompositionException
from hydra.utils import instantiate

from examples.mellowmax import Mellowmax
from rl_plugins import recipes
from rl_plugins.recipes import configs
from rl_plugins.zoo.algorithms import PACKAGED_ALGORITHMS
from tests.recipes.test_every_recipe import RECIPES, env_for
from tests.test_docs import blocks

CONFIG = """
defaults:
  - env@recipe.env: gym
  - recipe: dqn
  - trainer: recipe
  - logger@trainer.logger: csv
  - _self_
recipe:
  env: {env_name: CartPole-v1}
  learning_starts: 4
  train_freq: [2, step]
  policy_kwargs: {net_arch: [4]}
trainer: {total_frames: 12, progress_bar: false, logger: {exp_name: run, log_dir: FOLDER}}
"""


def test_a_config_composes_instantiates_and_trains(tmp_path):
    configs.register(Mellowmax)
    (tmp_path / "config.yaml").write_text(CONFIG.replace("FOLDER", str(tmp_path)))
    (tmp_path / "manual.yaml").write_text(blocks("docs/recipes.md", "yaml")[0])
    with initialize_config_dir(str(tmp_path), version_base=None):
        config = compose("config", ["recipe=mellowmax", "recipe.omega=3", "recipe.noisy=true"])
        fixed_rate = compose("config", ["recipe=option_dqn", "recipe.learning_rate=0.01"])
        with pytest.raises(ConfigCompositionException):
            compose("config", ["recipe.batch_size=many"])
        manual = compose("manual", ["trainer.total_frames=4", f"trainer.logger.log_dir={tmp_path}"])
    assert instantiate(manual.trainer).optimization_stepper.recipe.settings.learning_rate.start == 2e-3
    (trainer := instantiate(config.trainer)).train()
    recipe = trainer.optimization_stepper.recipe
    assert (type(recipe), recipe.settings.omega, recipe.progress.updates) == (Mellowmax, 3, 4)
    assert recipe.settings.exploration_initial_eps == 0  # as noisy=True implies without a config
    assert (tmp_path / "run/scalars/train/loss.csv").exists()
    assert instantiate(fixed_rate.recipe).settings.learning_rate == 0.01


@pytest.mark.parametrize("name", RECIPES)
def test_each_config_gives_the_recipes_defaults(name, tmp_path):
    (short,) = (key for key, kind in PACKAGED_ALGORITHMS.items() if kind.__name__ == name)
    with initialize_config_dir(str(tmp_path), version_base=None):
        config = compose(overrides=[f"+recipe={short}"])
    built, direct = instantiate(config.recipe, env=env_for(name)), getattr(recipes, name)(env_for(name))
    assert type(built) is type(direct) and built.settings == direct.settings
    assert built.state.has_default_rate == direct.state.has_default_rate
