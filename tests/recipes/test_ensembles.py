"""BootstrappedDQN and GPBoundedDQN under TorchRL: the same training as under SB3, and a shield in workers."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv, default_info_dict_reader

from rl_plugins import recipes, sb3
from rl_plugins.data import CostReader
from rl_plugins.learner import violation_updates
from rl_plugins.modules import EnsembleQNetwork
from tests.recipes.parity import Steps, assert_same_training, tensors
from tests.sb3.test_safety import START, STATES, Slope, WithCost, slope_log
from tests.support import Toy

SMALL = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100, "target_update_interval": 10, "seed": 0}
SMALL |= {"policy_kwargs": {"net_arch": [4]}}
GP = {"gp_kwargs": {"capacity": 8, "fit_interval": None}}
CANDIDATES = {"action_mask_key": "action_mask", "candidate_key": "candidates"}
HALF_OBSERVED = partial(gym.make, "rl_plugins/HazardGrid-v0", observe_probability=0.5, max_episode_steps=6)


def short(name, **kwargs):
    return partial(gym.make, name, max_episode_steps=6, **kwargs)


def wrapped(make, cost_reader=False):
    env = GymWrapper(make(), categorical_action_encoding=True)
    return env.set_info_dict_reader(CostReader()) if cost_reader else env


def trained(recipe, frames, **kwargs):
    recipe.trainer(total_frames=frames, progress_bar=False, **kwargs).train()
    return recipe


@pytest.fixture
def few_extra_updates(monkeypatch):
    monkeypatch.setattr("rl_plugins.learner.safety._UPDATES_PER_VIOLATION", 3)


@pytest.mark.parametrize(
    ("name", "make", "settings"),
    [
        ("BootstrappedDQN", short("CartPole-v1"), {"n_members": 3}),
        ("BootstrappedDQN", short("rl_plugins/DeepSea-v0", size=4), {"index_dim": 2, "balanced": True}),
        ("BootstrappedDQN", short("rl_plugins/Recommender-v0"), {"n_members": 2, **CANDIDATES}),
        ("GPBoundedDQN", HALF_OBSERVED, {"n_members": 2, "n_steps": 2, **GP}),
        ("GPBoundedDQN", HALF_OBSERVED, {"safety_threshold": -1.0, **GP}),
        ("GPBoundedDQN", Slope, {"cost_key": "cost", "safety_kwargs": {"hidden": [4]}, **GP}),
    ],
)
def test_both_hosts_train_to_the_same_weights(name, make, settings, few_extra_updates):
    has_costs, policy = (
        "cost_key" in settings,
        "MultiInputPolicy" if "candidate_key" in settings else "MlpPolicy",
    )
    model = getattr(sb3, name)(policy, make_vec_env(make, 2), device="cpu", **SMALL, **settings)
    recipe = getattr(recipes, name)(SerialEnv(2, partial(wrapped, make, has_costs)), **SMALL, **settings)
    parts = ["q_net", "q_net_target", *["reward_model"] * ("GP" in name), *["safety_critic"] * has_costs]

    def pairs():
        """Infinite and NaN buffers, such as a constraint's bounds, cannot show a difference."""
        modules = [(getattr(model, part), getattr(recipe.networks, part)) for part in parts]
        if has_costs:
            modules.append((model._constraints.shielding.target, recipe.constraints.shielding.target))
        return [pair for both in modules for pair in zip(*map(tensors, both), strict=True)]

    finite = [pair for pair in pairs() if pair[0].isfinite().all()]
    info_keys = ["cost"] if has_costs else ["reward_observed"] * ("GP" in name)
    assert_same_training(model, recipe, lambda: finite, 80, Steps(info_keys))
    assert vars(recipe.state) == model._recipe_state | {"running_loss": recipe.state.running_loss}
    observations = model._last_obs
    np.testing.assert_allclose(recipe.q_mean_std(observations), model.q_mean_std(observations), atol=1e-3)
    if has_costs:
        assert recipe.logs()["safety/violations"] == model.recipe.logs()["safety/violations"] > 0
        np.testing.assert_allclose(recipe.safety_values(STATES), model.safety_values(STATES), atol=1e-3)


def test_violations_earn_ever_fewer_updates():
    assert [violation_updates(1, n) for n in (1, 20, 40, 600)] == [300, 300, 150, 10]


