"""What PEARL and VariBAD derive from the episodes that they see."""

import pickle
from functools import partial

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.envs import GymWrapper

from rl_plugins import recipes, sb3
from rl_plugins.envs import TaskCycle
from rl_plugins.modules import FactorEncoder

GOALS = [[0, 1], [1, 0]]
TINY = {"policy_kwargs": {"net_arch": [4]}}
point = partial(gym.make, "rl_plugins/Point-v0", max_episode_steps=5)


def recipe_of(kind=recipes.VariBAD, **settings):
    return kind(GymWrapper(TaskCycle(point(), GOALS)), **TINY, **settings)


def episode(length, observations=None, rewards=None, ends=True):
    seen = torch.randn(length, 2) if observations is None else observations
    paid = torch.arange(float(length))[:, None] if rewards is None else rewards
    done = (torch.arange(length) == length - ends)[:, None]
    after = {"observation": seen, "reward": paid, "critic_reward": paid, "done": done}
    steps = {"observation": seen, "action": torch.zeros(length, 2), "next": after}
    return TensorDict(steps, [length]).set(("next", "terminated"), torch.zeros_like(done))


@pytest.mark.parametrize(
    ("length", "gamma", "shape", "context"), [(20, 0.9, (16, 16), 40), (80, 0.95, (8, 32), 100)]
)
def test_the_discount_and_the_batch_follow_the_longest_episode(length, gamma, shape, context):
    recipe = recipe_of(recipes.PEARL)
    for each in (length, 3):
        recipe.keep(0, episode(each), True)
    recipe.update(1, None)
    assert recipe.loss.value_estimator.gamma.item() == pytest.approx(gamma)
    assert recipe.logs()["train/gamma"] == pytest.approx(gamma)
    assert recipe.last_batch["action"].shape[:2] == shape
    assert recipe.last_batch["context_mask"].shape == (shape[0], context)


def test_given_settings_hold():
    recipe = recipe_of(gamma=0.0, tasks_per_update=4, learning_starts=0)
    recipe.keep(0, episode(80), True)
    assert (recipe.discount, recipe.derived.batch_size, recipe.is_warming_up()) == (0, 64, False)


@pytest.mark.parametrize("kind", [sb3.PEARL, sb3.VariBAD])
def test_a_loaded_model_or_buffer_gives_the_same_discount(kind, tmp_path):
    first, second = (kind("MlpPolicy", make_vec_env(point, 2), GOALS, **TINY) for _ in range(2))
    first.learn(40).save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "buffer")
    second.load_replay_buffer(tmp_path / "buffer")
    second._setup_learn(1)
    second.train(1, second.batch_size)
    for model in (first, second, kind.load(tmp_path / "model")):
        assert model.recipe.discount == pytest.approx(0.8)


def test_actions_are_random_for_500_episodes_whose_rewards_vary_and_workers_learn_of_the_end():
    recipe, varied = recipe_of(), episode(2)
    recipe.progress.steps = 1004
    recipe.policy.publish_progress()
    worker = pickle.loads(pickle.dumps(recipe.policy))
    for steps in [*[varied] * 499, episode(2, rewards=torch.ones(2, 1)), episode(2, ends=False)]:
        recipe.derived.observe(steps, recipe.progress)
    assert recipe.is_warming_up() and recipe.updates_due(4) == 1
    recipe.derived.observe(varied, recipe.progress)
    assert not recipe.is_warming_up() and worker.recipe.is_warming_up()

    recipe.policy.publish_progress()
    worker.load_state_dict(recipe.policy.state_dict())
    state = (*recipe.agent().for_one_task().initial_state(1), torch.zeros(1, 2))
    worker.act(TensorDict(observation=torch.zeros(2)), state, torch.ones(1, dtype=torch.bool), True)
    assert not worker.recipe.is_warming_up()


def test_the_warm_up_ends_for_good_after_a_third_of_training():
    recipe, found = recipe_of(), []
    recipe.progress.steps = 1000
    for recipe.progress.remaining in (0.67, 0.66, 1):
        recipe.derived.observe(episode(2), recipe.progress)
        found.append(recipe.is_warming_up())
    assert found == [True, False, False]


def test_a_column_is_damped_to_the_share_of_episodes_in_which_it_moves():
    """The first column always moves. The second is ±1, and moves in one episode only."""
    recipe, swing, spreads = recipe_of(), torch.tensor([-1.0, 1] * 10), []
    for second in (swing, *(torch.full((20,), sign) for sign in (1.0, -1.0) * 3)):
        recipe.keep(0, episode(20, torch.stack([swing, second], -1)), True)
        spreads.append(
            [net.features.scale(torch.ones(2)) for net in (recipe.networks.actor, recipe.networks.critic)]
        )
    for n, share in ((1, 1), (3, 1 / 3), (7, 0.2)):
        assert_close(spreads[n - 1], [torch.tensor([0.5, 0.5 * share])] * 2)


@pytest.mark.parametrize(("kind", "second"), [(recipes.PEARL, "trace"), (recipes.VariBAD, False)])
def test_updates_are_not_compiled_until_episodes_have_shown_their_shape(kind, second):
    recipe = recipe_of(kind, compile="trace")
    for mode in (False, second):
        recipe.keep(0, episode(5), True)
        assert recipe.compile_mode() == mode
    recipe.end_trials()
    assert recipe.compile_mode() == "trace"


def test_the_reward_counts_as_much_as_all_of_the_dynamics():
    encoder = FactorEncoder(2, 1, 1, [], predicts="both")
    for parameter in encoder.decoders.parameters():
        parameter.data.zero_()
    row = torch.tensor([[0.0, 0, 0, 2, 1, 3]])  # s, a, r and s' - s
    assert encoder.prediction_error(encoder.prior_belief(1), row).item() == pytest.approx(4 + (1.5 + 7.5) / 2)
