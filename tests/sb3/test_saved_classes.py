"""Every class that a released file names by its path is still there, and opens that file."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file

from rl_plugins import sb3
from tests.sb3.runs import OFF_POLICY, weights
from tests.support import Toy

FOLDER = Path(__file__).parent / "saved" / "format_1" / "policies"
IMAGE = spaces.Box(0, 255, (1, 4, 4), np.uint8)  # the files flatten it: a real CNN would take megabytes
SPACES = {
    "MlpPolicy": spaces.Box(-1, 1, (3,)),
    "CnnPolicy": IMAGE,
    "MultiInputPolicy": spaces.Dict(cell=spaces.Discrete(4), speed=spaces.Box(-1, 1, (2,))),
}
# The other classes share these policies and buffers.
ALGORITHMS = [sb3.OptionCritic, sb3.PPO, sb3.DQN, sb3.BootstrappedDQN, sb3.SAC, sb3.PEARL, sb3.VariBAD]
pytestmark = pytest.mark.filterwarnings("error:Could not deserialize")


def environment(algorithm, policy):
    return Toy(SPACES[policy], spaces.Box(-1, 1, (1,)) if algorithm is sb3.SAC else None)


def saved_moments(path):
    state = load_from_zip_file(path, load_data=False, device="cpu")[1]["policy"]
    return sum(float(x.abs().sum()) for name, x in state.items() if name.startswith("reward_moments."))


def outputs(model):
    def is_saved(path):  # these files have no scales, flags or predictor, and PEARL's no moments of rewards
        if any(name in path for name in ("scale.", "reward_units.", "predictor.", "is_tanh")):
            return False
        return "reward_moments" not in path or not isinstance(model, sb3.PEARL)

    model.observation_space.seed(0)
    actions = [model.predict(model.observation_space.sample(), deterministic=True)[0] for _ in range(8)]
    found = {
        "actions": np.array(actions),
        "sum": sum(np.abs(x).sum(dtype=float) for path, x in weights(model).items() if is_saved(path)),
    }
    if isinstance(model, sb3.BootstrappedDQN):
        found["masks"] = model.replay_buffer.bootstrap_masks
    if isinstance(model, sb3.DQN | sb3.SAC):
        found["stored"] = model.replay_buffer.actions
    return found


@pytest.mark.parametrize("policy", SPACES)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda kind: kind.__name__)
def test_it_opens_whole_and_trains_on(algorithm, policy):
    path = FOLDER / f"{algorithm.__name__}-{policy}"
    model = algorithm.load(path, environment(algorithm, policy), "cpu")
    if algorithm in OFF_POLICY:
        model.load_replay_buffer(path)
    assert model.policy_class is algorithm.policy_aliases[policy]
    with np.load(path.with_suffix(".npz")) as expected:
        for name, value in outputs(model).items():
            # The sum had VariBAD's three moments of the critic's rewards, which have become its reward_units.
            known = saved_moments(path) if name == "sum" else 0
            np.testing.assert_allclose(value + known, expected[name], atol=1e-5)
    assert model.learn(16, reset_num_timesteps=False).learner.n_updates > 0
