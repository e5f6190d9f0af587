"""A Ray of one's own that stays on this machine, for trying ray_torchrl.py."""

import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import ray_constants

# A socket's path may have 103 bytes on macOS, and Ray and the folder's own name take up to 80 of them.
LONGEST_PARENT = 23


@contextmanager
def local_ray(num_cpus: int) -> Iterator[None]:
    """Start a new Ray on loopback, never joining a running one, and stop it afterwards."""
    parent = tempfile.gettempdir()
    if sys.platform != "win32" and len(os.fsencode(parent)) > LONGEST_PARENT:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(prefix="ray", dir=parent) as folder:
        # Even with usage statistics off, Ray asks the clouds' metadata services where it runs, unless it
        # finds this file in the home folder.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": folder,
            "USERPROFILE": folder,  # the home folder on Windows
            "PYTHONUSERBASE": site.getuserbase(),  # workers must still find the user's own packages
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this also works on Linux. Without it, Ray replaces 127.0.0.1 by the address
            # that routes to a public DNS server, and listens on every interface.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        # This process has read that last variable already: importing TorchRL imports Ray.
        with patch.dict(os.environ, variables), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            try:
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    num_gpus=0,
                    resources={"TPU": 0},  # describing a TPU also calls a metadata service
                    include_dashboard=False,
                    object_store_memory=100 * 2**20,
                )
                yield
            finally:
                ray.shutdown()
