"""Bad data, settings and sizes are refused early, by name."""

import inspect
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins import sb3
from rl_plugins.data import PrioritizedSampler
from rl_plugins.modules import EnsembleQNetwork, RewardGP
from tests.sb3.runs import (
    OFF_POLICY,
    Counter,
    assert_only_true_transitions,
    counters,
    every_algorithm,
    stored,
    tiny,
    weights,
)
from tests.sb3.test_contract import META, takes

pytestmark = pytest.mark.filterwarnings("ignore:No episode ended", "ignore:You have specified a mini-batch")


def at_step(step, observation=None, reward=None, **info):
    def spoil(env, outcome):
        if env.steps == step:
            outcome[0][2] = outcome[0][2] if observation is None else observation
            outcome[1] = outcome[1] if reward is None else reward
            outcome[4].update(info)

    return spoil


def assert_unspoilt(model):
    held = {**weights(model), **(stored(model) if type(model) in OFF_POLICY else {})}
    spoilt = [path for path, x in held.items() if not np.isfinite(x).all()]
    assert not [path for path in spoilt if not path.endswith(("priorities/errors", "constraint.upper_bound"))]


@every_algorithm
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (at_step(3, reward=-math.inf), "reward that is not finite: -inf in environment 0"),
        (at_step(3, observation=math.nan), r"observation\[2\] is nan in environment 0"),
        (at_step(5, observation=math.inf), r"observation\[2\] is inf at the end of an episode"),
    ],
    ids=["reward", "observation", "final observation"],
)
def test_bad_data_is_named_before_it_is_stored_and_training_can_go_on(algorithm, spoil, message):
    model = tiny(algorithm, counters(algorithm, spoil=spoil))
    with pytest.raises(ValueError, match=message):
        model.learn(100)
    assert_only_true_transitions(model.learn(8, reset_num_timesteps=False))
    assert_unspoilt(model)


@every_algorithm
def test_a_bad_first_observation_is_named_by_its_key(algorithm):
    space = spaces.Dict(cell=spaces.Discrete(2), scan=spaces.Box(0, 1, (10, 10)))
    scan = np.zeros((10, 10), np.float32)
    scan[3, 4] = math.inf
    env = TransformObservation(Counter(algorithm), lambda _: {"cell": 0, "scan": scan}, space)
    with pytest.raises(ValueError, match=r"observation\['scan'\]\[3, 4\] is inf"):
        tiny(algorithm, env, "MultiInputPolicy").learn(8)
    assert env.unwrapped.steps == 0


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bad", ["observation", "reward"])
def test_under_vec_normalize_the_environment_at_fault_is_named(bad):
    env = VecNormalize(counters(sb3.DQN))
    env.venv.envs[1].unwrapped.spoil = at_step(2, **{bad: math.inf})
    with pytest.raises(ValueError, match=f"{bad}.* inf in environment 1.*reload its statistics"):
        tiny(sb3.DQN, env).learn(8)


@every_algorithm
def test_a_diverged_terminal_state_is_reported_and_refused_only_where_it_would_be_read(algorithm):
    model = tiny(algorithm, counters(algorithm, spoil=at_step(10, observation=math.nan)))
    expectation = pytest.raises(ValueError, match="is nan") if algorithm in META else None
    with expectation or pytest.warns(UserWarning, match=r"terminal observation\[2\] is nan"):
        model.learn(24)
    assert_unspoilt(model)


def test_only_the_gp_takes_a_missing_reward_and_pearls_second_reward_is_checked():
    withheld = at_step(2, reward=math.nan, reward_observed=False)
    model = tiny(sb3.GPBoundedDQN, counters(sb3.GPBoundedDQN, spoil=withheld)).learn(16)
    assert model.reward_model.gp.n_observations == 14
    with pytest.raises(ValueError, match="reward that is not finite"):
        tiny(sb3.DQN, counters(sb3.DQN, spoil=withheld)).learn(8)
    with pytest.raises(ValueError, match=r"info\['dense'\] is not finite"):
        tiny(
            sb3.PEARL, counters(sb3.PEARL, spoil=at_step(1, dense=math.nan)), critic_reward_key="dense"
        ).learn(8)


def test_nan_is_allowed_in_padding_and_where_the_users_extractor_removes_it():
    class Cleaning(FlattenExtractor):
        def forward(self, observations):
            return observations.nan_to_num()

    def with_extractor(kind):
        env = counters(sb3.A2C, spoil=at_step(2, observation=math.nan))
        return tiny(sb3.A2C, env, policy_kwargs={"features_extractor_class": kind})

    def with_candidates(mask):
        space = spaces.Dict(rows=spaces.Box(-1, 1, (3, 1)), mask=spaces.MultiBinary(3))
        shown = {"rows": np.array([[0], [1], [math.nan]], np.float32), "mask": np.array(mask, np.int8)}
        env = TransformObservation(Counter(sb3.DQN), lambda _: dict(shown), space)
        return tiny(
            sb3.DQN, env, "MultiInputPolicy", dueling=False, action_mask_key="mask", candidate_key="rows"
        )

    assert with_extractor(Cleaning).learn(16).learner.n_updates
    assert with_candidates([1, 1, 0]).learn(16).learner.n_updates
    for model in (with_extractor(type("Plain", (FlattenExtractor,), {})), with_candidates([1, 0, 1])):
        with pytest.raises(ValueError, match="is nan"):
            model.learn(16)


def test_huge_finite_numbers_are_not_mistaken_for_infinite_ones():
    checked, dones = tiny(sb3.A2C)._checked(counters(sb3.A2C)), np.zeros(2, bool)
    checked._settled(np.full((2, 3), 1e308), np.full(2, 1e308), dones, [{}, {}])
    with pytest.raises(ValueError, match="inf"):
        checked._settled(np.array([[math.inf, -math.inf, 0]]), np.zeros(1), dones, [{}])


