"""The private names of torch that the lower layers use."""

import torch
from torch import Tensor


def assert_in_graph(holds: Tensor, problem: str) -> None:
    """Make a compiled or exported graph raise ``problem`` unless the single flag ``holds`` is true."""
    torch._assert_async(holds, problem)
