"""Refusing sizes that cannot fit, before the system ends the process for them."""

import os

import torch

TEBIBYTE = 2**40


def machine_memory() -> int:
    """The bytes of physical memory, or 1 TiB where the system does not say."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return TEBIBYTE
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(n_bytes: float, what: str) -> None:
    """Raise ``MemoryError`` if ``what`` would fit neither in the machine's memory nor in a GPU's."""
    if n_bytes > (limit := machine_memory()) and not any(
        n_bytes <= torch.cuda.get_device_properties(gpu).total_memory
        for gpu in range(torch.cuda.device_count())
    ):
        raise MemoryError(f"{what} would need {in_units(n_bytes)}; this machine has {in_units(limit)}.")


def in_units(n_bytes: float) -> str:
    unit, size = ("TiB", TEBIBYTE) if n_bytes >= TEBIBYTE else ("GiB", 2**30)
    return f"{n_bytes / size:,.1f} {unit}"
