"""Given, reused and discovered options, on every class that takes them."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.testing import assert_close

from rl_plugins import sb3
from rl_plugins._util.batch import as_tensordict
from rl_plugins.sb3 import Option, OptionCritic, OptionDQN, ProximalOptionCritic, option_from
from tests.sb3.runs import assert_same, counters, each, tiny, weights
from tests.sb3.test_masks import masked
from tests.support import Toy, logged, snapshot

HOLDERS, CRITICS = (
    each([OptionCritic, ProximalOptionCritic, OptionDQN]),
    each([OptionCritic, ProximalOptionCritic]),
)
# Counter shows (episode, step, noise).
EARLY = Option(lambda x: 2, lambda x: x[1] >= 3, lambda x: x[1] < 2, name="early")
STEPS = np.array([[1, step, 0] for step in range(5)], np.float32)
BOX = spaces.Box(-1, 1, (2,))
pytestmark = pytest.mark.filterwarnings("error:Running")


def choices(model, steps):
    """The step within the episode, the option and the action, at each step of training."""
    found = []

    def note(local, _):
        state = local.get("state", model._last_state)
        found.append((model._last_obs[0, 1], state[0][0], local["actions"][0]))
        return True

    model.learn(steps, note)
    return found


@HOLDERS
@pytest.mark.parametrize("mode", [False, "trace"])
def test_a_given_option_starts_in_its_set_and_runs_until_it_ends(algorithm, mode):
    quiet = {"action_noise_probability": 0} if algorithm is OptionDQN else {}
    model = tiny(
        algorithm, counters(algorithm, 1), options=[EARLY], exploration_final_eps=1.0, compile=mode, **quiet
    )
    step, option, action = np.transpose(choices(model, 200))
    runs = option == model.option_names.index("early")
    assert runs.any() and (action[runs] == 2).all() and (step[runs] < 3).all()
    assert (runs[step == 2] == runs[step == 1]).all() and (runs[step == 1] >= runs[step == 0]).all()
    assert model.learner.n_graphs == bool(mode)


def test_acting_does_not_disturb_its_own_graph():
    model = tiny(OptionDQN, compile="trace").learn(40)
    snapshot_of_policy = model._actor.traced._snapshot
    model.predict(STEPS)
    model.learn(8, reset_num_timesteps=False)
    assert model._actor.traced._snapshot is snapshot_of_policy


@HOLDERS
def test_it_learns_to_choose_the_given_option_that_pays(algorithm):
    options = [Option(lambda x: 0, 1.0, name="idle"), Option(lambda x: 1, 1.0, name="pays")]
    model = tiny(algorithm, make_vec_env(Toy, 2), options=options, gamma=0.0, learning_rate=0.02).learn(400)
    value = dict(zip(model.option_names, model.inspect_options(np.zeros(3)).value, strict=True))
    assert (value["idle"], value["pays"]) == pytest.approx((0, 1), abs=0.35)


@HOLDERS
def test_inspecting_and_forcing(algorithm):
    model = tiny(algorithm, options=[EARLY])
    index, report = model.option_names.index("early"), model.inspect_options(STEPS)
    assert report.value.shape == (5, len(model.option_names))
    assert report.termination[:, index].tolist() == [0, 0, 0, 1, 1]
    assert report.initiation[:, index].tolist() == [1, 1, 0, 0, 0]
    assert report.policy[:, index, 2].tolist() == [1, 1, 1, 0, 0]
    action, state = model.predict(STEPS[0], option="early")
    assert (action, state[0]) == (2, index) and model.predict(STEPS[2], state, option=index)[0] == 2
    for observation, before in ((STEPS[2], None), (STEPS[3], state)):
        with pytest.raises(ValueError, match="outside its initiation set"):
            model.predict(observation, before, option="early")
    other = int(index == 0)
    actions, state = model.predict(STEPS[:2], deterministic=True, option=[other, index])
    assert state[0].tolist() == [other, index] and actions.tolist() == [report.policy[0, other].argmax(), 2]
    for wrong in ("late", 99, -1, 0.5):
        with pytest.raises(ValueError, match="option is"):
            model.predict(STEPS[0], option=wrong)
    assert model.policy.forced is None


@HOLDERS
def test_a_reused_option_equals_its_source_and_never_moves(algorithm, tmp_path):
    source = tiny(algorithm, VecNormalize(counters(algorithm))).learn(40)
    option, expected = source.option(1), source.inspect_options(source.get_env().normalize_obs(STEPS))
    source.learn(40)
    model = tiny(algorithm, options=[replace(option, name="old"), EARLY]).learn(40)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", counters(algorithm))
    assert_same(weights(loaded), weights(model))
    loaded.policy.load_from_vector(2 * loaded.policy.parameters_to_vector())
    found, index = loaded.learn(40).inspect_options(STEPS), loaded.option_names.index("old")
    for name in ("policy", "termination"):
        np.testing.assert_allclose(getattr(found, name)[:, index], getattr(expected, name)[:, 1], atol=1e-5)
    loaded.policy.save(tmp_path / "policy")
    alone = type(loaded.policy).load(tmp_path / "policy", "cpu")
    assert np.array_equal(*(x.predict(STEPS, deterministic=True)[1] for x in (alone, loaded)))


@pytest.mark.parametrize(
    "kind",
    [
        stable_baselines3.PPO,
        stable_baselines3.DQN,
        stable_baselines3.TD3,
        sb3.SAC,
        sb3.BootstrappedDQN,
        OptionCritic,
    ],
)
def test_an_option_from_any_model_acts_as_that_did(kind):
    name = "Pendulum-v1" if kind.__name__ in ("TD3", "SAC") else "CartPole-v1"
    env = VecNormalize(make_vec_env(name))
    env.obs_rms.mean += 0.3
    env.obs_rms.var /= 9
    source = kind("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, device="cpu")
    raw = np.random.uniform(-1, 1, (30, *env.observation_space.shape)).astype(np.float32)
    expected = source.predict(env.normalize_obs(raw), deterministic=True)[0]
    host = OptionCritic("MlpPolicy", name, options=[option_from(source, name="it")], device="cpu")
    np.testing.assert_allclose(host.predict(raw, option="it")[0], expected, atol=1e-5)


def test_probabilities_are_kept_on_request_and_a_memory_is_refused():
    source = tiny(sb3.PPO)
    host = tiny(OptionDQN, options=[option_from(source, deterministic=False)])
    expected = source.policy.get_distribution(torch.from_numpy(STEPS)).distribution.probs
    assert_close(torch.from_numpy(host.inspect_options(STEPS).policy[:, 0]), expected)
    with pytest.raises(ValueError, match="deterministic=False"):
        option_from(tiny(sb3.DQN), deterministic=False)
    for stateful in (tiny(sb3.PPO, policy="MlpLstmPolicy"), tiny(sb3.PEARL)):
        with pytest.raises(TypeError, match="memory or a belief"):
            option_from(stateful)
    with pytest.raises(TypeError, match="option_from"):
        Option(source)


@HOLDERS
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Discrete(3, start=5)),
        ("MlpPolicy", spaces.Box(3, 4, ())),
        ("CnnPolicy", spaces.Box(0, 255, (5, 6, 3), np.uint8)),
        ("MultiInputPolicy", spaces.Tuple([spaces.Discrete(2, start=-2), spaces.MultiBinary(2)])),
        ("MultiInputPolicy", spaces.Dict({"a.b": spaces.MultiDiscrete([[2, 3], [4, 5]])})),
    ],
)
def test_an_option_uses_the_environments_own_spaces(algorithm, policy, space):
    seen = []
    option = Option(lambda x: seen.append(x) or 8, name="top")
    model = tiny(
        algorithm, make_vec_env(partial(Toy, space, spaces.Discrete(2, start=7))), policy, options=[option]
    )
    model.learn(16)
    assert model.predict(observation := space.sample(), option="top")[0] == 8
    assert np.array_equal(*(spaces.flatten(space, x) for x in (seen[-1], observation)))
    assert all(space.contains(np.asarray(x) if isinstance(space, spaces.Box) else x) for x in seen)


@HOLDERS
def test_an_option_sees_through_vec_normalize(algorithm, tmp_path):
    def whole(observation):
        assert (observation == np.rint(observation)).all() and 0 <= observation[1] <= 5
        return 1

    env = VecNormalize(counters(algorithm), clip_obs=1.0)
    tiny(algorithm, env, options=[Option(whole)]).learn(40)
    env = VecNormalize(counters(algorithm))
    tiny(algorithm, env, options=[Option(lambda x: 0, lambda x: x[1] in (3, 4), name="late")]).learn(40).save(
        tmp_path / "m"
    )
    loaded = algorithm.load(tmp_path / "m")
    ends = loaded.inspect_options(env.normalize_obs(STEPS)).termination[:, loaded.option_names.index("late")]
    assert ends.tolist() == [0, 0, 0, 1, 1]
    with pytest.raises(ValueError, match="VecNormalize"):
        loaded.set_env(counters(algorithm))


@each([OptionCritic, OptionDQN])
def test_an_option_gets_the_true_value_of_a_clipped_observation_or_none(algorithm):
    seen = []
    option = Option(lambda x: seen.append(x[:2].tolist()) or 1, 0.0)
    model = tiny(algorithm, VecNormalize(counters(algorithm), clip_obs=0.1), options=[option]).learn(16)
    env = VecNormalize(counters(algorithm, 1), training=False)
    env.envs[0].unwrapped.episode = 99
    seen.clear()
    evaluate_policy(model, env, 1)
    assert seen == [[100, step] for step in range(5)]
    with model.masks_from(env):
        model.predict(observation := env.reset())
    assert seen[-1] == [102, 0]
    with pytest.raises(ValueError, match="has clipped"):
        model.predict(observation)


@HOLDERS
def test_an_option_ends_where_its_action_is_forbidden(algorithm):
    class Masked(Toy):
        def action_masks(self):
            return np.array([True, self.t % 3 > 0])

        def step(self, action):
            assert self.action_masks()[action]
            return super().step(action)

    model = tiny(algorithm, make_vec_env(Masked, 2), options=[Option(lambda x: 1, 0.0)]).learn(100)
    assert not (
        model.replay_buffer if algorithm is OptionDQN else model.rollout_buffer
    ).next_action_masks.all()
    assert logged(model)[f"options/use_{model.option_names.index('given 0')}"] < 1
    with pytest.raises(ValueError, match="action masks, which an option is not given"):
        option_from(model)
    model.use_masking = False
    assert option_from(model).policy(torch.zeros(4, 3)).shape == (4,)


def test_a_discovered_option_obeys_a_mask_in_the_observation_and_refuses_any_other():
    model, legal = masked(OptionDQN, as_key=True).learn(16), torch.eye(4)
    for option in model.learned_options():
        assert option.policy({"x": torch.zeros(4, 4), "legal": legal}).argmax(-1).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="which an option is not given"):
        masked(OptionDQN).learn(16).learned_options()


@CRITICS
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize(("space", "action"), [(BOX, [0.5, -0.25]), (spaces.MultiDiscrete([2, 3]), [1, 2])])
def test_other_actions_and_a_memory(algorithm, policy, space, action):
    env = counters(algorithm, action_space=space)
    model = tiny(
        algorithm, env, policy, options=[Option(lambda x: action, 0.5, name="it")], exploration_final_eps=1.0
    )
    index = model.option_names.index("it")
    taken = [found for _, option, found in choices(model, 120) if option == index]
    assert taken and all(found.tolist() == action for found in taken)
    assert np.isfinite(list(logged(model).values())).all()
    assert model.inspect_options(STEPS).policy.shape[:2] == (5, index + 1)


@HOLDERS
@pytest.mark.parametrize("mode", [False, "trace"])
def test_a_saved_model_grows_and_keeps_what_it_knew(algorithm, mode, tmp_path):
    is_critic = algorithm is not OptionDQN
    env = partial(counters, algorithm, action_space=BOX if is_critic else None)
    option = replace(EARLY, policy=lambda x: [0, 0]) if is_critic else EARLY
    tiny(algorithm, env(), options=[option], compile=mode).learn(40).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model", env()).learn(24)
    names, before, actions = (
        model.option_names,
        model.inspect_options(STEPS),
        model.predict(STEPS, deterministic=True)[0],
    )
    model.add_options(replace(option, name="new"), **{"n_learned": 2} if is_critic else {})
    kept, after = [model.option_names.index(name) for name in names], model.inspect_options(STEPS)
    assert len(model.option_names) == len(names) + 1 + 2 * is_critic
    for old, new in zip(before, after, strict=True):
        np.testing.assert_allclose(new[:, kept], old, atol=1e-6)
    np.testing.assert_allclose(model.predict(STEPS, deterministic=True)[0], actions, atol=1e-6)
    model.save(tmp_path / "grown")
    assert_same(weights(algorithm.load(tmp_path / "grown")), weights(model))
    unchanged = snapshot(model.policy)
    model.learn(80, reset_num_timesteps=False)
    assert not any(x.equal(unchanged[name]) for name, x in model.policy.named_parameters())
    with pytest.raises(ValueError, match="Two options"):
        model.add_options(option)


@HOLDERS
def test_options_of_modules_are_exported_and_python_is_named(algorithm):
    network = nn.Sequential(nn.Linear(3, 3), nn.Softmax(-1))
    model = tiny(algorithm, options=[Option(network), tiny(OptionCritic).option(0)])
    exported = model.export()
    program = exported.program(STEPS).module()
    for option in range(len(model.option_names)):
        state, starts = (np.full(5, option),), np.zeros(5, bool)
        action, (following,) = program(
            torch.from_numpy(STEPS), (torch.from_numpy(state[0]),), torch.from_numpy(starts)
        )
        expected, (state,) = model.predict(STEPS, state, starts, deterministic=True)
        assert (action.tolist(), following.tolist()) == (expected.tolist(), state.tolist())
    with pytest.raises(TypeError, match=r"'early'.*cannot be exported"):
        tiny(algorithm, options=[EARLY]).export().program(STEPS)


class Corridor(gym.Env):
    """No reward. The observation is a picture with one lit cell, or the cell's place."""

    action_space = spaces.Discrete(2)

    def __init__(self, as_image):
        self.pictures = (
            np.eye(9, dtype=np.uint8).reshape(9, 1, 3, 3) * 5 if as_image else np.eye(9, dtype=np.float32)
        )
        self.observation_space = spaces.Box(0, 255, self.pictures.shape[1:], self.pictures.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.t = self.np_random.integers(9), 0
        return self.pictures[self.cell], {}

    def step(self, action):
        self.cell, self.t = np.clip(self.cell + 2 * action - 1, 0, 8), self.t + 1
        return self.pictures[self.cell], 0.0, False, self.t == 4, {}


@pytest.mark.parametrize("as_image", [False, True])
def test_discovered_options_walk_to_the_two_ends_of_a_corridor(as_image):
    policy, settings = (
        "CnnPolicy" if as_image else "MlpPolicy",
        {"train_freq": 1, "learning_rate": 3e-3, "seed": 0},
    )
    env = make_vec_env(partial(Corridor, as_image), 4)
    model = OptionDQN(
        policy, env, n_discovered=2, exploration_final_eps=1, compile="trace", **settings
    ).learn(2000)
    moves = model.inspect_options(Corridor(as_image).pictures).policy.argmax(-1)[2:-2]
    assert sorted(moves.T.tolist()) == [[0] * 5, [1] * 5]


def test_option_dqn_learns_from_a_buffer_that_knew_no_options(tmp_path):
    tiny(sb3.DQN, make_vec_env(Toy, 2)).learn(100).save_replay_buffer(tmp_path / "buffer")
    model = tiny(OptionDQN, make_vec_env(Toy, 2), options=[Option(lambda x: 1)], gamma=0, learning_rate=0.03)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.learn_offline(None, 100, pessimism=0).inspect_options(np.zeros(3)).value[0] == pytest.approx(
        1, abs=0.2
    )
    assert model.learn_offline(None, 1, pessimism=1).recipe.last_update.outputs["loss_pessimism"] > 0


@pytest.mark.parametrize(
    "setting", [{"n_steps": 3}, {"noisy": True}, {"n_discovered": -1}, {"discovered_termination": 0}]
)
def test_what_option_dqn_cannot_do_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        tiny(OptionDQN, **setting)


@CRITICS
def test_options_last_as_long_as_asked_and_the_cost_is_saved(algorithm, tmp_path):
    env = make_vec_env(partial(Toy, length=1000), 16)
    sizes = {"n_steps": 8} | ({} if algorithm is OptionCritic else {"batch_size": 128})
    model = tiny(algorithm, env, option_duration=5, learning_rate=0.01, compile="trace", **sizes)
    model.learn(10_000)
    durations = [
        logged(model.learn(128, reset_num_timesteps=False))["options/mean_duration"] for _ in range(20)
    ]
    assert np.mean(durations) == pytest.approx(5, rel=0.35)  # 2 at the start, and near 1 with no cost
    model.save(tmp_path / "model")
    assert (
        algorithm.load(tmp_path / "model").learner.loss.termination_margin
        == model.learner.loss.termination_margin
        != 0
    )
    with pytest.raises(ValueError, match="leave those at 0"):
        tiny(algorithm, option_duration=5, deliberation_cost=0.1)


def test_a_short_run_writes_logs(tmp_path):
    model = OptionCritic("MlpPolicy", make_vec_env(Toy, 16))
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(5000)
    assert "options/mean_duration" in (tmp_path / "progress.csv").read_text()


def test_small_images_are_read_on_a_log_scale_unless_the_weights_were_trained_without():
    policy = tiny(OptionCritic, Toy(spaces.Box(0, 255, (1, 2, 2), np.uint8))).policy
    image = torch.full((1, 1, 2, 2), 5, dtype=torch.uint8)
    assert policy.network[0](image)[0, 0] == pytest.approx(np.log(6) / 2)
    policy.load_state_dict({name: x for name, x in policy.state_dict().items() if "log_scale" not in name})
    assert policy.network[0](image)[0, 0] == pytest.approx(5 / 255)


@CRITICS
def test_a_mask_in_the_observation_reaches_the_targets(algorithm):
    space = spaces.Dict(x=BOX, mask=spaces.Box(np.array([1, 0]), np.array([1, 1]), dtype=np.int8))
    model = tiny(
        algorithm,
        Toy(space),
        "MultiInputPolicy",
        options=[Option(lambda x: 1)],
        action_mask_key="mask",
        n_steps=20,
    )
    batch = as_tensordict(model.learn(20).rollout_buffer.as_batch())
    may_start = model.learner.loss._heads(batch, "target", following=True).allowed[..., -1]
    going_on = ~batch["next", "done"]
    assert (
        may_start[going_on].equal(batch["next", "observation", "mask"][..., 1][going_on] > 0)
        and not may_start.all()
    )


@HOLDERS
def test_saved_options_share_their_network_and_load_names_the_way_to_grow(algorithm, tmp_path):
    tiny(algorithm, options=tiny(OptionCritic).learned_options()).save(tmp_path / "model")
    assert len({id(option.policy.source) for option in algorithm.load(tmp_path / "model").options}) == 1
    with pytest.raises(RuntimeError, match="call add_options"):
        algorithm.load(tmp_path / "model", options=EARLY)