OUT_OF_RANGE = {
    "learning_rate": [-1e-3, math.inf, "1e-3"],
    "gamma": [-0.1, 1.5],
    "gae_lambda": [1.5],
    "tau": [-0.1, 2],
    "batch_size": [0, 2.5],
    "buffer_size": [0, 1e3],
    "n_steps": [0, 2.5],
    "train_freq": [0, (-1, "step")],
    "gradient_steps": [0.5],
    "max_grad_norm": [0],
    "max_grad_value": [-1],
    "vf_coef": [-1],
    "ent_coef": [math.inf],
    "clip_range": [-0.1],
    "target_kl": [-1],
    "n_options": [0],
    "n_members": [2.5],
    "latent_dim": [0],
    "rl_episodes": [-1],
    "critic_learning_rate": [-1],
    "prioritized_eps": [0],
    "stats_window_size": [-1],
}
NOT_NUMERIC = ("seed", "verbose", "sde_sample_freq")


def numeric_arguments(algorithm):
    ours = (kind for kind in algorithm.__mro__ if kind.__module__.startswith("rl_plugins"))
    signatures = [inspect.signature(kind.__init__) for kind in ours if "__init__" in vars(kind)]
    found = {name: str(x.annotation) for signature in signatures for name, x in signature.parameters.items()}
    return {name for name, kind in found.items() if "float" in kind or "int" in kind} - {*NOT_NUMERIC}


@every_algorithm
def test_every_number_has_a_range(algorithm):
    """NaN is in none, so a new argument that nothing checks fails here."""
    env = counters(algorithm)
    for name in sorted(numeric_arguments(algorithm) - {"exploration"}):
        for value in [math.nan, *OUT_OF_RANGE.get(name, [])]:
            with pytest.raises((ValueError, AssertionError), match=name.removeprefix("rms_prop_")):
                tiny(algorithm, env, **{name: value})


def test_unusual_settings_that_train_are_not_refused():
    subclass = type("Own", (sb3.A2C,), {"tau": "mine"})
    assert (
        subclass("MlpPolicy", Counter(sb3.A2C), ent_coef=-0.1, max_grad_norm=math.inf)
        .learn(5)
        .learner.n_updates
    )
    model = tiny(
        sb3.DQN, learning_starts=-1, target_update_interval=1e4, batch_size=np.int64(2), gradient_steps=-1
    )
    assert model.learn(8).learner.n_updates == 8


@every_algorithm
def test_a_misspelt_argument_is_named_wherever_it_is_given(algorithm, tmp_path):
    misspelt = [{"gama": 0.9}, {"policy_kwargs": {"gama": 0.9}}]
    for arguments in misspelt + [{"gp_kwargs": {"gama": 0.9}}] * takes(algorithm, "gp_kwargs"):
        with pytest.raises(TypeError, match="gama"):
            tiny(algorithm, **arguments)
    tiny(algorithm).save(tmp_path / "model")
    with pytest.raises(TypeError, match=r"'gama'\. Did you mean 'gamma'"):
        algorithm.load(tmp_path / "model", gama=0.9)
    with pytest.raises(ValueError, match="gamma"):
        algorithm.load(tmp_path / "model", gamma=2)


@every_algorithm
def test_a_size_that_cannot_fit_is_refused_with_the_memory_it_needs(algorithm):
    sizes = ["n_members", *(["batch_size", "buffer_size"] if algorithm in OFF_POLICY else ["n_steps"])]
    for name in sizes[: 2 if algorithm in META else 3]:  # their buffers grow with the data
        if takes(algorithm, name):
            with pytest.raises(MemoryError, match=rf"{name}.* would need [\d,.]+ TiB; this machine has"):
                tiny(algorithm, **{name: 10**12})


def test_networks_gps_and_priorities_that_cannot_fit_are_refused_in_torchrl_too():
    with pytest.raises(MemoryError, match=r"capacity=1000000 inducing points would need 21\.8 TiB"):
        tiny(sb3.GPBoundedDQN, gp_kwargs={"capacity": 10**6})
    for build in (lambda n: RewardGP(1, n), lambda n: EnsembleQNetwork(4, 2, n), PrioritizedSampler):
        with pytest.raises(MemoryError, match="would need"):
            build(10**12)


def test_a_buffer_larger_than_memory_still_serves_a_short_run(monkeypatch):
    monkeypatch.setattr("rl_plugins.data.sizes.machine_memory", lambda: 1000)
    with pytest.warns(UserWarning, match="run out before it is full"):
        model = tiny(sb3.DQN)
    assert model.learn(16).learner.n_updates


@pytest.mark.parametrize("algorithm", [sb3.DQN, sb3.PPO, sb3.PEARL], ids=lambda kind: kind.__name__)
def test_predict_refuses_an_observation_that_is_not_finite(algorithm):
    with pytest.raises(ValueError, match=r"observation\[1, 2\] is nan"):
        tiny(algorithm).predict(np.float32([[0, 0, 0], [0, 0, np.nan]]))


def test_environments_of_other_conventions_are_refused_with_the_cure():
    with pytest.raises(TypeError, match="make_vec_env"):
        tiny(sb3.PPO, gym.make_vec("CartPole-v1", 2, "sync"))
    with pytest.raises(ValueError, match="CostInInfo"):
        tiny(sb3.DQN, counters(sb3.DQN, spoil=lambda _, outcome: outcome.insert(2, 0.0))).learn(4)