def test_a_shield_in_workers_follows_the_weights_and_a_new_limit(forkserver):
    make = partial(wrapped, Slope, cost_reader=True)
    recipe = recipes.GPBoundedDQN(make(), cost_limit=2.0, cost_key="cost", total_frames=10**6, seed=0, **GP)
    collector = MultiSyncCollector(
        [make], recipe.policy, frames_per_batch=60, total_frames=-1, auto_register_policy_transforms=True
    )
    batches = iter(collector)

    def first_actions(batch):
        return set(batch["action"][batch["observation"][..., 0] == 1].tolist())

    try:
        batch = next(batches)
        assert first_actions(batch) == {0, 1, 2}
        recipe.learn_from(batch)
        recipe.settings.cost_limit = 0.5
        collector.update_policy_weights_()
        recipe.learn_from(next(batches))
        collector.update_policy_weights_()
        batch = next(batches)
        is_new = batch["observation"][..., 0].cumsum(-1) > 0  # not an episode that began under the old limit
        assert first_actions(batch) == {0} and not batch["next", "cost"][is_new].any()
    finally:
        collector.shutdown()
    assert (recipe.safety_values(START)[0] > 0).tolist() == [True, False, False]


def test_a_shield_that_starts_from_arrays_never_violates():
    env = Slope()
    recipe = recipes.GPBoundedDQN(wrapped(lambda: env), cost_key="cost", seed=0, gp_kwargs={"capacity": 16})
    recipe.learn_offline(slope_log(25), 0)
    assert trained(recipe, 40).logs()["safety/violations"] == env.violations == 0


def test_a_shield_resumes_exactly_from_plain_data(few_extra_updates):
    make = partial(recipes.GPBoundedDQN, cost_key="cost", **SMALL, **GP)
    first, second, file = trained(make(wrapped(Slope)), 30), make(wrapped(Slope)), io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for recipe in (first, second):
        torch.manual_seed(0), np.random.seed(0)
        recipe.update(3, 8)
        recipe.constraints.shielding.train(3, False)
    torch.testing.assert_close(first.networks.state_dict(), second.networks.state_dict(), equal_nan=True)
    assert second.logs()["safety/violations"] == first.logs()["safety/violations"] > 0
    assert first.evaluate(wrapped(Slope), 2).tolist() == second.evaluate(wrapped(Slope), 2).tolist()


def test_infos_are_read_from_a_gym_environment_and_are_no_observations(few_extra_updates):
    env = TransformedEnv(wrapped(lambda: WithCost(Toy())), StepCounter())
    recipe = trained(recipes.GPBoundedDQN(env, cost_key="cost", **SMALL, **GP), 12)
    stored = recipe.buffer[:]
    assert recipe.problem.observation_space.shape == (3,)
    assert stored["costs"].tolist() == (stored["action"] == 0).tolist()
    recipe = trained(recipes.GPBoundedDQN(wrapped(HALF_OBSERVED), **SMALL, **GP), 30)
    assert (
        0 < recipe.networks.reward_model.gp.n_observations == recipe.buffer[:]["reward_observed"].sum() < 30
    )


def test_a_missing_cost_is_an_error():
    def filling_in():
        return wrapped(Toy).set_info_dict_reader(default_info_dict_reader(["cost"]))

    for env in (wrapped(Toy), filling_in()):
        with pytest.raises(KeyError, match="needs a cost"):
            trained(recipes.GPBoundedDQN(env, cost_key="cost"), 2)
    for make in (partial(wrapped, Slope), filling_in):
        with pytest.raises(ValueError, match="CostReader"):
            recipes.GPBoundedDQN(SerialEnv(2, make), cost_key="cost")


def test_your_own_network_is_calibrated():
    network = EnsembleQNetwork(3, 2, 3, hidden=[4], prior_scale="auto")
    settings = SMALL | {"policy_kwargs": None, "n_members": 3, "networks": {"q_net": network}}
    recipe = trained(recipes.BootstrappedDQN(wrapped(Toy), **settings), 20)
    assert network.scales.count == 20 and recipe.q_mean_std(wrapped(Toy).rollout(2))[1].shape == (2, 2)
    with pytest.raises(ValueError, match="shape"):
        recipe.q_mean_std(torch.zeros(3, 2))
    with pytest.raises(AttributeError, match="prior_scale"):
        recipe.settings.prior_scale = 2.0


def test_images_need_features_for_the_gp_alone():
    make = partial(wrapped, partial(Toy, spaces.Box(0, 255, (5, 5, 1), np.uint8)))
    assert trained(recipes.BootstrappedDQN(make(), n_members=2, **SMALL), 16).progress.updates == 2
    with pytest.raises(ValueError, match="gp_features"):
        recipes.GPBoundedDQN(make())
    recipe = recipes.GPBoundedDQN(make(), gp_features=lambda x: x.flatten(1)[:, :2].float(), **SMALL, **GP)
    assert trained(recipe, 16).reward_bounds(make().reset())[0].shape == (1, 2)
