"""Every algorithm but the four drop-ins learns alike in any units, in both hosts."""

from functools import cache, partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDict
from torchrl.envs import GymEnv, GymWrapper

from rl_plugins import builders, modules, objectives, recipes, sb3
from rl_plugins.envs import TaskCycle
from tests.recipes.test_every_recipe import RECIPES
from tests.sb3.test_contract import SETTINGS, make
from tests.support import Toy, snapshot


class Units(NamedTuple):
    """A reading is (x + offset) · scale. So is an action, and a reward or a cost is r · reward."""

    scales: tuple = (1, 1, 1)
    offsets: tuple = (0, 0, 0)
    action_scale: float = 1
    action_offset: float = 0
    reward: float = 1


class Cart(gym.Env):
    """Its columns are a position, a reading that is rarely on, and a constant. It keeps its actions."""

    def __init__(self, units, continuous):
        self.units, self.goal, self.pushes = units, 0.5, []
        box = partial(spaces.Box, -np.inf, np.inf)
        self.observation_space = spaces.Dict(position=box((1,)), others=box((2,)), phase=spaces.Discrete(2))
        low, high = ((end + units.action_offset) * units.action_scale for end in (-1, 1))
        self.action_space = spaces.Box(low, high, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.position, self.time = (
            (options or {}).get("task", self.goal),
            self.np_random.normal(),
            0,
        )
        return self.reading(), {"cost": 0.0}

    def reading(self):
        x = np.float32(
            (np.array([self.position, self.time == 4, 1]) + self.units.offsets) * self.units.scales
        )
        return {"position": x[:1], "others": x[1:], "phase": self.time % 2}

    def step(self, action):
        units = self.units
        push = action[0] / units.action_scale - units.action_offset if np.ndim(action) else int(action) - 1
        self.pushes.append(push)
        self.position, self.time = self.position + 0.3 * push, self.time + 1
        reward, cost = -abs(self.position - self.goal) * units.reward, (self.position - 9) * units.reward
        return self.reading(), float(reward), False, self.time == 6, {"cost": float(cost)}


REPLAY = {"learning_starts": 16, "batch_size": 8, "train_freq": 4, "buffer_size": 100}
META = REPLAY | {"tasks_per_update": 2}
GP = REPLAY | {"gp_kwargs": {"capacity": 16, "update_interval": 4, "fit_interval": None}}
# name: (algorithm, whether actions are continuous, settings)
CASES = {
    "XQC": ("XQC", True, REPLAY | {"n_steps": 2}),
    "BootstrappedDQN": ("BootstrappedDQN", False, REPLAY | {"n_members": 2}),
    "GPBoundedDQN": ("GPBoundedDQN", False, GP | {"act": "optimistic"}),
    "GPBoundedDQN-shield": ("GPBoundedDQN", False, GP | {"cost_key": "cost"}),
    "OptionDQN": ("OptionDQN", False, REPLAY | {"n_discovered": 2}),
    "OptionDQN-goals": ("OptionDQN", False, REPLAY | {"discover": "goals", "goal_updates_per_step": 0.1}),
    "OptionCritic": ("OptionCritic", True, {"n_steps": 8, "deliberation_cost": 0.1}),
    "ProximalOptionCritic": (
        "ProximalOptionCritic",
        True,
        {"n_steps": 16, "n_epochs": 2, "option_duration": 3},
    ),
    "PEARL": ("PEARL", True, META | {"context_size": 4, "base": "xqc"}),
    "VariBAD": ("VariBAD", True, META | {"trial_episodes": 1, "warmup_repeat": 0}),  # or 16 steps hardly vary
}


@cache
def trained(case, host, units):
    """The weights after a short run, and its actions in [-1, 1]."""
    name, continuous, own = CASES[case]
    own = own | {"seed": 0, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [8]}}
    if "deliberation_cost" in own:
        own["deliberation_cost"] *= units.reward
    cart, tasks = Cart(units, continuous), [-1.0, 1.0] if "tasks_per_update" in own else None
    if host == "sb3":
        own |= {} if tasks is None else {"train_tasks": tasks}
        model = getattr(sb3, name)("MultiInputPolicy", make_vec_env(lambda: cart), device="cpu", **own)
        networks = model.learn(48).policy
    else:
        env = GymWrapper(cart if tasks is None else TaskCycle(cart, tasks), categorical_action_encoding=True)
        recipe = getattr(recipes, name)(env, observation_keys=list(cart.observation_space), **own)
        recipe.trainer(total_frames=48, progress_bar=False).train()
        networks = recipe.networks
    return torch.nn.utils.parameters_to_vector(networks.parameters()).detach(), np.array(cart.pushes[-48:])


def test_every_algorithm_but_the_drop_ins_has_a_case():
    assert {name for name, *_ in CASES.values()} == set(RECIPES) - {"DQN", "SAC", "PPO", "A2C"}


sizes = st.sampled_from([1e-6, 3e-2, 700.0, 1e8])
offsets = st.sampled_from([-3.0, 20.0, 0.0])


@pytest.mark.parametrize("host", ["sb3", "torchrl"])
@pytest.mark.parametrize("case", CASES)
@settings(max_examples=2, phases=[Phase.generate])
@given(units=st.builds(Units, st.tuples(*[sizes] * 3), st.tuples(*[offsets] * 3), sizes, offsets, sizes))
def test_units_do_not_change_the_run(case, host, units):
    (weights, actions), (expected, expected_actions) = (
        trained(case, host, units),
        trained(case, host, Units()),
    )
    np.testing.assert_allclose(actions, expected_actions, atol=0.01)
    # Adam turns a gradient that is only rounding error into a full step, so a few weights may differ.
    assert (weights - expected).abs().quantile(0.9) < 2e-4


