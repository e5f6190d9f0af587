"""What ``scripts/save_fixtures.py`` saved with each release opens whole, acts the same and trains on."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common.save_util import load_from_zip_file

from rl_plugins import sb3
from rl_plugins._util.formats import FORMAT_VERSION
from rl_plugins.recording import load_recording
from tests.meta_support import ALGORITHMS
from tests.sb3 import saved_cases as cases

SAVED = Path(__file__).parent / "saved"
# Older statistics that today's scales have taken over, and where two of them went.
MIGRATED = re.compile(
    r"inputs\.\d+\.(low|high|mean_square)$|policy/reward_moments\.|\.?input_(mean|variance)$(?<!gp.input_mean)(?<!gp.input_variance)"
)
MOVED = {
    "reward_moments.running_mean": "reward_units.centre",
    "reward_moments.running_var": "reward_units.variance",
}
pytestmark = pytest.mark.filterwarnings("error:Could not deserialize")


def each(pattern):
    paths = sorted(SAVED.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(SAVED).as_posix())


def assert_holds(found, expected, tolerance=0):
    """``found`` may have more, which a later format added."""
    assert expected and expected.keys() <= found.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


def expected_beside(path, prefix=""):
    with np.load(path.with_name("expected.npz")) as expected:
        return {name: value for name, value in expected.items() if name.startswith(prefix)}


def opened(path):
    case = path.parent.name
    return getattr(sb3, cases.CASES[case][0]).load(path, cases.environment(case, path.parent), "cpu")


def test_the_cases_cover_every_class():
    assert {name for name, _, _ in cases.CASES.values()} == set(ALGORITHMS)
    present = SAVED / f"format_{FORMAT_VERSION}"
    assert {path.parent.name for path in present.glob("*/model.zip")} == set(cases.CASES)


@each("*/model.zip")
def test_a_model_and_its_buffer_open_whole_act_the_same_and_train_on(path):
    model = opened(path)
    assert model.format_version == FORMAT_VERSION
    _, parameters, variables = load_from_zip_file(path, load_data=False, device="cpu")
    found, saved = cases.arrays(model.get_parameters()), cases.arrays(parameters)
    saved = {name.replace("_head_training.", "_constraints/safety/"): x for name, x in saved.items()}
    assert_holds(found, {name: x for name, x in saved.items() if not MIGRATED.search(name)})
    for name in filter(MIGRATED.search, saved):
        for old, new in MOVED.items():
            if name.endswith(old):
                np.testing.assert_allclose(
                    found[name.removesuffix(old) + new], saved[name].squeeze(), rtol=1e-6, atol=1e-6
                )
    for name, value in (variables or {}).items():
        assert torch.equal(getattr(model, name), value)
    if hasattr(model, "load_replay_buffer"):
        model.load_replay_buffer(path.with_name("buffer.pkl"))
        assert_holds(cases.columns(model.replay_buffer), expected_beside(path, "stored"))
    outputs, expected = cases.outputs(path.parent.name, model), expected_beside(path, "outputs")
    if isinstance(model, sb3.PEARL | sb3.VariBAD):  # an older belief has no rival and no surprise
        outputs["outputs/state"] = outputs["outputs/state"][:, : expected["outputs/state"].shape[1]]
    assert_holds(outputs, expected, 1e-4)
    before = cases.arrays(model.policy.state_dict())
    model.learn(16, reset_num_timesteps=False)
    assert any((before[name] != x).any() for name, x in cases.arrays(model.policy.state_dict()).items())


@each("*/policy.pth")
def test_a_policy_opens_whole(path):
    policy = opened(path.with_name("model.zip")).policy
    # A policy's own file names its activation, and so needs no flag for tanh.
    expected = {name: x for name, x in policy.state_dict().items() if not (name.endswith(".is_tanh") and x)}
    assert_holds(cases.arrays(type(policy).load(path, "cpu").state_dict()), cases.arrays(expected))


@each("options/*.option")
def test_an_option_opens_and_says_the_same(path):
    found = cases.option_outputs(path.stem, sb3.Option.load(path))
    assert_holds(found, expected_beside(path, f"{path.stem}/"), 1e-4)


@each("recording/steps")
def test_a_recording_opens_whole(path):
    assert_holds(cases.arrays(load_recording(path)), expected_beside(path))
