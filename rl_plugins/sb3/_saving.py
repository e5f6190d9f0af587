"""Saving and loading."""

from rl_plugins.sb3._checks import CheckedAlgorithm

FORMAT_VERSION = 1


class SavedAlgorithm(CheckedAlgorithm):
    """Files carry a format version."""

    format_version: int

    def _check_setup(self) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model was saved in format {self.format_version}, and this release of rl_plugins reads "
                f"formats up to {FORMAT_VERSION}. Upgrade rl_plugins."
            )
        super()._check_setup()
