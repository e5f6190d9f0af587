"""A deployed belief notices that its task has changed."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from tensordict.nn import TensorDictSequential
from torchrl.envs import GymWrapper, InitTracker
from torchrl.modules import RandomPolicy

from rl_plugins import recipes, sb3
from rl_plugins.envs import TaskCycle
from rl_plugins.functional.task_inference import windows_and_following
from rl_plugins.modules import (
    ContextFeatures,
    DeterministicContextEncoder,
    FactorEncoder,
    StepPredictor,
    TaskBelief,
    TaskLatent,
)
from rl_plugins.modules.meta.change import ChangeTest


def mean_reward_test(scale=0.1):
    """Rows are (s, r). z is their mean reward, and so is the prediction."""
    encoder, predictor = DeterministicContextEncoder(2, 1, []), StepPredictor(1, 0, 1, [])
    encoder.network[0].load_state_dict({"weight": torch.tensor([[0.0, 1]]), "bias": torch.zeros(1)})
    bias = torch.tensor([0, math.log(math.expm1(scale - 0.02))])
    predictor.network[0].load_state_dict({"weight": torch.tensor([[0.0, 1, 0], [0, 0, 0]]), "bias": bias})
    predictor.reward_moments.num_batches_tracked.fill_(1000)
    return ChangeTest(encoder, predictor.eval())


@torch.no_grad()
def follow(test, rewards):
    """The belief's mean and the surprise after each reward."""
    belief, found = test.prior_belief(), []
    for reward in rewards:
        belief = test.update(belief, torch.tensor([[0.0, reward]]), None)
        found.append((test.encoder.posterior(belief[:2])[0].item(), belief[-1].item()))
    return np.array(found).T


def test_the_predictor_has_worked_values():
    predictor = StepPredictor(1, 4, 1, [])
    predictor.network[0].weight.data.zero_()
    predictor.network[0].bias.data.copy_(torch.tensor([1.0] * 5 + [math.log(math.expm1(0.48))] * 5))
    found = predictor(torch.zeros(1), torch.ones(1), torch.tensor([[9.0, 2, 1, 1, 1, 4]]))
    assert found.item() == pytest.approx(2 + math.log(0.5) + (6 + 4 * math.log(0.5)) / 2)


def test_a_rival_that_predicts_better_replaces_the_belief():
    means, surprises = follow(mean_reward_test(), [1.0] * 60 + [-1.0] * 30)
    assert surprises[:3] == pytest.approx([-0.0125, -0.025, -0.0375])  # the two are alike
    (switch,) = np.flatnonzero(surprises > 1)
    assert 71 <= switch < 76
    assert np.diff(surprises[switch - 2 : switch + 1]) == pytest.approx(0.0875)
    assert means[switch - 1] > 0.6 > 0 > means[switch]


@settings(max_examples=5)
@given(st.integers(0, 999), st.floats(0.05, 2))
def test_noise_and_a_wild_reading_raise_no_alarm(seed, scale):
    rewards = np.random.default_rng(seed).laplace(1, scale, 100)
    rewards[50] += 20 * scale
    means, surprises = follow(mean_reward_test(scale), rewards.tolist())
    assert surprises.max() < 1
    assert means[-1] == pytest.approx(rewards.mean(), abs=1e-4)


def test_an_untrained_predictor_changes_no_belief():
    (test := mean_reward_test()).predictor.reward_moments.num_batches_tracked.fill_(999)
    means, surprises = follow(test, [1.0] * 30 + [-1.0] * 20)
    assert (means[-1], surprises.any()) == (pytest.approx(0.2), False)


def test_the_predictor_learns_the_steps_after_runs_of_every_length():
    mask, lengths = torch.arange(12) < torch.tensor([[12], [5], [0]]), set()
    for turn in torch.arange(200.0):
        window, steps, is_real = windows_and_following(mask, 3, turn)
        for size, run, after, real in zip((12, 5, 0), window, steps, is_real, strict=True):
            end, length = int(after[0]), int(run.sum())
            assert run.nonzero().flatten().tolist() == list(range(end - length, end))
            assert after[real].tolist() == list(range(end, min(end + 3, size)))
            lengths.add(length)
    assert lengths >= set(range(11))


def small_model(kind, **settings):
    env, tasks = make_vec_env("rl_plugins/Point-v0", 2), [[1, 0], [0, 1]]
    settings |= {"learning_starts": 40, "tasks_per_update": 2, "policy_kwargs": {"net_arch": [4]}}
    return kind("MlpPolicy", env, tasks, seed=0, device="cpu", **settings).learn(48)


@pytest.fixture(scope="module", params=[sb3.PEARL, sb3.VariBAD])
def model(request):
    return small_model(request.param)


def test_its_term_reaches_the_predictor_alone_and_no_other_term_does(model):
    own, batch = set(model.policy.predictor.parameters()), model.recipe.sample(4)
    for is_own in (True, False):
        model.policy.zero_grad()
        terms = model.recipe.loss(batch.clone())
        chosen = [x for x in terms.keys() if x.startswith("loss") and (x == "loss_predictor") == is_own]  # noqa: SIM118
        sum(terms[name] for name in chosen).backward()
        reached = {x for x in model.policy.parameters() if x.grad is not None}
        assert reached == own if is_own else not reached & own


