"""OptionDQN trains to the same weights in both hosts, and its options work under TorchRL."""

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import GymEnv

from rl_plugins import recipes, sb3
from rl_plugins.modules import Option
from tests.recipes.parity import assert_same_training
from tests.recipes.test_dqn_and_sac import SMALL, both
from tests.sb3.test_masks import masked

LEAN = Option(lambda x: x[2] > 0, 0.3, lambda x: x[0] > 0, name="lean")


@pytest.mark.parametrize("settings", [{"n_discovered": 2, "dueling": True}, {"prioritized": True}])
def test_both_hosts_give_the_same_weights(settings):
    model, recipe = both("OptionDQN", "CartPole-v1", options=[LEAN], **SMALL, **settings)

    def pairs():
        return zip(*(list(x.parameters()) for x in (model.policy, recipe.networks)), strict=True)

    assert_same_training(model, recipe, pairs, 80)
    theirs, ours = (
        {k: x for k, x in each.logs().items() if "options/" in k} for each in (model.recipe, recipe)
    )
    assert ours == theirs and "options/use_0" in ours


def test_options_are_taken_out_and_added_and_the_warm_up_explores_by_them():
    recipe = recipes.OptionDQN(GymEnv("CartPole-v1"), seed=0, options=[LEAN], n_discovered=2, **SMALL)
    assert recipe.agent().epsilon == 1
    recipe.trainer(24, progress_bar=False).train()
    assert recipe.agent().epsilon == pytest.approx(0.3)
    seen = torch.randn(5, 4)
    before, discovered = recipe.networks.q_net(seen), recipe.learned_options()
    assert recipe.option("lean") is LEAN
    assert (
        discovered[1].policy(seen).argmax(-1).tolist()
        == recipe.networks.eigenoptions(seen)[:, 1].argmax(-1).tolist()
    )
    recipe.add_options(discovered)
    assert recipe.option_names == ["lean", "given 1", "given 2", "discovered 0", "discovered 1"]
    np.testing.assert_allclose(
        recipe.networks.q_net(seen)[:, [0, 3, 4, 5, 6]].detach(), before.detach(), atol=1e-6
    )
    bias = recipe.networks.q_net.head[-1].bias.clone()
    collector = Collector(
        GymEnv("CartPole-v1"), recipe.policy, frames_per_batch=8, auto_register_policy_transforms=True
    )
    recipe.learn_from(next(iter(collector)))
    assert not torch.equal(bias, recipe.networks.q_net.head[-1].bias)


def test_discovered_options_obey_a_mask_in_the_observation_and_refuse_any_other():
    model = masked(sb3.OptionDQN, as_key=True)
    seen = {"x": torch.randn(4, 4), "legal": torch.eye(4)}
    assert model.option(0).policy(seen).tolist() == torch.eye(4).tolist()
    with pytest.raises(ValueError, match="discovered under the environment's action masks"):
        masked(sb3.OptionDQN).learn(4).learned_options()
