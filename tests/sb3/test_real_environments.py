"""Environments as people write them give the same run as a tidy one."""

import multiprocessing
from functools import cache, partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

from rl_plugins import sb3
from tests.sb3.runs import (
    OFF_POLICY,
    Counter,
    assert_same,
    counters,
    stored,
    tiny,
    weights,
)
from tests.sb3.test_contract import make, on_four
from tests.support import Toy

STEPS = 24


def seen_as(space, convert):
    return lambda env: TransformObservation(env, convert, space)


def trained(algorithm, wrap=None, policy="MlpPolicy", stack=None, vec_env=None, **kwargs):
    env = make_vec_env(partial(Counter, algorithm), 2, wrapper_class=wrap, **(vec_env or {}))
    try:
        return tiny(algorithm, stack(env) if stack else env, policy, **kwargs).learn(STEPS)
    finally:
        env.close()


@cache
def tidy_run(algorithm):
    return weights(trained(algorithm))


def box(dtype, shape=(3,)):
    return spaces.Box(0, 200, shape, dtype)


def careless(env):
    """Gives other types than it declares, and sets both end flags at once."""

    def spoil(_, outcome):
        outcome[2:4] = np.bool_(outcome[2]), np.bool_(outcome[2] or outcome[3])

    env.unwrapped.spoil = spoil
    return TransformReward(TransformObservation(env, lambda x: x.astype(int).tolist(), None), int)


NUMBERS = {
    "float64": lambda env: TransformReward(seen_as(box(np.float64), np.float64)(env), np.float64),
    "uint16": lambda env: TransformReward(seen_as(box(np.uint16), np.uint16)(env), np.int8),
    "careless": careless,
}


@on_four
@pytest.mark.parametrize("numbers", NUMBERS)
def test_the_types_of_numbers_change_nothing(algorithm, numbers):
    assert_same(weights(trained(algorithm, NUMBERS[numbers])), tidy_run(algorithm))


@on_four
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="spawning takes seconds")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_subprocesses_which_convert_no_type_change_nothing(algorithm):
    vec_env = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    assert_same(weights(trained(algorithm, careless, vec_env=vec_env)), tidy_run(algorithm))


@on_four
@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_whole_numbers_under_vec_normalize_and_frame_stacking_change_nothing(algorithm, policy):
    def run(dtype):
        in_dict = seen_as(spaces.Dict(x=box(dtype)), lambda x: {"x": dtype(x)})
        wrap = seen_as(box(dtype), dtype) if policy == "MlpPolicy" else in_dict
        return trained(algorithm, wrap, policy, lambda env: VecNormalize(VecFrameStack(env, 2)))

    whole, real = run(np.int64), run(np.float64)
    assert_same(weights(whole), weights(real), tolerance=1e-4)
    if algorithm in OFF_POLICY:
        assert_same(stored(whole), stored(real), tolerance=1e-4)


TIDY_PARTS = spaces.Dict(
    {
        "0": spaces.Discrete(6),
        "1": spaces.MultiDiscrete([6, 4]),
        "2": spaces.Box(0, 99, (1,)),
        "3": spaces.MultiBinary(2),
    }
)
ODD_PARTS = spaces.Tuple(
    [
        spaces.Discrete(6, start=-2),
        spaces.MultiDiscrete([[6], [4]], start=[[1], [5]], dtype=np.int32),
        spaces.Box(0, 99, ()),
        spaces.MultiBinary([1, 2]),
    ]
)


def tidy_parts(x):
    return {"0": int(x[1]), "1": x[1:].astype(int), "2": x[:1], "3": (x[1:] > 1).astype(np.int8)}


def odd_parts(x):
    return int(x[1]) - 2, np.int32([[x[1] + 1], [x[2] + 5]]), x[0], (x[None, 1:] > 1).astype(np.int8)


