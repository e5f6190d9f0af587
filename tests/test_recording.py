"""Recording from both front ends, and training on the result."""

import gc
import os
import shutil
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensordict import NonTensorStack, TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv, GymWrapper, SerialEnv

from rl_plugins import sb3
from rl_plugins.builders import build_dqn, build_option_critic
from rl_plugins.learner import Learner, TargetUpdate
from rl_plugins.objectives import DQNLoss
from rl_plugins.recording import Recorder, load_recording
from tests.support import Toy


class Walk(gym.Env):
    """Action 1 ends the episode and pays 1; three steps of action 0 time out. It counts in one array."""

    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return (
            self.count,
            float(action),
            bool(action),
            bool(self.count[0] == 3 and not action),
            {"seen": True},
        )


def test_sb3s_recording_is_what_torchrl_collects(tmp_path):
    actions = [0, 0, 0, 0, 1, 1, 0]
    env = sb3.VecRecorder(make_vec_env(Walk, 2), tmp_path, 100, info_keys=["seen"])
    env.reset()
    for index, action in enumerate(actions):
        env.step(np.array([action, 1]))
        if index == 3:
            env.flush()
    env.close()
    data = load_recording(tmp_path)
    first = data[[0, 1, 2, 3, 8, 9, 10]]

    remaining = iter(actions)
    walk = gym.wrappers.TransformObservation(Walk(), np.copy, None)
    expected = GymWrapper(walk, categorical_action_encoding=True).rollout(
        7, lambda observation: torch.tensor(next(remaining)), break_when_any_done=False
    )
    for key in ["observation", "action", *(("next", name) for name in expected["next"].keys())]:  # noqa: SIM118
        torch.testing.assert_close(first[key], expected[key], msg=str(key))
    assert first["is_init"].flatten().tolist() == [1, 0, 0, 1, 0, 1, 1] and data["next", "seen"].all()
    assert len(data) == 14 and len(data["collector", "traj_ids"].unique()) == 4 + 7


def test_a_policy_is_learned_later_from_what_sb3_did(tmp_path):
    env = sb3.VecRecorder(make_vec_env(Walk, 4), tmp_path, 200)
    sb3.DQN("MlpPolicy", env, learning_starts=1000, buffer_size=200, seed=0).learn(192)
    env.close()

    buffer = ReplayBuffer(storage=LazyMemmapStorage(200))
    buffer.loads(tmp_path)  # TorchRL alone can read it
    _, actor = build_dqn(GymWrapper(Walk(), categorical_action_encoding=True), hidden=[8])
    loss = DQNLoss(actor).make_value_estimator(gamma=0.5)
    learner = Learner(loss, torch.optim.Adam(loss.parameters(), 0.05), target_updater=TargetUpdate(loss))
    for _ in range(80):
        learner.update(buffer.sample(64))
    torch.testing.assert_close(actor(torch.zeros(1))[1], torch.tensor([0.5, 1.0]), atol=0.1, rtol=0)


def test_dict_observations_keep_their_names(tmp_path):
    env = sb3.VecRecorder(make_vec_env("rl_plugins/Recommender-v0"), tmp_path, 12)
    with pytest.raises(ValueError, match="full at capacity=12"):
        sb3.A2C("MultiInputPolicy", env, n_steps=20).learn(20)
    data = load_recording(tmp_path)
    assert data["next", "done"].flatten().nonzero().tolist() == [[9]] and len(data) == 12
    assert data["next", "candidates"][:9].equal(data["candidates"][1:10])
    assert not data["next", "user"][9].equal(data["user"][10])


def test_a_collectors_batches_come_back_whole_and_stay_on_disk(tmp_path):
    env = SerialEnv(2, partial(GymEnv, "CartPole-v1"))
    actor, _ = build_option_critic(env)
    recorder, batches = Recorder(tmp_path, 25), []
    for batch in Collector(
        env, actor, frames_per_batch=10, total_frames=20, auto_register_policy_transforms=True
    ):
        recorder.extend(batch)
        batches.append(batch.reshape(-1).clone())
        assert (load_recording(tmp_path) == torch.cat(batches)).all()
    with pytest.raises(ValueError, match="exceed capacity=25"):
        recorder.extend(batch)
    with pytest.raises(FileExistsError, match="not empty"):
        Recorder(tmp_path, 25)
    with pytest.raises(FileNotFoundError, match="no recording"):
        load_recording(tmp_path / "other")

    moved = tmp_path.rename(tmp_path.with_name("moved"))
    loaded = load_recording(moved)
    loaded["next", "reward"].zero_()
    assert (load_recording(moved)["next", "reward"] == 1).all()


