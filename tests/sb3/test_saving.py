"""A save never spoils the previous file, and a file that cannot be used says why."""

import io
import os
import pickle
import signal
import time
import zipfile

import pytest
import stable_baselines3
import torch
from gymnasium import spaces

from rl_plugins import sb3
from rl_plugins._util.formats import FORMAT_VERSION
from tests.sb3.runs import (
    OFF_POLICY,
    SETTINGS,
    Counter,
    assert_same,
    counters,
    each,
    stored,
    tiny,
    weights,
)
from tests.sb3.test_contract import META, on_four
from tests.sb3.test_saved_files import SAVED

FILES = SAVED / "format_1"
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks a process and limits its files")


@pytest.fixture(scope="module", params=SETTINGS, ids=lambda kind: kind.__name__)
def model(request):
    return tiny(request.param).learn(16)


def savers(model):
    """How to write each of the model's files, by name."""
    buffer = {"buffer.pkl": model.save_replay_buffer} if type(model) in OFF_POLICY else {}
    return {"model.zip": model.save, **buffer}


def assert_opens(model, folder):
    loaded = type(model).load(folder / "model", device="cpu")
    assert_same(weights(loaded), weights(model))
    if type(model) in OFF_POLICY:
        loaded.load_replay_buffer(folder / "buffer")
        assert_same(stored(loaded), stored(model))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_killed_while_saving_leaves_the_previous_files(model, tmp_path):
    for name, save in savers(model).items():
        save(tmp_path / name)
    for name, save in savers(model).items():
        known = set(tmp_path.iterdir())
        if (child := os.fork()) == 0:
            try:
                while True:
                    save(tmp_path / name)
            finally:
                os._exit(1)
        try:
            for _ in range(5000):  # until it is caught with a file half written
                time.sleep(0.001)
                os.kill(child, signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
                if set(tmp_path.iterdir()) - known:
                    break
                os.kill(child, signal.SIGCONT)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        assert set(tmp_path.iterdir()) - known
    assert_opens(model, tmp_path)


@needs_fork
def test_a_write_that_fails_midway_leaves_the_previous_files_and_no_litter(model, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for name, save in savers(model).items():
        save(tmp_path / name)
        with pytest.raises((OSError, RuntimeError)):
            resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / name).stat().st_size // 2, limits[1]))
            try:
                save(tmp_path / name)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in tmp_path.iterdir()} == set(savers(model))
    assert_opens(model, tmp_path)


def test_a_truncated_or_damaged_file_says_so(model, tmp_path):
    readers = {"model.zip": type(model).load, "buffer.pkl": getattr(model, "load_replay_buffer", None)}
    buffer = getattr(model, "replay_buffer", None)
    for name, save in savers(model).items():
        save(path := tmp_path / name)
        whole = path.read_bytes()
        spoilt = [whole[:size] for size in (0, 1, 100, len(whole) // 2, len(whole) - 1)]
        if whole.startswith(b"PK"):
            spoilt.append(whole[:200] + bytes(20) + whole[220:])
        for content in spoilt:
            path.write_bytes(content)
            with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
                readers[name](path)
    assert getattr(model, "replay_buffer", None) is buffer


@on_four
def test_another_algorithms_file_is_named(algorithm):
    for other in set(SETTINGS) - {algorithm, sb3.XQC}:
        with pytest.raises(ValueError, match=f"model of {other.__name__}, not of {algorithm.__name__}"):
            algorithm.load(FILES / other.__name__)


def test_sb3s_files_are_told_apart_and_a_subclass_opens_its_parents(tmp_path):
    stable_baselines3.TD3("MlpPolicy", Counter(sb3.SAC), policy_kwargs={"net_arch": []}).save(
        tmp_path / "td3"
    )
    with pytest.raises(ValueError, match="model of TD3, not of SAC"):
        sb3.SAC.load(tmp_path / "td3")
    subclass = type("PPO", (sb3.A2C,), {})
    assert type(subclass.load(FILES / "A2C")) is subclass


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, ()), spaces.Box(-2, 2, (2,), int)], ids=str)
def test_sb3s_files_open_with_an_environment_whose_actions_are_now_converted(space, tmp_path):
    env = Counter(sb3.A2C, action_space=space)
    stable_baselines3.A2C("MlpPolicy", env).save(tmp_path / "model")
    model = sb3.A2C.load(tmp_path / "model", env).learn(5)
    assert space.contains(model.predict(env.reset()[0])[0])


@each(OFF_POLICY)
def test_a_file_of_another_kind_is_named(algorithm, tmp_path):
    model, other = tiny(algorithm), "DQN" if algorithm in META else "PEARL"
    (tmp_path / "notes.txt").write_text("notes")
    for read, path, message in [
        (
            algorithm.load,
            FILES / f"{algorithm.__name__.replace('XQC', 'SAC')}.pkl",
            "is a replay buffer .*, not a model",
        ),
        (algorithm.load, tmp_path / "notes.txt", "unknown kind of file"),
        (model.load_replay_buffer, FILES / "DQN.zip", "is a model, not a replay buffer"),
        (model.load_replay_buffer, FILES / f"{other}.pkl", f"is a replay buffer of {other}"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(path)


def test_a_buffer_for_other_spaces_or_another_number_of_environments_is_refused(tmp_path):
    model = tiny(sb3.DQN)
    with pytest.raises(ValueError, match="but this model is for"):
        model.load_replay_buffer(FILES / "SAC.pkl")
    tiny(sb3.DQN, counters(sb3.DQN, 3)).save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="3 environments, but there are 2"):
        model.learn(8)


def test_a_newer_format_is_refused_before_any_pickle_is_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", '{"format_version": 99, "policy_class": {":serialized:": "AAAA"}}')
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        sb3.PPO.load(tmp_path / "model")


@each(OFF_POLICY)
def test_buffers_carry_a_format_version(algorithm, tmp_path):
    model, path = tiny(algorithm), tmp_path / "buffer.pkl"
    model.save_replay_buffer(path)
    saved = torch.load(path, weights_only=True) if algorithm in META else pickle.loads(path.read_bytes())
    state = saved if algorithm in META else vars(saved)
    assert state["format_version"] == FORMAT_VERSION
    state["format_version"] = 99
    torch.save(saved, path) if algorithm in META else path.write_bytes(pickle.dumps(saved))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        model.load_replay_buffer(path)


def test_paths_and_streams_work_as_in_sb3(tmp_path):
    model = tiny(sb3.DQN)
    model.save(str(tmp_path / "new" / "model"))
    model.save(tmp_path / "model.v2")
    real, link = tmp_path / "new" / "model.zip", tmp_path / "latest.zip"
    real.chmod(0o640)
    link.symlink_to(real)
    model.num_timesteps = 3
    model.save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert [sb3.DQN.load(path).num_timesteps for path in (real, tmp_path / "model.v2")] == [3, 0]
    model.save(stream := io.BytesIO())
    assert sb3.DQN.load(stream).num_timesteps == 3 and not stream.closed
    model.save_replay_buffer(stream := io.BytesIO())
    stream.seek(0)
    model.load_replay_buffer(stream)
    assert not stream.closed
