"""Checks on a tensor's values that a compiled graph, an exported program and an ONNX file all keep."""

import torch
from torch import Tensor

from rl_plugins._util.internals import assert_in_graph
from rl_plugins.functional.acting import require_all

NOT_FINITE = "The observation holds a NaN or infinite value, so no action can be chosen for it."


def checked(value: Tensor, holds: Tensor, problem: str) -> Tensor:
    """``value``, if every entry of ``holds`` is true. Use the result, or ONNX drops the check."""
    if not torch.compiler.is_compiling():
        require_all(holds, problem)
        return value
    is_broken = (~holds).any()
    assert_in_graph(~is_broken, problem)
    # ONNX has no assertions, but it makes an index out of bounds an error.
    return value.unsqueeze(0).index_select(0, is_broken.long().reshape(1).to(value.device)).squeeze(0)


def checked_scores(scores: Tensor, mask: Tensor | None) -> Tensor:
    """``scores``, if the actions that ``mask`` allows can be ranked by them. -inf may forbid an action."""
    is_ranked = scores < torch.inf
    return checked(
        scores,
        is_ranked if mask is None else is_ranked | ~mask,
        "An action's value is NaN or infinite: the observation is not finite, or the network has diverged.",
    )
