"""An experiment: a dataset's seeds train together, each replaying a CUDA graph of its step on its own stream."""

from collections import deque
from functools import cache, partial

import torch

WARMUP_CALL_COUNT = 3  # lazy initialization, such as an optimizer's state, must precede the capture


def run_graphed_trainers(trainers, loaders):
    """Advance `trainers` round-robin, so that their kernels run concurrently. Yield after each step."""
    pending = deque()
    for index, (trainer, loader) in enumerate(zip(trainers, loaders, strict=True)):
        run_step = GraphedFunction(partial(_run_capturable_step, trainer))
        pending.append((trainer.run_steps(loader, run_step), _get_stream(trainer.clip.device, index)))
    torch.cuda.synchronize()
    try:
        while pending:
            steps, stream = pending.popleft()
            try:
                with torch.cuda.stream(stream):
                    next(steps)
            except StopIteration:
                continue
            pending.append((steps, stream))
            yield
    finally:
        torch.cuda.synchronize()


class GraphedFunction:
    """Runs `function` eagerly at first, and then replays a CUDA graph of it.

    `function` must have static shapes, must not synchronize, and must be called on a non-default stream.
    """

    def __init__(self, function):
        self._function = function
        self._call_count = 0
        self._graph = torch.cuda.CUDAGraph()
        self._static_inputs = []

    def __call__(self, *inputs):
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            self._function(*inputs)
            torch.cuda.current_stream().synchronize()  # other streams may read the tensors that it cached
            return
        if not self._static_inputs:
            self._capture_graph(inputs)
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()

    def _capture_graph(self, inputs):
        self._static_inputs = [tensor.clone() for tensor in inputs]
        # cuBLAS has a workspace for each stream, so graphs that replay concurrently need different capture streams.
        stream = torch.cuda.current_stream()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._function(*self._static_inputs)


def _run_capturable_step(trainer, images, labels):
    # Adam requires this flag during a capture, and warns about it otherwise.
    trainer.optimizer.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
    trainer.run_step(images, labels)


@cache
def _get_stream(device, index):
    """Return a reused stream, since torch never frees a stream's cuBLAS workspace."""
    return torch.cuda.Stream(device)
