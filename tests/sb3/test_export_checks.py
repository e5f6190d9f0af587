"""No export chooses an action for an observation that is not finite."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins import sb3
from tests.sb3.runs import counters, every_algorithm, tiny
from tests.sb3.test_export import as_onnx
from tests.sb3.test_safety import Slate

BROKEN = torch.tensor([[0, torch.nan, 0]])


def act(module, observation):
    return module(observation, module.initial_state(), torch.ones(1, dtype=torch.bool))[0]


@every_algorithm
def test_the_module_refuses_nan(algorithm):
    with pytest.raises(ValueError, match="NaN or infinite"):
        act(tiny(algorithm).export(), BROKEN)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_refuses_what_clipping_or_a_relu_would_hide(tmp_path):
    module = tiny(sb3.DQN, VecNormalize(counters(sb3.DQN))).export()
    run = as_onnx(module, np.zeros(3, np.float32), tmp_path)
    for bad in (np.nan, np.inf):
        with pytest.raises(Exception, match="out of data bounds"):
            run(np.float32([[0, 0, 0], [0, bad, 0]]), [], np.ones(2, bool))


class FillsOneSensor(FlattenExtractor):
    def forward(self, observations):
        return torch.cat([observations[:, :2].nan_to_num(), observations[:, 2:]], -1)


def test_a_custom_extractor_may_give_nan_a_meaning():
    module = tiny(sb3.DQN, policy_kwargs={"features_extractor_class": FillsOneSensor}).export()
    assert act(module, BROKEN) == act(module, torch.zeros(1, 3))
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        module.program(np.zeros(3, np.float32)).module()(
            BROKEN.roll(1).repeat(2, 1), (), torch.ones(2).bool()
        )


def test_only_padding_among_candidates_may_hold_nan():
    module = tiny(
        sb3.DQN, Slate(), "MultiInputPolicy", candidate_key="items", action_mask_key="mask", dueling=False
    ).export()
    items = torch.tensor([[[0.0], [torch.nan], [0], [0]]])
    assert act(module, {"items": items, "mask": torch.tensor([[0, 0, 1, 0]])}) == 2
    with pytest.raises(ValueError, match="NaN or infinite"):
        act(module, {"items": items, "mask": torch.tensor([[0, 1, 1, 0]])})
