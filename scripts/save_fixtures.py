"""Save a model, a buffer and an option of every kind, with their outputs, for the tests to open ever after.

    python -m scripts.save_fixtures tests/sb3/saved/format_2

It saves with the ``rl_plugins`` that Python imports. The cases are in ``tests/sb3/saved_cases.py``.
"""

import argparse
import zipfile
from pathlib import Path

from tests.sb3.saved_cases import save_all


def compress(model: Path) -> None:
    """SB3 stores its members uncompressed. The description of this machine is left out."""
    with zipfile.ZipFile(model) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name != "system_info.txt"}
    with zipfile.ZipFile(model, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder: released files are never replaced")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    save_all(folder)
    for model in folder.glob("*/model.zip"):
        compress(model)
