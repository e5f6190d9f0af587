"""PPO, A2C and both forms of Option-Critic train to the same weights in both hosts."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, SerialEnv

from rl_plugins import recipes, sb3
from rl_plugins.modules import Option
from tests.recipes.parity import Steps, assert_same_training, tensors
from tests.support import Clock, Toy

N_STEPS = 8
EPOCHS = {"batch_size": 8, "n_epochs": 2}
MEMORY = {"lstm_hidden_size": 4, "sequence_length": 3}
LEAN = Option(lambda x: x[2] > 0, 0.3, lambda x: x[0] > 0)
MASKED = {"action_mask_key": "action_mask"}


def short(name):
    return partial(gym.make, name, max_episode_steps=6)


CART, PENDULUM = short("CartPole-v1"), short("Pendulum-v1")
PARTS, BITS = (partial(Toy, action_space=x) for x in (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)))


class Masked(gym.Env):
    """Three actions, of which a random one is forbidden."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), x=spaces.Box(-1, 1, (2,)))
    action_space = spaces.Discrete(3)

    def _observe(self):
        self.mask = (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
        return {"x": self.np_random.uniform(-1, 1, 2).astype(np.float32), "action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        assert self.mask[action]
        self.time += 1
        return self._observe(), float(action), False, self.time == 5, {}


def torchrl_env(make, n_envs=2):
    return SerialEnv(n_envs, lambda: GymWrapper(make(), categorical_action_encoding=True))


def both(name, env, memory=None, policy_kwargs=None, **settings):
    settings = {"seed": 0, "n_steps": N_STEPS, "learning_rate": 3e-3, **settings}
    shape = {"net_arch": [4], **(policy_kwargs or {})}
    policy = f"{'MultiInput' if env is Masked else 'Mlp'}{'Lstm' if memory else ''}Policy"
    model = getattr(sb3, name)(
        policy, make_vec_env(env, 2), policy_kwargs=shape | (memory or {}), device="cpu", **settings
    )
    return model, getattr(recipes, name)(
        torchrl_env(env), policy_kwargs=shape | {"memory": memory}, **settings
    )


class RolloutSteps(Steps):
    def agent_entries(self):
        found, entries = self.locals, dict(self.locals["columns"])
        for theirs, ours in {
            "log_probs": "action_log_prob",
            "options": "option",
            "previous_options": "previous_option",
            "switched": "option_switched",
            "epsilons": "option_epsilon",
        }.items():
            if theirs in entries:
                entries[ours] = entries.pop(theirs)
        if isinstance(self.model.action_space, spaces.Box):
            entries["unclipped_action"] = found["actions"]
        return entries


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("PPO", CART, {**EPOCHS, "clip_range_vf": 0.05, "clip_range": recipes.Linear(0.05, 0.01)}),
        ("PPO", PENDULUM, {"batch_size": 8, "n_epochs": 5, "target_kl": 1e-4, "ent_coef": 0.1}),
        ("PPO", CART, {**EPOCHS, "memory": MEMORY}),
        ("PPO", Masked, {**EPOCHS, **MASKED, "ent_coef": 0.1}),
        ("A2C", Clock, {"gae_lambda": 0.5, "normalize_advantage": True}),
        ("A2C", PARTS, {"use_rms_prop": False, "ent_coef": 0.1}),
        ("A2C", BITS, {"loss_function": "smooth_l1", "ent_coef": 0.1}),
    ],
)
def test_actor_critics(name, env, settings):
    model, recipe = both(name, env, **settings)

    def pairs():
        theirs, ours = model.policy, recipe.networks.actor_critic
        actor = [*tensors(theirs.mlp_extractor.policy_net), *tensors(theirs.action_net)]
        yield from zip(
            [theirs.log_std, *actor] if env is PENDULUM else actor, tensors(ours.actor), strict=True
        )
        critic = [*tensors(theirs.mlp_extractor.value_net), *tensors(theirs.value_net)]
        yield from zip(critic, tensors(ours.critic), strict=True)
        if ours.memory is not None:
            yield from zip(tensors(theirs.memory), tensors(ours.memory), strict=True)

    assert_same_training(model, recipe, pairs, 64, RolloutSteps(), batch_size=N_STEPS // 2)
    assert_same_logs(model, recipe)
    assert "target_kl" not in settings or recipe.progress.updates < 20


def assert_same_logs(model, recipe):
    theirs, ours = model.recipe.logs(), recipe.logs()
    assert theirs.keys() == ours.keys()
    for name in theirs.keys() - {"rollout/exploration_rate"}:
        assert ours[name] == pytest.approx(theirs[name], rel=1e-2, abs=1e-4), name


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("OptionCritic", CART, {"deliberation_cost": 0.1, "tau": 0.5, "target_update_interval": 2}),
        ("OptionCritic", CART, {"options": [LEAN], "option_duration": 3, "memory": MEMORY}),
        ("OptionCritic", PARTS, {"state_value": "epsilon_greedy"}),
        ("OptionCritic", Masked, {**MASKED, "options": [Option(lambda x: 0, 0.5)]}),
        ("ProximalOptionCritic", PENDULUM, {**EPOCHS, "clip_range_vf": 0.1, "target_kl": 1e-3}),
        ("ProximalOptionCritic", CART, {**EPOCHS, "options": [LEAN], "option_duration": 3}),
        ("ProximalOptionCritic", CART, {**EPOCHS, "memory": MEMORY}),
    ],
)
def test_option_critics(name, env, settings):
    model, recipe = both(name, env, **settings)
    for optimizer in (model.policy.optimizer, recipe.networks.optimizer):
        optimizer.param_groups[0]["eps"] = 1e-4  # or a gradient that is only rounding error is a full step

    def pairs():
        return zip(model.policy.parameters(), recipe.networks.parameters(), strict=True)

    assert_same_training(model, recipe, pairs, 64, RolloutSteps(), batch_size=N_STEPS // 2)
    assert_same_logs(model, recipe)


def trained(recipe, frames):
    recipe.trainer(total_frames=frames, progress_bar=False).train()
    return recipe


def test_the_default_networks_start_as_sb3s_do():
    networks = recipes.PPO(torchrl_env(PENDULUM)).networks.actor_critic
    layers = [x for x in networks.modules() if isinstance(x, nn.Linear)]
    gains = [torch.linalg.svdvals(layer.weight.detach()) for layer in layers]
    for found, gain in zip(gains, [2**0.5, 2**0.5, 0.01, 2**0.5, 2**0.5, 1], strict=True):
        assert found.tolist() == pytest.approx([gain] * len(found), rel=1e-4)
    assert not any(layer.bias.any() for layer in layers) and not networks.actor.log_std.any()


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("PPO", PENDULUM, {"policy_kwargs": {"state_dependent_std": True}}),
        ("PPO", PARTS, {"policy_kwargs": {"memory": MEMORY}, "compile": "trace"}),
        ("PPO", BITS, {}),
        ("PPO", Masked, {"compile": "trace"}),
        ("ProximalOptionCritic", Masked, {"policy_kwargs": {"memory": MEMORY}}),
    ],
)
def test_training_finds_the_probabilities_that_acting_had(name, env, settings):
    recipe = getattr(recipes, name)(
        torchrl_env(env), seed=0, learning_rate=0.0, n_steps=8, **EPOCHS, **settings
    )
    for parameter in recipe.networks.parameters():
        parameter.data.normal_(0, 0.2)
    assert trained(recipe, 32).last_update.outputs["kl_approx"] < 1e-9
    assert recipe.learner.n_graphs == ("compile" in settings)
    assert len(recipe.evaluate(torchrl_env(env), 3)) == 3