def test_a_plain_environment_is_told_how_to_be_recorded(tmp_path):
    with pytest.raises(TypeError, match="make_vec_env"):
        sb3.VecRecorder(gym.make("CartPole-v1"), tmp_path, 10)


def numbered(start, stop):
    return TensorDict(next={"count": torch.arange(start, stop)}, batch_size=[stop - start])


def counts(folder):
    """What this package reads, once it is known that TorchRL alone reads the same."""
    found = load_recording(folder)["next", "count"].tolist()
    buffer = ReplayBuffer(storage=LazyTensorStorage(9))
    buffer.loads(folder)
    assert buffer[:]["next", "count"].tolist() == found
    return found


def test_a_kill_at_any_moment_keeps_each_finished_write(tmp_path):
    """A killed process leaves the files as they are, so copy them whenever a call into C has changed them."""
    folder, copies, seen = tmp_path / "recording", [], []
    recorder = Recorder(folder, 9)

    def copy(frame, event, function):
        if event == "c_return" and function.__name__ in ("open", "close", "__exit__", "replace", "from_file"):
            state = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
            if state not in seen:
                seen.append(state)
                copies.append((len(recorder), shutil.copytree(folder, tmp_path / str(len(seen)))))

    sys.setprofile(copy)
    try:
        recorder.extend(numbered(0, 3))
        recorder.extend(numbered(3, 6))
    finally:
        sys.setprofile(None)
    assert any(not contents for state in seen for contents in state.values())  # caught in mid-write
    outcomes = set()
    for finished, copied in copies:
        try:
            found = counts(copied)
        except FileNotFoundError as error:
            assert "holds no recording" in str(error)
            found = []
        assert found == list(range(len(found)))
        outcomes.add((finished, len(found)))
    assert outcomes == {(0, 0), (0, 3), (3, 3), (3, 6)}


@pytest.mark.parametrize("before", [0, 3])
def test_a_failed_write_changes_nothing_and_can_be_repeated(tmp_path, before):
    recorder = Recorder(tmp_path, np.int64(9))
    recorder.extend(numbered(0, before))
    with patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        recorder.extend(numbered(before, 6))
    assert len(recorder) == before and (not before or counts(tmp_path) == [0, 1, 2])
    recorder.extend(numbered(before, 6))
    with pytest.raises(ValueError, match=r"differ in .*'other'"):
        recorder.extend(numbered(6, 8).set("other", torch.zeros(2)))
    for text in ("a", NonTensorStack("a", "b")):
        with pytest.raises(TypeError, match=r"tensors only.*'mission'"):
            recorder.extend(numbered(6, 8).update({"next": {"mission": text}}))
    assert counts(tmp_path) == list(range(6))


def test_what_a_buffer_dumped_opens_and_a_buffer_goes_on_from_a_recording(tmp_path):
    (dumped := tmp_path / "dumped").mkdir()
    buffer = ReplayBuffer(storage=LazyMemmapStorage(9, scratch_dir=dumped / "storage"))
    buffer.extend(numbered(0, 4))
    buffer.dumps(dumped)
    assert counts(dumped) == [0, 1, 2, 3]
    Recorder(tmp_path / "new", 9).extend(numbered(0, 2))
    buffer = ReplayBuffer(storage=LazyTensorStorage(9))
    buffer.loads(tmp_path / "new")
    buffer.extend(numbered(2, 5))
    assert buffer[:]["next", "count"].tolist() == list(range(5))


def test_discrete_values_are_recorded_from_zero_under_any_free_name(tmp_path):
    names = ["items", "keys", "meta", "a/b", "a.b", "storage_metadata"]
    space = gym.spaces.Dict({name: gym.spaces.Discrete(1, start=5) for name in names})
    env = sb3.VecRecorder(make_vec_env(lambda: Toy(space, gym.spaces.Discrete(3, start=-1), 2)), tmp_path, 9)
    env.reset()
    for action in (-1, 1, 0):
        env.step(np.array([action]))
    env.close()
    data = load_recording(tmp_path)
    assert data["action"].tolist() == [0, 2, 1]
    assert all(data[name].tolist() == data["next", name].tolist() == [0, 0, 0] for name in names)