def odd_actions(env):
    """The same actions, numbered from -1 or given as a scalar."""
    is_box = isinstance(env.action_space, spaces.Box)
    space = spaces.Box(-1, 1, ()) if is_box else spaces.Discrete(3, start=-1)

    def convert(action):
        assert space.contains(np.asarray(action))
        return action[None] if is_box else action + 1

    return TransformAction(env, convert, space)


@on_four
def test_how_spaces_are_parametrized_changes_nothing(algorithm, tmp_path):
    def odd(env):
        return odd_actions(seen_as(ODD_PARTS, odd_parts)(env))

    model = trained(algorithm, odd, "MultiInputPolicy")
    tidy = trained(algorithm, seen_as(TIDY_PARTS, tidy_parts), "MultiInputPolicy")
    assert_same(weights(model), weights(tidy))

    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", device="cpu")
    for x in np.array([[1, 0, 3], [2, 5, 0]], np.float32):
        expected = tidy.predict(tidy_parts(x), deterministic=True)[0]
        for each_model in (model, loaded):
            action = each_model.predict(odd_parts(x), deterministic=True)[0]
            assert action.shape == () and action == (
                expected[0] if algorithm in (sb3.SAC, sb3.XQC) else expected - 1
            )
        if algorithm is sb3.GPBoundedDQN:
            bounds = (
                loaded.action_probability_bounds(odd_parts(x)),
                tidy.action_probability_bounds(tidy_parts(x)),
            )
            np.testing.assert_array_equal(*bounds)
    for env in (model.get_env(), model.env):
        assert evaluate_policy(model, env, 2) == evaluate_policy(tidy, tidy.get_env(), 2)


@on_four
def test_a_lone_index_may_start_anywhere(algorithm):
    odd = trained(
        algorithm, seen_as(spaces.Discrete(6, start=7, dtype=np.uint8), lambda x: np.uint8(x[1] + 7))
    )
    assert_same(weights(odd), weights(trained(algorithm, seen_as(spaces.Discrete(6), lambda x: int(x[1])))))


CONTINUOUS = [
    sb3.OptionCritic,
    sb3.ProximalOptionCritic,
    sb3.PPO,
    sb3.A2C,
    sb3.SAC,
    sb3.XQC,
    sb3.PEARL,
    sb3.VariBAD,
]
BOXES = [
    spaces.Box(-2, 2, (2, 1), np.int64),
    spaces.Box(np.array([-1.0, 0.5]), np.array([3.0, 0.5]), dtype=np.float64),
]
CHOICES = [spaces.MultiDiscrete([[2, 3]], start=[[-1, 4]]), spaces.MultiBinary([2, 2])]


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [(kind, space) for kind in CONTINUOUS for space in BOXES] + [(sb3.PPO, space) for space in CHOICES],
    ids=lambda x: getattr(x, "__name__", None) or f"{type(x).__name__}-{x.dtype}",
)
def test_every_action_lies_in_the_environments_space(algorithm, space):
    taken = []

    def wrap(env):
        return TransformAction(env, lambda action: taken.append(action) or action, space)

    model = trained(algorithm, wrap)
    taken.append(model.predict(np.zeros(3))[0])
    assert all(space.contains(action.astype(space.dtype, casting="same_kind")) for action in taken)
    assert len({action.tobytes() for action in taken}) > 2


@on_four
def test_images_may_have_their_channels_last_and_lie_in_a_tuple(algorithm):
    def picture(x):
        return np.outer(np.arange(36), np.arange(36) % (2 + x[1])).astype(np.uint8)

    first, last = (spaces.Box(0, 255, shape, np.uint8) for shape in ((1, 36, 36), (36, 36, 1)))
    wraps = [
        seen_as(spaces.Dict({"0": first}), lambda x: {"0": picture(x)[None]}),
        seen_as(spaces.Tuple([last]), lambda x: (picture(x)[..., None],)),
    ]
    settings = {"policy_kwargs": {"net_arch": [4], "features_extractor_kwargs": {"cnn_output_dim": 4}}}
    if algorithm is sb3.GPBoundedDQN:
        settings["gp_features"] = lambda observation: observation["0"][:, 0, 1].float()
    runs = [weights(trained(algorithm, wrap, "MultiInputPolicy", **settings)) for wrap in wraps]
    assert_same(*runs, tolerance=1e-5)  # another layout in memory rounds differently


