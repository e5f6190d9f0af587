import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from torch.testing import assert_close

from rl_plugins._util.batch import as_tensordict
from rl_plugins.sb3 import PEARL, AdaptationCallback, evaluate_adaptation
from tests.meta_support import Echo, Sign
from tests.support import snapshot, unscaled

SMALL = {"learning_starts": 20, "tasks_per_update": 4, "batch_size": 16, "context_size": 5, "latent_dim": 2}
UNEVEN = partial(Echo, length=lambda task: 2 + task)


def make(env=None, tasks=(0, 1, 2), **kwargs):
    settings = {**SMALL, "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [32]}, **kwargs}
    return PEARL("MlpPolicy", env or make_vec_env(UNEVEN, 2), tasks, **settings)


def stored(store, task):
    return store.read(np.array([task]), np.arange(store.sizes[task])[None])[0]


def assert_true_transitions(model):
    for task, value in enumerate(model.train_tasks):
        steps = stored(model.replay_buffer.transitions, task)
        observation, following = steps["observation"], steps["next"]
        assert_close(
            following["observation"] - observation,
            torch.tensor([0.0, 0, 1]).expand_as(observation),
            atol=1e-3,
            rtol=0,
        )
        assert (observation[:, 0] == value).all() and (following["reward"] == value).all()
        assert torch.equal(following["done"].flatten(), following["observation"][:, 2].round() == 2 + value)
        assert torch.equal(following["terminated"], following["done"] & bool(value % 2))


@pytest.mark.parametrize(
    ("kind", "settings", "adapts"),
    [
        ({}, {}, True),
        ({}, {"encoder": None}, False),
        ({"discrete": True}, {"encoder": "deterministic"}, True),
        ({"discrete": True}, {"base": "dqn", "encoder": "recurrent"}, True),
        ({"discrete": True, "by_dynamics": True}, {"base": "dqn", "context_size": 1}, True),
        (
            {"discrete": True, "by_dynamics": True},
            {"base": "dqn", "context_size": 1, "context_next_observation": False},
            False,
        ),
    ],
    ids=str,
)
def test_it_adapts_if_and_only_if_it_can_see_the_task(kind, settings, adapts):
    """The best return is 5, or 4 where the reward comes a step late."""
    env = make_vec_env(partial(Sign, **kind), 2)
    fast = {"gamma": 0.5, "tau": 0.1, "learning_rate": 0.01, "learning_starts": 200}
    fast["warmup_repeat"] = 0  # a repeated action would show the step before it
    fast.update({} if kind else {"ent_coef": 0.05})
    model = make(env, [1, -1], **fast, **settings).learn(600)
    returns = evaluate_adaptation(model, env, [1, -1] * 5, seed=0)
    assert returns.shape == (10, 3) and abs(returns[:, 0].mean()) < 3
    assert (returns[:, 2].mean() > 3) == adapts


@pytest.mark.parametrize("wrapper", [lambda env: env, partial(VecNormalize, clip_obs=1e9)])
def test_every_step_is_stored_once_under_its_own_task(wrapper):
    model = make(wrapper(make_vec_env(UNEVEN, 2)), learning_starts=60).learn(96)
    assert len(model.replay_buffer) == 96
    assert_true_transitions(model)


def test_stopping_resuming_and_adapting_on_the_training_env_store_nothing_false():
    model = make()
    model.learn(100, lambda *_: model.num_timesteps < 14)
    assert model.num_timesteps == len(model.replay_buffer) == 14
    model.get_env().env_method("reset", options={"task": 9})
    model.learn(8, reset_num_timesteps=False)
    model.adapt(model.get_env(), 9, 1)
    model.learn(8, reset_num_timesteps=False).learn(32)
    assert len(model.replay_buffer) == 62
    assert_true_transitions(model)


def test_a_trial_has_prior_posterior_and_rl_only_episodes():
    settings = {"prior_episodes": 2, "posterior_episodes": 1, "rl_episodes": 2, "critic_reward_key": "dense"}
    model, latents = (
        make(Echo(), [3], encoder="deterministic", learning_starts=999, reward_scale=1.0, **settings),
        [],
    )
    unscaled(model).learn(24, lambda *_: not latents.append(model._trial.state[1][0].clone()))
    steps, context = (
        stored(store, 0) for store in (model.replay_buffer.transitions, model.replay_buffer.context)
    )
    assert_close(context["observation"], steps["observation"][[*range(12), *range(20, 24)]])
    informed = [model.policy.encoder(context[:n])[0] for n in (8, 12, 12)]
    assert_close(latents[::4], [torch.zeros(2), torch.zeros(2), *informed, torch.zeros(2)])
    model.reward_scale = 3.0
    model.train(1, 4)
    batch = model.recipe.last_batch
    assert (batch["next", "critic_reward"] == -3).all() and (batch["context", "next", "reward"] == 3).all()
    assert model.learner.loss.loss.tensor_keys.reward == "critic_reward"


@pytest.mark.parametrize(
    ("n_envs", "gradient_steps", "updates"), [(1, None, 16), (8, None, 16), (2, 3, 24), (2, -1, 64)]
)
def test_update_counts(n_envs, gradient_steps, updates):
    model = make(make_vec_env(Echo, n_envs), gradient_steps=gradient_steps, learning_starts=0).learn(64)
    assert model.learner.n_updates == updates


def test_adapting_uses_the_new_tasks_data_alone_and_changes_nothing():
    model = make(encoder="deterministic").learn(60)
    before, generator = (snapshot(model.policy), len(model.replay_buffer)), torch.get_rng_state()
    first = model.adapt(Echo(), 7)
    model.adapt(Echo(), 8)
    assert_close(model.adapt(Echo(), 7), first)
    assert first[0][0, 0] == 8  # the number of transitions
    assert_close((snapshot(model.policy), len(model.replay_buffer)), before)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("n_envs", [1, 2, 5])
def test_evaluation_gives_each_task_its_own_returns(n_envs):
    returns = evaluate_adaptation(make(), make_vec_env(UNEVEN, n_envs), [5, 1, 3], n_episodes=2)
    assert returns.tolist() == [[35, 35], [3, 3], [15, 15]]


def test_a_change_of_task_clears_all_inference_state():
    model = make(Sign(), [1, -1], encoder="deterministic")
    in_turn = evaluate_adaptation(model, Sign(), [1, -1])
    assert_close(in_turn[1:], evaluate_adaptation(model, Sign(), [-1]))
    assert in_turn[1, 0] != in_turn[1, 1]


def test_predict_holds_z_for_an_episode():
    model, observations = make(), np.zeros((2, 3))
    belief, latent = state = model.adapt(Echo(), 1)
    held = model.predict(observations, state)[1]
    drawn = model.predict(observations, held, np.array([False, True]))[1]
    assert (held[1] == latent).all() and (drawn[0] == belief).all()
    assert (drawn[1] == latent).all(1).tolist() == [True, False]
    assert not model.predict(observations, deterministic=True)[1][1].any()
    with pytest.raises(ValueError, match="adapt"):
        model.predict(observations, (belief,))


def test_observing_in_ones_own_loop_gives_the_belief_of_adapt():
    model, env = make().learn(60), UNEVEN()
    (observation, _), state, ended = env.reset(seed=0, options={"task": 2}), None, False
    while not ended:
        action, state = model.predict(observation, state, deterministic=True)
        following, reward, terminated, truncated, _ = env.step(action)
        state = model.observe(state, observation, action, reward, following)
        observation, ended = following, terminated or truncated
    expected = model.adapt(UNEVEN(), 2, 1, sample_latent=False, seed=0)[0]
    assert np.abs(expected[:, :-1]).min() > 0
    np.testing.assert_allclose(state[0], expected, rtol=1e-4)


def test_a_saved_model_adapts_and_its_buffer_comes_back(tmp_path):
    model = make(tasks=[np.int64(0), 1, 2]).learn(80)
    model.train_tasks[2] = (2, "a tuple")
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = PEARL.load(tmp_path / "model", device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_close(loaded.adapt(Echo(), 9, seed=0), model.adapt(Echo(), 9, seed=0), atol=0, rtol=0)
    assert_close(loaded.replay_buffer.state_dict(), model.replay_buffer.state_dict(), atol=0, rtol=0)
    assert (
        loaded.train_tasks == [0, 1, (2, "a tuple")]
        and loaded.policy.log_alpha == model.policy.log_alpha != 0
    )
    with pytest.raises(ValueError, match="3 tasks"):
        make(tasks=[0, 1]).load_replay_buffer(tmp_path / "buffer")


def test_a_list_of_environment_factories():
    def pendulums(*gravities):
        return [partial(gym.make, "Pendulum-v1", g=g, max_episode_steps=3) for g in gravities]

    model = make(pendulums(1, 9), None).learn(24)
    assert model.replay_buffer.ready_tasks.tolist() == [0, 1]
    assert evaluate_adaptation(model, pendulums(2, 4, 6)).shape == (3, 3)


def test_subprocesses_frame_stacking_and_asymmetric_matrix_actions():
    space = spaces.Box(2, np.array([[3, 9], [4, 5]], np.float32))
    env = VecFrameStack(
        make_vec_env(
            partial(Echo, space), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
        ),
        2,
    )
    try:
        steps = stored(make(env).learn(64).replay_buffer.transitions, 2)
    finally:
        env.close()
    assert steps["action"].shape[1:] == (4,) and steps["action"].abs().max() <= 1
    assert torch.equal(steps["observation"][:, 3:], steps["next", "observation"][:, :3])


def test_the_context_keeps_raw_rewards_under_vec_normalize():
    model = make(VecNormalize(make_vec_env(Echo, 2), clip_reward=0.5), [50, 60], reward_scale=1.0).learn(40)
    batch = as_tensordict(model.recipe.last_batch)
    assert batch["context", "next", "reward"].min() == 50 and batch["next", "critic_reward"].max() <= 0.5
    assert batch["context", "next", "observation"].abs().max() <= 10


def test_the_callback_keeps_the_best_model_and_does_not_disturb_training(tmp_path, monkeypatch):
    plain = make().learn(80)
    callback = AdaptationCallback(Echo(), [4, 6], eval_freq=10, log_path=tmp_path, verbose=0)
    assert_close(snapshot(make().learn(80, callback).policy), snapshot(plain.policy), atol=0, rtol=0)
    assert callback.best_mean_reward == 20 and np.load(tmp_path / "evaluations.npz")["results"].shape == (
        4,
        2,
        3,
    )

    scores = iter([[[9, 1]], [[0, 3]], [[9, 2]], [[0, 5]]])
    monkeypatch.setattr(
        "rl_plugins.sb3.meta.evaluation.evaluate_adaptation",
        lambda *_, **__: (np.array(next(scores)), np.full((1, 2), np.nan)),
    )
    stop = StopTrainingOnRewardThreshold(4)
    callback = AdaptationCallback(
        Echo(), [4], eval_freq=8, best_model_save_path=tmp_path, callback_on_new_best=stop
    )
    model = make().learn(48, callback)
    assert PEARL.load(tmp_path / "best_model").num_timesteps == 32
    assert model.learn(999, callback, reset_num_timesteps=False).num_timesteps == 64


@pytest.mark.parametrize("name", ["Point", "SparsePoint", "RotatedPoint", None])
def test_it_warns_if_and_only_if_tasks_change_nothing(name):
    env = gym.make(f"rl_plugins/{name}-v0") if name else gym.make("CartPole-v1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make(env, env.unwrapped.sample_tasks(3, 0) if name else [0, 1]).learn(4)
    assert sum("appear" in str(warning.message) for warning in caught) == (name is None)


@pytest.mark.parametrize(
    ("tasks", "check", "n_warnings"), [([0, 1], True, 1), ([0, 1], False, 0), ([1, 1], True, 0)]
)
def test_an_evaluation_warns_of_an_environment_that_ignores_its_task(tasks, check, n_warnings):
    model = make(gym.make("CartPole-v1"), [0, 1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluate_adaptation(model, gym.make("CartPole-v1"), tasks, 1, check_tasks=check)
    assert sum("appear" in str(warning.message) for warning in caught) == n_warnings


def test_checking_the_tasks_changes_no_return_and_the_callback_checks_once():
    def returns(check_tasks):
        env = make_vec_env("CartPole-v1", 2, seed=5)
        return evaluate_adaptation(
            make(gym.make("CartPole-v1"), [0]), env, [0, 1, 2], check_tasks=check_tasks
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_array_equal(returns(True), returns(False))
        callback = AdaptationCallback(gym.make("CartPole-v1"), [0, 1], 1, eval_freq=2)
        make(gym.make("CartPole-v1"), [0]).learn(8, callback)
    assert len(callback.evaluations_results) == 4
    assert sum("appear" in str(warning.message) for warning in caught) == 2


def test_a_failed_write_leaves_the_earlier_evaluations(tmp_path, monkeypatch):
    callback = AdaptationCallback(Echo(), [4], eval_freq=8, log_path=tmp_path)
    model = make().learn(16, callback)
    before = np.load(tmp_path / "evaluations.npz")["results"]

    def fail(*_, **__):
        raise OSError("No space left")

    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="No space"):
        model.learn(16, callback, reset_num_timesteps=False)
    np.testing.assert_array_equal(np.load(tmp_path / "evaluations.npz")["results"], before)


@pytest.mark.parametrize("moving", ["actor", "critic", "encoder", "ent_coef"])
def test_separate_learning_rates(moving):
    parts = ("actor", "critic", "encoder", "ent_coef")
    model = make(
        **{f"{part}_learning_rate".removeprefix("actor_"): 0.01 * (part == moving) for part in parts}
    )
    before = snapshot(unscaled(model).policy)
    after = snapshot(model.learn(32).policy)
    moved = {
        name.split(".")[0] for name, x in after.items() if "moments" not in name and not x.equal(before[name])
    }
    assert moved - {"critic_target", "predictor" * (moving == "actor")} == {
        moving.replace("ent_coef", "log_alpha")
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": []}, "no tasks"),
        ({"tasks": None}, "no tasks"),
        ({"base": "dqn"}, "Discrete"),
        ({"encoder": "lstm"}, "recurrent"),
        ({"encoder": "recurrent", "consecutive_context": False}, "in order"),
        ({"context_size": 0}, "context_size"),
        ({"prior_episodes": 0}, "prior_episodes"),
        ({"buffer_size": 2}, "no room"),
        ({"exploration_eps": 0.2}, "exploration_eps.*nothing"),
        ({"env": Sign(discrete=True), "mean_penalty": 1.0}, "mean_penalty.*nothing"),
        ({"policy_kwargs": {"latent_dim": 3}}, "itself"),
        ({"env": Echo(spaces.MultiBinary(2))}, "Box or Discrete"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)


def test_bad_use_is_named():
    with pytest.raises(ValueError, match="no tasks"):
        evaluate_adaptation(make(), Echo(), [])
    with pytest.raises(ValueError, match="this environment has"):
        make().adapt(Sign(), 1)
    with pytest.raises(KeyError, match="critic_reward_key"):
        make(critic_reward_key="missing").learn(4)
    with pytest.raises(ValueError, match="VecNormalize"):
        make(VecNormalize(make_vec_env(Echo))).learn(4, AdaptationCallback(Echo(), [1]))
    with pytest.raises(ValueError, match="its own environments"):
        make(env := Echo()).learn(4, AdaptationCallback(env, [1]))
    with pytest.warns(UserWarning, match="TimeLimit"):
        make(Echo(length=lambda task: -1)).learn(24)


class Deaf(Sign):
    def step(self, action):
        return np.random.rand(1).astype(np.float32), 0.0, False, True, {"task": self.task}


def test_an_info_that_repeats_the_task_is_no_effect_of_it():
    with pytest.warns(UserWarning, match="change nothing"):
        make(Deaf(), [1, -1]).learn(8)


def test_an_environment_may_reuse_its_observation_array():
    class Reusing(Echo):
        array = np.zeros(3, np.float32)

        def observe(self):
            self.array[:] = super().observe()
            return self.array

    assert_true_transitions(make(Reusing(length=lambda task: 2 + task)).learn(40))


def test_vec_normalize_is_required_and_left_alone_by_adapting(tmp_path):
    env = VecNormalize(make_vec_env(Echo, 2))
    model = make(env, critic_reward_key="dense").learn(40)
    assert (as_tensordict(model.recipe.last_batch)["next", "critic_reward"] == -1).all()
    count = env.obs_rms.count
    model.adapt(env, 50)
    assert env.obs_rms.count == count and env.training
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="VecNormalize"):
        PEARL.load(tmp_path / "model").adapt(Echo(), 1)


def test_arguments_given_to_load_take_effect(tmp_path):
    make().learn(32).save(tmp_path / "sac")
    changes = {"ent_coef": 0.25, "gradient_steps": -1, "tau": 0.5, "mean_penalty": 2.0}
    learner = (
        PEARL.load(tmp_path / "sac", make_vec_env(Echo), **changes)
        .learn(8, reset_num_timesteps=False)
        .learner
    )
    inner = learner.loss.loss
    found = (
        inner.log_alpha.exp().item(),
        learner.n_updates,
        learner.target_updater.tau,
        inner.mean_penalty.item(),
    )
    assert found == pytest.approx((0.25, 8, 0.5, 2))
    make(Sign(discrete=True), [1, -1], base="dqn").save(tmp_path / "dqn")
    assert PEARL.load(tmp_path / "dqn", exploration_eps=0.5).policy.epsilon == 0.5


def test_a_count_in_place_of_the_tasks_is_named():
    with pytest.raises(TypeError, match="not a count"):
        PEARL("MlpPolicy", Sign(), 40)