@pytest.mark.parametrize(
    ("name", "info_keys"), [("reward", []), ("action", []), ("x", ["x"]), ("x", ["done"])]
)
def test_a_name_that_is_taken_is_refused(tmp_path, name, info_keys):
    env = make_vec_env(lambda: Toy(gym.spaces.Dict({name: gym.spaces.Box(0, 1)})))
    with pytest.raises(ValueError, match=f"already has entries named .'{[name, *info_keys][-1]}'"):
        sb3.VecRecorder(env, tmp_path, 9, info_keys)


def length_on_disk(folder):
    buffer = ReplayBuffer(storage=LazyTensorStorage(9))
    buffer.loads(folder)
    return len(buffer)


def test_steps_are_kept_without_close(tmp_path):
    env = sb3.VecRecorder(make_vec_env(Walk), tmp_path, 9)
    env.reset()
    env.step(np.array([0]))
    assert len(load_recording(tmp_path)) == 1
    env.step(np.array([0]))
    del env
    gc.collect()
    assert length_on_disk(tmp_path) == 2


def test_steps_are_on_disk_when_learn_returns(tmp_path):
    model = sb3.A2C("MlpPolicy", sb3.VecRecorder(make_vec_env(Walk), tmp_path, 9))
    assert model.learn(5).num_timesteps == length_on_disk(tmp_path) == 5


def test_steps_are_kept_when_a_script_ends_in_an_error(tmp_path):
    script = (
        "import sys, numpy; from rl_plugins.recording import Recorder, StepRecorder\n"
        "steps = StepRecorder(Recorder(sys.argv[1], 9)); steps.add({'action': numpy.zeros(3)}); 1 / 0"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "ZeroDivisionError" in result.stderr and length_on_disk(tmp_path) == 3


class MaskInInfo(Walk):
    """Action 2 is allowed after an odd number of steps. The second step's reward is not observed."""

    action_space = gym.spaces.Discrete(3)

    def mask(self):
        return np.array([1, 1, self.count[0] % 2], np.int8)

    def mask_info(self):
        return {"action_mask": self.mask()}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.mask_info()

    def step(self, action):
        outcome = super().step(action)[:4]
        hidden = {"reward_observed": False} if self.count[0] == 2 else {}
        return *outcome, {"risk": 10 * int(self.count[0]), "note": "text", **hidden, **self.mask_info()}


class MaskByMethod(MaskInInfo):
    action_masks = MaskInInfo.mask

    def mask_info(self):
        return {}


@pytest.mark.parametrize(
    ("kind", "vectorize"),
    [
        (MaskInInfo, DummyVecEnv),
        (MaskByMethod, DummyVecEnv),
        (MaskByMethod, partial(SubprocVecEnv, start_method="fork")),
    ],
)
def test_costs_masks_and_unobserved_rewards_reach_a_model_by_default(kind, vectorize, tmp_path):
    env = sb3.VecRecorder(vectorize([kind]), tmp_path, 99)
    env.reset()
    for _ in range(4):
        env.step(np.array([0]))
    data = load_recording(tmp_path)
    assert data["action_mask"][:, 2].tolist() == [False, True, False, False]
    pair = (env.observation_space, env.action_space)
    model = sb3.GPBoundedDQN("MlpPolicy", pair, cost_key="risk", buffer_size=4).learn_offline(tmp_path, 0)
    buffer = model.replay_buffer
    assert buffer.next_action_masks[:, 0, 2].tolist() == [True, False, True, True]  # the third step times out
    assert buffer.costs.ravel().tolist() == [10, 20, 30, 10]
    assert buffer.reward_observed.ravel().tolist() == [True, False, True, True]

    online = sb3.GPBoundedDQN("MlpPolicy", env, buffer_size=40, seed=0).learn(40).replay_buffer
    env.close()
    recorded = load_recording(tmp_path)[4:]
    np.testing.assert_equal(recorded["next", "action_mask"].numpy(), online.next_action_masks[:, 0])


def test_a_recording_opens_no_pickle(tmp_path):
    class Note:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "opened"),)

    Recorder(tmp_path / "log", 3).extend(numbered(0, 3))
    numbered(0, 3).set_non_tensor("note", Note()).memmap(tmp_path / "log" / "storage")
    with pytest.raises(ValueError, match="tensors only"):
        load_recording(tmp_path / "log")
    assert not (tmp_path / "opened").exists()
