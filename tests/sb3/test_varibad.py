import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.modules import RegressionEncoder
from rl_plugins.sb3 import PEARL, VariBAD, evaluate_adaptation
from tests.meta_support import Echo, Sign
from tests.sb3.runs import assert_same, each, tiny, weights


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ({}, {}),
        ({"discrete": True}, {"base": "dqn", "encoder": "recurrent"}),
        ({"discrete": True, "by_dynamics": True}, {"predicts": "dynamics", "encoder": "regression"}),
    ],
    ids=["rewards", "recurrent", "dynamics"],
)
def test_it_adapts_within_its_first_episode(kind, settings):
    """Every step pays ±1, the first by luck. A blind agent scores 0."""
    env = make_vec_env(Sign, 4, env_kwargs=kind)
    fast = {"learning_rate": 1e-2, "gamma": 0.5, "tau": 0.2, "learning_starts": 200, "batch_size": 4}
    model = VariBAD(
        "MlpPolicy", env, [-1, 1], policy_kwargs={"net_arch": [32]}, latent_dim=2, seed=0, **fast, **settings
    )
    first, second = evaluate_adaptation(model.learn(1200), env, [-1, 1], 2).mean(0)
    best = 4 if "by_dynamics" in kind else 5
    assert first > 0.7 * (best - 1) and second > 0.7 * best


def test_a_stored_trial_is_the_episodes_of_one_task_in_order():
    env = make_vec_env(Echo, 2, env_kwargs={"length": lambda task: 2 + task})
    model = tiny(VariBAD, env, train_tasks=[0, 1, 2], trial_episodes=2).learn(100)
    batch = model.replay_buffer.sample(50, 1)
    for rows, mask in zip(batch["context", "observation"], batch["context_mask"], strict=True):
        tasks, _, steps = rows[mask].long().T.tolist()
        length = 2 + tasks[0]
        assert set(tasks) == {tasks[0]} and len(steps) >= 2 * length
        assert steps == [i % length for i in range(len(steps))]


@pytest.mark.parametrize(("chance", "distinct"), [(0, 4), (1, 1)])
def test_warmup_repeats_actions_within_an_episode(chance, distinct):
    env = Echo()
    tiny(VariBAD, env, train_tasks=[0], learning_starts=20, warmup_repeat=chance).learn(12)
    episodes = np.reshape(env.actions, (3, 4))
    assert [len(set(each)) for each in episodes] == [distinct] * 3 and len(set(episodes[:, 0])) == 3


def test_the_encoder_learns_faster_unless_it_is_given_a_rate():
    for given, expected in ((None, 0.025), (0.5, 0.5)):
        model = tiny(VariBAD, learning_rate=0.01, encoder_learning_rate=given).learn(16)
        rates = {group["name"]: group["lr"] for group in model.policy.optimizer.param_groups}
        assert (rates["critic"], rates["encoder"]) == pytest.approx((0.01, expected))


def test_a_live_model_does_not_go_on_from_a_loaded_trial(tmp_path):
    model = tiny(VariBAD, Echo(), train_tasks=[1, 3], trial_episodes=2).learn(4)
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(8, reset_num_timesteps=False).load_replay_buffer(tmp_path / "buffer")
    buffer = model.learn(20, reset_num_timesteps=False).replay_buffer
    assert not buffer.sample(50, 1)["context", "observation"][..., 0].diff().any()


class Scaled(Sign):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def step(self, action):
        observation, reward, *others = super().step(action)
        return observation, self.scale * reward, *others


@each([PEARL, VariBAD])
def test_training_is_the_same_in_any_units_of_reward(algorithm):
    def trained(scale, wrap=lambda env: env):
        env = wrap(make_vec_env(lambda: Scaled(scale), 2))
        model = tiny(algorithm, env, train_tasks=[-1, 1], learning_starts=100).learn(40)
        model.train(5, 4)
        assert model.learner.n_updates == 5
        return {path: value for path, value in weights(model).items() if "reward_" not in path}

    expected = trained(1)
    for scale in (2**-12, 2**12):
        assert_same(trained(scale), expected)
    assert_same(trained(1, lambda env: VecNormalize(env, norm_obs=False)), expected)


def test_the_blind_baseline_keeps_the_prior():
    model = tiny(VariBAD, make_vec_env(Sign, 2), train_tasks=[-1, 1], encoder=None).learn(40)
    (belief,) = model.adapt(Sign(), 1)
    assert model.policy.encoder.summary(torch.from_numpy(belief[:, :1])).tolist() == [[0, 0, 1, 1]]


class Narrow(RegressionEncoder):
    def __init__(self, *sizes, **kwargs):
        super().__init__(*sizes, hidden=[3], **kwargs)


class Pooled(torch.nn.Linear):
    def forward(self, rows, mask):
        mean = super().forward(rows.sum(-2) / mask.sum(-1, keepdim=True))
        return mean, torch.ones_like(mean) / mask.sum(-1, keepdim=True)


@pytest.mark.parametrize(("algorithm", "encoder"), [(VariBAD, Narrow), (PEARL, Pooled)])
def test_a_users_encoder_trains_and_is_saved(algorithm, encoder, tmp_path):
    model = tiny(algorithm, make_vec_env(Sign, 2), train_tasks=[-1, 1], encoder=encoder)
    (own,) = (module for module in model.policy.modules() if isinstance(module, encoder))
    before = [each.clone() for each in own.parameters()]
    model.learn(40).save(tmp_path / "model")
    assert not any(map(torch.equal, before, own.parameters()))
    loaded = algorithm.load(tmp_path / "model")
    np.testing.assert_array_equal(*(each.adapt(Sign(), 1, seed=0)[0] for each in (model, loaded)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "gaussian"}, "encoder must be one of"),
        ({"predicts": "state"}, "predicts must be one of"),
        ({"kl_coef": 1.0}, "would do nothing"),
        ({"encoder": Narrow, "kl_coef": 1.0}, "would do nothing"),
        ({"encoder": Narrow, "policy_kwargs": {"net_arch": {"encoder": [7]}}}, "would do nothing"),
        ({"hindsight": 1}, "hindsight"),
        ({"trial_episodes": 0}, "trial_episodes"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        tiny(VariBAD, **settings)


@each([PEARL, VariBAD])
def test_acting_draws_in_a_way_that_a_cuda_graph_can_capture(algorithm):
    """``torch.normal`` on tensors reads σ back from the device, to check its sign."""
    model = tiny(algorithm, Sign(), train_tasks=[-1, 1], learning_starts=0, compile="trace").learn(2)
    (built,) = model._actor.traced.graphs.values()
    draws = {str(node.target) for node in built.graph._graph.nodes}
    assert any("randn" in name for name in draws) and not any("normal.Tensor" in name for name in draws)
