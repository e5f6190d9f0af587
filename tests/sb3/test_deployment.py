"""Adapting in the user's own loop: through ``predict`` and ``observe``, and through an export."""

import pickle
import warnings

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins import sb3
from tests.meta_support import Sign
from tests.sb3.runs import each, tiny
from tests.sb3.test_contract import META
from tests.sb3.test_export import as_onnx, as_program, tensors

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
GOAL, STEPS = [0.3, -0.6], 4


def point(name="Point"):
    return gym.make(f"rl_plugins/{name}-v0", max_episode_steps=STEPS)


def trained(algorithm, name="Point", normalize=False, **settings):
    env = make_vec_env(lambda: point(name), 2)
    env = VecNormalize(env) if normalize else env
    return tiny(algorithm, env, train_tasks=[[0, 1], [1, 0]], **settings).learn(40)


def adapted(model, name, n_episodes):
    env = make_vec_env(lambda: point(name))
    if (normalizer := model.get_vec_normalize_env()) is not None:
        env = VecNormalize(env)
        env.obs_rms = normalizer.obs_rms
    return model.adapt(env, GOAL, n_episodes, seed=5, sample_latent=not isinstance(model, sb3.PEARL))


def own_loop(env, act, observe, state, n_episodes, seed=5):
    for episode in range(n_episodes):
        observation, _ = env.reset(seed=None if episode else seed, options={"task": GOAL})
        for step in range(STEPS):
            action, state = act(observation, state, np.array([step == 0]))
            following, reward, *_ = env.step(action)
            state, observation = observe(state, observation, action, reward, following), following
    return state


@each(META)
@pytest.mark.parametrize(("name", "normalize"), [("Point", False), ("Point", True), ("DiscretePoint", True)])
def test_predict_and_observe_agree_with_adapt_across_a_saved_state(algorithm, name, normalize, tmp_path):
    model, env = trained(algorithm, name, normalize), point(name)
    seen = model.get_vec_normalize_env().normalize_obs if normalize else np.asarray
    model.save(tmp_path / "model")

    def episode(model, state, seed):
        return own_loop(
            env,
            lambda observation, *given: model.predict(seen(observation), *given, deterministic=True),
            lambda state, s, a, r, following: model.observe(state, seen(s), a, r, seen(following)),
            state,
            1,
            seed,
        )

    saved = pickle.dumps(episode(model, None, 5))
    state = episode(algorithm.load(tmp_path / "model"), pickle.loads(saved), None)
    assert state[0].any()
    np.testing.assert_allclose(state[0], adapted(model, name, 2)[0], rtol=1e-3, atol=1e-4)


def onnx_observer(module, example, folder):
    module.observer().to_onnx(folder / "observer.onnx", example)
    session = onnxruntime.InferenceSession(folder / "observer.onnx")
    names = [*module.state_names, "observation", "action", "reward", "next_observation"]
    outputs = [f"next_{name}" for name in module.state_names]
    return lambda state, *others: session.run(outputs, dict(zip(names, [*state, *others], strict=True)))


@pytest.mark.parametrize(
    ("algorithm", "name", "encoder", "form"),
    [
        (sb3.PEARL, "Point", "gaussian", "program"),
        (sb3.PEARL, "DiscretePoint", "recurrent", "program"),
        (sb3.VariBAD, "Point", "factor", "onnx"),
        (sb3.VariBAD, "DiscretePoint", "recurrent", "program"),
    ],
)
def test_an_export_adapts_in_the_environments_own_units(algorithm, name, encoder, form, tmp_path):
    model, example = trained(algorithm, name, True, encoder=encoder), np.zeros(2, np.float32)
    module = model.export()
    if form == "onnx":
        act, observe = as_onnx(module, example, tmp_path), onnx_observer(module, example, tmp_path)
    else:
        act, program = as_program(module, example), module.observer().program(example).module()

        def observe(*inputs):
            return [part.numpy() for part in program(*map(tensors, inputs))]

    def act_once(observation, state, is_first):
        action, state = act(observation[None], state, is_first)
        return action[0], state

    def observe_once(state, s, a, r, following):
        return observe(state, s[None], a[None], np.float32([r]), following[None])

    start = [part.numpy() for part in module.initial_state()]
    state = own_loop(point(name), act_once, observe_once, start, 2)
    np.testing.assert_allclose(state[0], adapted(model, name, 2)[0], rtol=1e-3, atol=1e-3)


def test_an_agent_that_does_not_adapt_has_no_observer():
    with pytest.raises(ValueError, match="no observer"):
        tiny(sb3.DQN).export().observer()


@each(META)
def test_adapt_goes_on_from_a_state_and_needs_no_task(algorithm):
    model, env = tiny(algorithm, make_vec_env(Sign, 2), train_tasks=[-1, 1]).learn(40), Sign()
    settings = {"sample_latent": algorithm is sb3.VariBAD}
    expected = model.adapt(env, -1, 2, **settings)
    found = model.adapt(env, n_episodes=1, state=model.adapt(env, n_episodes=1, **settings), **settings)
    assert env.task == -1
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


@each(META)
def test_eval_callback_is_refused_wherever_it_is_held(algorithm):
    model, blind = tiny(algorithm, Sign(), train_tasks=[1]), EvalCallback(make_vec_env(Sign))
    after = sb3.AdaptationCallback(Sign(), [1], callback_after_eval=CallbackList([blind]))
    for callback in (blind, [EveryNTimesteps(2, blind)], after):
        with pytest.raises(TypeError, match=r"unadapted.*AdaptationCallback"):
            model.learn(4, callback)


@each(META)
def test_calls_that_cannot_adapt_say_so(algorithm):
    model, seen = trained(algorithm), np.zeros(2, np.float32)
    with pytest.warns(UserWarning, match="without adapting.*evaluate_adaptation"):
        evaluate_policy(model, make_vec_env(point), 1)
    with pytest.raises(ValueError, match="reward is not finite: None"):
        model.observe(None, seen, seen, None, seen)
    with pytest.raises(ValueError, match=r"wrap the environment in .*ShieldedEnv"):
        model.predict(seen, return_alarm=True)


def test_pearl_picks_no_best_model_by_its_first_episode(tmp_path):
    callback = sb3.AdaptationCallback(Sign(), [1], 1, best_model_save_path=tmp_path)
    with pytest.raises(ValueError, match="unadapted"):
        tiny(sb3.PEARL, Sign(), train_tasks=[1]).learn(4, callback)


@each(META)
def test_a_reward_that_vec_normalize_has_scaled_is_noticed(algorithm):
    model = trained(algorithm, normalize=True)
    env = model.get_env()
    before, actions = env.reset(), np.zeros((2, 2), np.float32)
    after, rewards, *_ = env.step(actions)
    with pytest.warns(UserWarning, match="get_original_reward"):
        model.observe(None, before, actions, rewards, after)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.observe(None, before, actions, env.get_original_reward(), after)
