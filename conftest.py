import gc
import multiprocessing
import os

import gymnasium
import matplotlib
import pytest

pytest_plugins = ["tests.seeding"]

matplotlib.use("Agg")
# Otherwise every worker process of every test spends seconds importing these.
multiprocessing.set_forkserver_preload(["rl_plugins.builders", "torchrl.trainers", "torchrl.record"])
_TIME_LIMIT = gymnasium.wrappers.TimeLimit


def pytest_collection_finish() -> None:
    """Importing RL Zoo replaces Gymnasium's TimeLimit. The tests need the one that other users get."""
    for module in (gymnasium.wrappers, gymnasium.wrappers.common, gymnasium.envs.registration):
        module.TimeLimit = _TIME_LIMIT
    gc.freeze()  # or every full collection would search all that the imports have made
    gc.set_threshold(50_000)  # tracing allocates many objects, and few of them are garbage


@pytest.fixture(autouse=True, scope="session")
def one_log_folder(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Otherwise SB3 leaves an empty folder behind for every call of ``learn``."""
    os.environ["SB3_LOGDIR"] = str(tmp_path_factory.mktemp("sb3"))