def test_observe_and_an_export_replace_the_belief_and_give_the_surprise(model):
    model.policy.predictor.reward_moments.num_batches_tracked.fill_(1000)
    state, size = model.adapt(model.env, [1, 1], 1), model.policy.encoder.belief_size
    state[0][0, size:-1], state[0][0, -1] = 0, 0.999
    model.policy.predictor.forward = lambda mean, *_: torch.stack(
        [9 + 0 * mean[::2, :1], 0 * mean[1::2, :1]], 1
    )
    step = {"observation": np.float32([[0, 0]]), "action": np.float32([[0, 0]]), "reward": np.float32([-1])}
    step["next_observation"] = step["observation"]
    after, fresh = model.observe(state, **step), model.observe(None, **step)
    assert model.surprise(after) == pytest.approx([1.0865])
    np.testing.assert_allclose(after[0][:, :size], fresh[0][:, :size], rtol=1e-5)

    exported, tensors = model.export(), [torch.tensor(x) for x in step.values()]
    del model.policy.predictor.forward
    assert exported.surprise(exported.observe(tuple(map(torch.tensor, state)), *tensors)) == pytest.approx(
        1.0865
    )


@pytest.mark.parametrize("kind", [TaskBelief, TaskLatent])
def test_a_composed_policy_follows_a_change_of_task(kind):
    encoder, predictor = FactorEncoder(2, 2, 1, [4]), StepPredictor(4, 0, 1, [])
    predictor.reward_moments.num_batches_tracked.fill_(1000)
    predictor.forward = lambda *_: torch.tensor([[9.0], [0]])  # the rival always predicts better
    policy, size = kind(encoder, predictor=predictor), encoder.belief_size
    env = GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0"), [[1, 0]])).append_transform(InitTracker())
    env = env.append_transform(policy.make_tensordict_primer())
    acting = TensorDictSequential(policy, RandomPolicy(env.action_spec))
    steps = env.rollout(26, acting, break_when_any_done=False)
    assert steps["task_surprise"][:14, 0].tolist() == pytest.approx([0.0875 * n for n in (*range(13), 1)])
    assert steps["task_belief"][23:, 0].tolist() == [23, 12, 13]  # how many steps the belief holds
    if kind is TaskBelief:
        torch.testing.assert_close(steps["task_latent"], encoder.summary(steps["task_belief"][:, :size]))


def test_a_saved_state_of_the_encoder_alone_still_acts(model):
    belief, *others = state = model.adapt(model.env, [1, 1], 1)
    older = (belief[:, : model.policy.encoder.belief_size], *others)
    actions = [model.predict(np.float32([0, 0]), x, deterministic=True)[0] for x in (state, older)]
    np.testing.assert_equal(*actions)
    assert model.surprise(older) == model.surprise(None) == 0
    with pytest.raises(ValueError, match="belief"):
        model.export().surprise(tuple(map(torch.tensor, older)))
    if not others:  # np.savez makes one array of it
        np.testing.assert_equal(
            model.predict(np.float32([0, 0]), np.array(state), deterministic=True)[0], actions[0]
        )


class Recurrent(torch.nn.Module):
    """Takes one batch dimension at most, and counts its passes in training."""

    def __init__(self, in_features, latent_dim):
        super().__init__()
        self.gru, self.norm = (
            torch.nn.GRU(in_features, latent_dim, batch_first=True),
            torch.nn.BatchNorm1d(latent_dim),
        )
        self.window = 4

    def forward(self, rows, mask):
        last = self.gru(rows)[0][..., -1, :]
        mean = self.norm(last.reshape(-1, last.shape[-1])).reshape(last.shape)
        return mean, torch.ones_like(mean)


def test_a_users_recurrent_encoder_is_deployed_and_keeps_its_statistics():
    model = small_model(sb3.PEARL, encoder=Recurrent)
    assert model.policy.encoder.module.norm.num_batches_tracked == model.learner.n_updates > 0
    state = model.observe(None, np.zeros((3, 2)), np.zeros((3, 2)), np.zeros(3), np.zeros((3, 2)))
    assert model.surprise(state).shape == (3,)


def test_rows_in_a_users_own_layout_get_no_predictor():
    class Longer(ContextFeatures):
        def forward(self, transitions):
            return torch.nn.functional.pad(super().forward(transitions), (1, 0))

    env = GymWrapper(TaskCycle(gym.make("rl_plugins/Point-v0"), [[1, 0]]))
    encoder = DeterministicContextEncoder(8, 2, [], features=Longer(True))
    recipe = recipes.PEARL(env, networks={"encoder": encoder}, learning_starts=20, tasks_per_update=2)
    recipe.trainer(total_frames=24, progress_bar=False).train()
    assert recipe.progress.updates == 1
    with pytest.raises(ValueError, match="rows of its own"):
        (exported := recipe.export()).surprise(exported.initial_state())
