"""The format of all saved files. ``rl_plugins._migrations`` opens those of the older ones."""

FORMAT_VERSION = 2


def require_known_format(what: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved in format {version}, and this release of rl_plugins reads formats up to "
            f"{FORMAT_VERSION}. Upgrade rl_plugins."
        )