def test_a_rollout_is_whole_batches_so_that_no_step_is_stale():
    recipe = recipes.A2C(env := torchrl_env(CART), n_steps=5, total_frames=100)
    counts = []
    for length in (3, 3, 12):
        recipe.learn_from(env.rollout(length, recipe.policy, break_when_any_done=False))
        counts.append((recipe.progress.updates, recipe.buffer is not None and len(recipe.buffer)))
    assert counts == [(0, False), (1, 6), (2, 12)]


def test_your_own_actor_trains_beside_the_default_critic():
    before = (actor := nn.Linear(4, 2)).weight.clone()
    trained(recipes.A2C(torchrl_env(CART), networks={"actor": actor}), 10)
    assert not torch.equal(actor.weight, before)
    with pytest.raises(ValueError, match="actor's logits"):
        trained(recipes.A2C(torchrl_env(CART), networks={"actor": nn.Linear(4, 3)}), 10)


def test_epsilon_falls_from_rollout_to_rollout():
    recipe = recipes.OptionCritic(env := torchrl_env(CART), n_steps=4, total_frames=32)
    recipe.settings.exploration_final_eps = 0.2
    batches = Collector(env, recipe.policy, frames_per_batch=8, auto_register_policy_transforms=True)
    for expected, batch in zip((1.0, 0.6, 0.2, 0.2), batches, strict=False):
        recipe.learn_from(batch)
        assert recipe.buffer["option_epsilon"].unique().tolist() == pytest.approx([expected])


def test_options_can_be_added_and_taken_out():
    recipe = trained(recipes.OptionCritic(torchrl_env(CART), seed=0, n_options=2, n_steps=16), 32)
    observations = torch.randn(5, 4)
    values = recipe.networks.network(observations)[0]
    recipe.add_options([LEAN, recipe.option(0)], n_learned=1)
    assert recipe.option_names == ["learned 0", "learned 1", "learned 2", "given 0", "given 1"]
    torch.testing.assert_close(recipe.networks.network(observations)[0][:, :2], values)
    recipe.settings.exploration_final_eps = 1.0
    assert set(trained(recipe, 128).buffer["option"].flatten().tolist()) >= {2, 4}
