"""What the example sets up for Ray on other systems. No Ray is started."""

import ntpath
import os
import posixpath
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
from ray._common.utils import get_default_ray_temp_dir
from ray._private.utils import validate_socket_filepath

from examples.local_ray import LONGEST_PARENT, local_ray


@pytest.fixture(autouse=True)
def without_ray():
    with patch.object(ray, "init"), patch.object(ray, "shutdown"):
        yield


@pytest.mark.parametrize("paths", [ntpath, posixpath])
def test_every_system_finds_the_file_that_keeps_ray_from_asking_where_it_runs(paths):
    before = dict(os.environ)
    with local_ray(1):
        assert Path(paths.expanduser("~/ray_bootstrap_config.yaml")).is_file()
    assert os.environ == before


@pytest.mark.skipif(sys.platform == "win32", reason="Ray uses no socket files there")
@pytest.mark.parametrize("length", [LONGEST_PARENT, 48])  # macOS's own temporary folder has 48 characters
def test_socket_paths_fit_on_macos(length, monkeypatch):
    with tempfile.TemporaryDirectory(prefix="x" * (length - len("/tmp/12345678")), dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        with local_ray(1), patch.object(sys, "platform", "darwin"):
            session = Path(get_default_ray_temp_dir(), "session_2026-01-01_00-00-00_000000_4194304")
            validate_socket_filepath(str(session / "sockets" / "plasma_store"))
