"""Replay a function's CUDA kernels with one launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_plugins.learner.graph.internals import copier

Call = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_WARM_UP_CALLS = 2


def captured(function: Call, data: Sequence[Tensor]) -> Call:
    """``function`` as a CUDA graph, for arguments like ``data``. Capturing runs it, side effects included."""
    inputs, copy_all = [tensor.detach().clone() for tensor in data], copier()
    with torch.cuda.device(inputs[0].device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):  # Triton tunes its kernels on first use, which cannot be captured
                function(inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream if capturing fails. Other threads may go on using the GPU.
        capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capturing:
            outputs = function(inputs)

    @torch.no_grad()
    def replay(data: Sequence[Tensor]) -> Sequence[Tensor]:
        copy_all(inputs, data)
        graph.replay()
        copies = [torch.empty_like(tensor) for tensor in outputs]  # the next replay overwrites the originals
        copy_all(copies, outputs)
        return copies

    return replay