def test_predict_translates_what_a_frame_stack_gives_in_the_array_that_it_reuses():
    model = trained(sb3.A2C, odd_actions, stack=partial(VecFrameStack, n_stack=2))
    observation = model.get_env().reset()
    actions = [model.predict(x, deterministic=True)[0].tolist() for x in (observation, observation.copy())]
    assert actions[0] == actions[1]


def test_a_model_follows_the_spaces_of_a_new_environment():
    model, observation = tiny(sb3.A2C, Counter(sb3.A2C)), np.zeros(3)
    plain = model.predict(observation, deterministic=True)[0]
    model.set_env(odd_actions(Counter(sb3.A2C)))
    assert model.predict(observation, deterministic=True)[0] == plain - 1
    model.set_env(Counter(sb3.A2C))
    assert model.predict(observation, deterministic=True)[0] == plain


@on_four
def test_one_step_episodes_bootstrap_only_if_truncated(algorithm):
    """With γ=0 nothing bootstraps, so only where episodes time out can γ matter."""

    def run(gamma, terminated):
        def spoil(_, outcome):
            outcome[2:4] = terminated, True

        return weights(tiny(algorithm, counters(algorithm, length=1, spoil=spoil), gamma=gamma).learn(16))

    expected = run(0.0, True)
    assert_same(run(0.9, True), expected)
    assert any((value != expected[path]).any() for path, value in run(0.9, False).items())


@on_four
def test_what_cannot_be_taken_is_refused_with_what_can(algorithm):
    refused = [
        (spaces.Dict(a=spaces.Discrete(2)), "MultiDiscrete, which PPO takes"),
        (spaces.Box(-np.inf, np.inf, (1,)), "finite bounds" if algorithm in CONTINUOUS else "SAC or PPO"),
    ]
    if algorithm not in (sb3.PPO, sb3.A2C):
        refused.append((spaces.MultiBinary(2), r"PPO and A2C take it\."))
    if not hasattr(algorithm, "gae_lambda"):
        refused.append((spaces.MultiDiscrete([2, 2]), "as do both Option-Critics"))
    for space, message in refused:
        with pytest.raises(ValueError, match=message):
            tiny(algorithm, Counter(algorithm, action_space=space))
    for space, message in [
        (spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2))), "FlattenObservation"),
        (spaces.Text(5), "TransformObservation"),
        (spaces.Tuple([spaces.Sequence(spaces.Discrete(2))]), "TransformObservation"),
    ]:
        with pytest.raises(ValueError, match=message):
            tiny(algorithm, seen_as(space, None)(Counter(algorithm)))
    shifted = seen_as(spaces.Discrete(6, start=1), None)
    with pytest.raises(ValueError, match=r"VecNormalize.*FlattenObservation"):
        trained(algorithm, shifted, stack=partial(VecNormalize, norm_obs=False))


class ScalarExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 1)

    def forward(self, observation):
        assert observation.ndim == 1
        return observation.unsqueeze(-1)


@pytest.mark.parametrize("kind", [sb3.DQN, sb3.BootstrappedDQN, sb3.OptionCritic])
def test_a_users_extractor_gets_scalars_as_they_are(kind, tmp_path):
    def env():
        return Toy(spaces.Box(-1, 1, ()))

    model = make(kind, env(), policy_kwargs={"features_extractor_class": ScalarExtractor}).learn(16)
    model.save(tmp_path / "model")
    loaded = kind.load(tmp_path / "model", env())
    model.set_env(env())
    for each in (model, loaded):
        assert each.learn(16).observation_space.shape == ()
    assert make(kind, env()).observation_space.shape == (1,)
