"""Keeping a GPU busy: CUDA graphs for small trials, and the micro-batch to use."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from rungwise.core.shape import Shape
from rungwise.core.trial import Trial
from rungwise.proxy.hardware import is_out_of_memory
from rungwise.proxy.learner import Learner

GRAPH_MAX_PARAMS = 100_000_000  # larger kernels hide their launches, and graphs cost memory
WORTHWHILE_GAIN = 1.05
_WARM_UP_CALLS, _TIMED_PASSES = 3, 4

Pass = Callable[[Tensor, Tensor], Tensor]
Replay = Callable[[], Tensor]


def can_be_graphed(trial: Trial) -> bool:
    """A user's model may draw random numbers or read values, and routing depends on the data."""
    shape = trial.shape
    return isinstance(shape, Shape) and shape.experts == 1 and shape.params <= GRAPH_MAX_PARAMS


class CudaRecorder:
    """Warm-up and capture share one side stream, and all graphs one pool of memory."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, work: Replay) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture(self, work: Replay) -> Replay:
        """Runs nothing yet. Each replay overwrites the result of the last."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread goes on querying events meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Graphed:
    """A pass that writes only to fixed buffers, as one graph per size of micro-batch.

    Real batches serve as the warm-up, so no gradient has to be undone.
    """

    def __init__(self, run: Pass, recorder: CudaRecorder) -> None:
        self._run, self._recorder = run, recorder
        self._calls = Counter[int]()
        self._graphs: dict[int, tuple[Tensor, Tensor, Replay]] = {}

    def __call__(self, sequences: Tensor, shares: Tensor) -> Tensor:
        count = len(sequences)
        if self._calls[count] < _WARM_UP_CALLS:
            self._calls[count] += 1
            return self._recorder.warm_up(lambda: self._run(sequences, shares)).clone()
        if count not in self._graphs:
            inputs = sequences.clone(), shares.clone()
            self._graphs[count] = *inputs, self._recorder.capture(lambda: self._run(*inputs))
        fixed_sequences, fixed_shares, replay = self._graphs[count]
        fixed_sequences.copy_(sequences)
        fixed_shares.copy_(shares)
        return replay().clone()


def find_knee(measure: Callable[[int], float], *, least: int, most: int) -> int:
    """Double the size until that gains under 5% of throughput, or runs out of memory.

    >>> find_knee(lambda size: size / (size + 1), least=1, most=1024)
    16
    """
    size, best, best_speed = min(least, most), 0, 0.0
    while True:
        try:
            speed = measure(size)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or (size == 1 and not best):
                raise
            if best:
                return best
            size = most = size // 2
            continue
        if speed < WORTHWHILE_GAIN * best_speed:
            return best
        if size == most:
            return size
        best, best_speed, size = size, speed, min(2 * size, most)


def measure_micro_batch(learner: Learner, most_sequences: int) -> int:
    """The knee, in sequences, of a learner that has made no update yet."""

    def sequences_per_second(count: int) -> float:
        learner.micro_batch_sequences = count
        # Room for the optimizer's two moments and the noise sample, which do not exist yet.
        reserve = learner.optimizer.gradient.new_empty(3, len(learner.optimizer.gradient))
        marks = []
        for passes in (1, _TIMED_PASSES):
            for _ in range(passes):
                learner.rehearse()
            reserve[0, 0].item()  # waits for the device
            marks.append(time.perf_counter())
        return count * _TIMED_PASSES / (marks[1] - marks[0])

    least = max(2, 2048 // learner.trial.seq_len)
    knee = find_knee(sequences_per_second, least=least, most=most_sequences)
    learner.forget_gradient()
    torch.cuda.empty_cache()
    return knee
