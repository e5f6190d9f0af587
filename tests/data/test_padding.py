"""Padding, however TorchRL and TensorDict mark it, is neither stored nor trained on."""

import pytest
import torch
from gymnasium import spaces
from tensordict import pad_sequence
from torchrl.collectors.utils import split_trajectories

from rl_plugins.data import TaskReplayBuffer
from rl_plugins.data.finite import require_finite
from rl_plugins.data.padding import unpadded
from rl_plugins.objectives import DQNLoss
from rl_plugins.recording import Recorder, load_recording
from rl_plugins.sb3 import DQN
from tests.support import Table, tabular_steps

REWARDS = [1.0, 2.0, 3.0, 4.0]


def episodes():
    return tabular_steps([0] * 4, [0] * 4, REWARDS, [0] * 4, [True, False, False, True])


def marked(key, dtype, shape=(2, 3)):
    padded = split_trajectories(episodes())
    return padded.set(key, padded.pop("mask").to(dtype).reshape(shape))


@pytest.mark.parametrize(
    "pad",
    [
        lambda: split_trajectories(episodes()),
        lambda: marked("mask", torch.float32, (2, 3, 1)),
        lambda: marked(("collector", "mask"), torch.long),
        lambda: marked(("collector", "mask"), torch.uint8, (2, 3, 1)),
        lambda: pad_sequence([episodes()[:1], episodes()[1:]], return_mask=True),
    ],
)
def test_padding_is_left_out_everywhere(pad, tmp_path):
    padded = pad()
    loss = DQNLoss(Table(q=[[9.0, 0.0]]), delay_value=False)
    torch.testing.assert_close(loss(padded.clone())["loss"], loss(episodes())["loss"])
    padded["next", "reward"][0, 1:] = torch.nan
    require_finite(padded)
    Recorder(tmp_path, 6).extend(padded)
    assert load_recording(tmp_path)["next", "reward"].flatten().tolist() == REWARDS
    (by_task := TaskReplayBuffer(1)).extend(padded, 0)
    assert len(by_task) == 4
    model = DQN("MlpPolicy", (spaces.Discrete(2), spaces.Discrete(2)), buffer_size=6).learn_offline(padded, 0)
    assert model.replay_buffer.rewards.ravel().tolist() == [*REWARDS, 0, 0]


def test_other_entries_named_mask_are_not_padding():
    flags = torch.tensor([False, True, False, True])
    assert len(unpadded(episodes().set("mask", torch.stack([flags, ~flags], -1)))) == 4  # an action mask
    assert len(unpadded(episodes().set("mask", flags).set(("next", "mask"), flags))) == 4  # an observation
    with pytest.raises(ValueError, match="last step would be left out"):
        unpadded(episodes().set("mask", ~episodes()["next", "done"]))
