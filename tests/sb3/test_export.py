"""``model.export()``: whole episodes under onnxruntime against ``predict``."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from rl_plugins import sb3
from tests.sb3.runs import counters, each, tiny
from tests.sb3.test_masks import Strict, masked
from tests.sb3.test_memory import with_memory
from tests.support import Toy

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def scrambled(model):
    """A short run leaves a policy that always takes one action."""
    for name, parameter in model.learn(24).policy.named_parameters():
        if not name.startswith("encoder"):
            parameter.data.normal_(0, 0.1 if name.endswith("bias") else 1)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        normalizer.training = False
    return model


def as_onnx(module, example, path):
    module.to_onnx(path / "policy.onnx", example)
    assert b'.py", line' not in (path / "policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession(path / "policy.onnx")

    def run(observation, state, is_first, *masks):
        parts = (
            {f"observation_{k}": x for k, x in observation.items()} if isinstance(observation, dict) else {}
        )
        inputs = parts or {"observation": observation}
        inputs |= dict(
            zip([*module.state_names, "is_first", "action_masks"], [*state, is_first, *masks], strict=False)
        )
        action, *state = session.run(["action", *(f"next_{name}" for name in module.state_names)], inputs)
        return action, state

    return run


def as_program(module, example):
    program = module.program(example).module()

    def run(*inputs):
        action, state = program(*map(tensors, inputs))
        return action.numpy(), [part.numpy() for part in state]

    return run


def tensors(value):
    if isinstance(value, dict):
        return {key: tensors(part) for key, part in value.items()}
    return tuple(map(tensors, value)) if isinstance(value, list | tuple) else torch.tensor(value)


def assert_plays_like_predict(model, convert, env=None, state=None):
    env, normalizer, module = env or model.get_env(), model.get_vec_normalize_env(), model.export()
    seen, starts, actions = env.reset(), np.ones(env.num_envs, bool), []
    own = [part.numpy() for part in module.initial_state(env.num_envs)] if state is None else state
    run = convert(module, seen if normalizer is None else normalizer.get_original_obs())
    for _ in range(16):
        masks = [np.array(env.env_method("action_masks"), bool)] if module.takes_masks else []
        expected, state = model.predict(seen, state, starts, True, *masks)
        found, own = run(seen if normalizer is None else normalizer.get_original_obs(), own, starts, *masks)
        assert found.shape == expected.shape
        for pair in zip([found, *own], [expected, *(state or ())], strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)
        seen, _, starts, _ = env.step(expected)
        actions.append(expected)
    assert len(np.unique(actions)) > 1


@each([sb3.GPBoundedDQN, sb3.OptionDQN, sb3.XQC])
def test_onnx_plays_whole_episodes_like_predict(algorithm, tmp_path):
    settings = {"act": "safe", "safety_threshold": 1.0} if algorithm is sb3.GPBoundedDQN else {}
    env = VecNormalize(counters(algorithm, 3), clip_obs=1.5)
    model = scrambled(tiny(algorithm, env, policy_kwargs={"net_arch": [32]}, **settings))
    if algorithm is sb3.GPBoundedDQN:  # so that what is safe depends on the observation
        inputs = [[e, t, z, *np.eye(3)[a]] for e, t, z, a in np.ndindex(6, 5, 4, 3)]
        rewards = [9.0 * (z % 3 == a) for _, _, z, a in np.ndindex(6, 5, 4, 3)]
        model.reward_model.gp.observe(torch.tensor(inputs), torch.tensor(rewards))
    assert_plays_like_predict(model, partial(as_onnx, path=tmp_path))


def test_onnx_with_a_memory_options_and_masks_for_several_parts(tmp_path):
    env = make_vec_env(partial(Strict, spaces.MultiDiscrete([3, 2])), 3)
    model = scrambled(with_memory(sb3.OptionCritic, env))
    assert_plays_like_predict(model, partial(as_onnx, path=tmp_path))
    with pytest.raises(ValueError, match="action_masks"):
        model.export()(torch.ones(1, 5), model.export().initial_state(), torch.ones(1, dtype=torch.bool))


def test_onnx_with_a_memory_images_and_spaces_that_need_converting(tmp_path):
    parts = {"a.b": spaces.Discrete(3, start=-1), "image": spaces.Box(0, 255, (7, 7, 3), np.uint8)}
    make = partial(Toy, spaces.Dict(parts), spaces.Discrete(3, start=5))
    model = with_memory(sb3.PPO, make_vec_env(make, 2), "MultiInputLstmPolicy").learn(8)
    model.policy.action_net.weight.data.normal_(0, 100)
    assert_plays_like_predict(model, partial(as_onnx, path=tmp_path), make_vec_env(make, 1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: masked(sb3.BootstrappedDQN, as_key=True),
        lambda: masked(sb3.PEARL, base="dqn"),
        lambda: masked(sb3.A2C, as_key=True, space=spaces.MultiBinary(2)),
        lambda: tiny(sb3.PPO, make_vec_env("Pendulum-v1", 3), use_sde=True),
        lambda: tiny(sb3.SAC, make_vec_env("Pendulum-v1", 3), use_sde=True),
        lambda: tiny(
            sb3.ProximalOptionCritic, counters(sb3.SAC, action_space=spaces.Box(-9, 9, (2, 1), int))
        ),
    ],
)
def test_a_program_plays_like_predict(make):
    assert_plays_like_predict(scrambled(make()), as_program)


def test_the_module_is_a_copy_and_holds_the_normalization_that_the_model_trained_with(tmp_path):
    model = tiny(sb3.SAC, VecNormalize(counters(sb3.SAC))).learn(16)
    model.save(tmp_path / "model"), model.env.save(tmp_path / "normalizer.pkl")
    module, inputs = model.export(), (torch.randn(5, 3), (), torch.ones(5, dtype=torch.bool))
    expected = module(*inputs)[0]
    model.learn(16)
    loaded = sb3.SAC.load(tmp_path / "model")
    for same in (module, loaded.export(), loaded.export(tmp_path / "normalizer.pkl")):
        assert torch.equal(same(*inputs)[0], expected)
    assert not torch.equal(model.export()(*inputs)[0], expected)
    with pytest.raises(ValueError, match="Expected a batch"):
        module(torch.randn(5, 6), *inputs[1:])
    with pytest.raises(ValueError, match="VecNormalize outside"):
        tiny(sb3.PPO, VecFrameStack(VecNormalize(counters(sb3.PPO)), 2)).export()


def test_statistics_are_found_under_another_normalizer_and_missed_in_a_file_of_sb3s(tmp_path):
    inner = VecNormalize(counters(sb3.SAC), norm_reward=False)
    model = stable_baselines3.A2C("MlpPolicy", VecNormalize(inner, norm_obs=False)).learn(10)
    model.save(tmp_path / "model")
    raw, inputs = np.float32([[1, 2, 3]]), ((), torch.ones(1, dtype=torch.bool))
    found = sb3.A2C.load(tmp_path / "model", model.env).export()(torch.tensor(raw), *inputs)[0]
    np.testing.assert_allclose(found, model.predict(inner.normalize_obs(raw), deterministic=True)[0], 1e-4)
    with pytest.raises(ValueError, match="does not say"):
        sb3.A2C.load(tmp_path / "model").export()