def test_what_vec_normalize_scales_is_left_as_it_gives_it():
    env = make_vec_env(lambda: Cart(Units((500, 500, 500), reward=500), continuous=False))
    model = sb3.OptionDQN("MultiInputPolicy", VecNormalize(env, norm_obs_keys=["position"]), **REPLAY).learn(
        40
    )
    seen = model.policy.q_net.features.scale(
        {"position": torch.tensor([9.0]), "others": torch.tensor([500.0, 500])}
    )
    assert seen["position"] == 9 and 0.5 < seen["others"][0] <= 2 and model.recipe.reward_unit() == 1


@pytest.mark.parametrize("name", ["OptionDQN", "OptionCritic", "GPBoundedDQN"])
def test_values_are_reported_in_the_environments_units(name):
    def values(units):
        cart, own = Cart(units, name == "OptionCritic"), CASES[name][2] | {"seed": 0}
        own.pop("deliberation_cost", None)
        model = getattr(sb3, name)("MultiInputPolicy", cart, device="cpu", **own).learn(24)
        ask = model.q_bounds if name == "GPBoundedDQN" else model.inspect_options
        return ask(cart.reading())[0]

    np.testing.assert_allclose(values(Units(reward=1024)), 1024 * values(Units()), rtol=1e-3)


class Scaling(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.scale = modules.ObservationScale(space)

    def forward(self, observation):
        return self.scale(observation)


@pytest.mark.parametrize("prior_scale", ["auto", 3.0, 0])
def test_a_scale_in_your_own_extractor_is_measured(prior_scale):
    own = REPLAY | {"n_members": 2, "policy_kwargs": {"features_extractor_class": Scaling}}
    model = sb3.BootstrappedDQN("MlpPolicy", Toy(spaces.Box(990, 1010, (3,))), prior_scale=prior_scale, **own)
    for part in model.learn(40).policy.modules():
        if isinstance(part, Scaling):
            assert 0.3 < part(torch.full((3,), 1010.0)).mean() < 2


@pytest.mark.parametrize("name", ["OptionDQN", "OptionCritic", "XQC"])
def test_a_subclass_with_its_own_train_is_not_left_blind(name):
    kind = type("Own", (getattr(sb3, name),), {"train": lambda *_, **__: None})
    model = kind("MultiInputPolicy", Cart(Units(), CASES[name][1]), **CASES[name][2]).learn(24)
    scale = next(part for part in model.policy.modules() if isinstance(part, modules.ObservationScale))
    assert scale({"position": torch.tensor([9.0]), "others": torch.zeros(2)})["position"] > 0.5


@pytest.mark.parametrize(
    ("name", "own"), [("OptionDQN", {"dueling": True}), ("GPBoundedDQN", {}), ("OptionCritic", {})]
)
def test_values_stay_when_a_rare_prize_changes_the_unit(name, own):
    cart = Cart(Units(), CASES[name][1])
    model = getattr(sb3, name)("MultiInputPolicy", cart, **CASES[name][2] | own).learn(24)
    ask, unit = (
        model.q_bounds if name == "GPBoundedDQN" else model.inspect_options,
        float(model.recipe.reward_unit()),
    )
    before, prizes = ask(cart.reading())[0], {"reward": torch.full((8,), 1e4), "terminated": torch.ones(8)}
    model.recipe.units._measure_rewards(TensorDict(next=prizes), "reward", in_order=True)
    assert model.recipe.reward_unit() > 1000 * unit
    np.testing.assert_allclose(ask(cart.reading())[0], before, rtol=1e-3, atol=1e-6)


def test_loading_one_network_leaves_the_scales_of_the_others():
    model = sb3.XQC("MultiInputPolicy", Cart(Units(), True), **REPLAY).learn(24)
    before = snapshot(model.policy)
    critic = {name: value for name, value in before.items() if name.startswith("critic.")}
    model.set_parameters({"policy": critic}, exact_match=False)
    torch.testing.assert_close(snapshot(model.policy), before)


@pytest.mark.parametrize("algorithm", SETTINGS)
def test_loading_one_weight_changes_nothing_else(algorithm):
    model = make(algorithm).learn(64)
    for holder in (model.policy, model.learner.loss):
        before, (name, weight) = snapshot(holder), list(holder.named_parameters())[-1]
        assert holder.load_state_dict({name: weight}, strict=False).missing_keys
        torch.testing.assert_close(snapshot(holder), before)


@pytest.mark.parametrize("low", [0, -1])
def test_an_ensemble_scales_each_number_of_a_grid_that_it_flattens(low):
    """As older files have it."""
    model = sb3.BootstrappedDQN("MlpPolicy", Toy(spaces.Box(low, 1, (5, 5, 2))), n_members=2, buffer_size=9)
    assert model.policy.state_dict()["q_net.scales.inputs.0.centre"].shape == (5, 5, 2)


def test_a_loss_that_was_saved_without_the_actions_scale_keeps_their_units():
    env = GymEnv("Pendulum-v1")
    loss = objectives.SACLoss(*builders.build_sac(env), num_qvalue_nets=None, target_entropy=-1.0)
    state = {name: x for name, x in loss.state_dict().items() if not name.endswith((".centre", ".radius"))}
    assert [float(x) for name, x in loss.state_dict().items() if name.endswith(".radius")] == [2, 2]
    loss.load_state_dict(state)
    assert [float(x) for name, x in loss.state_dict().items() if name.endswith(".radius")] == [1, 1]
