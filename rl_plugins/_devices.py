"""What differs between devices."""

import torch


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on Apple's MPS, which has none."""
    return torch.float32 if device.type == "mps" else torch.float64
