"""What the iterative solvers share: the meaning of `converged`, and a bounded history."""

import numpy as np

from gramfit.core.types import Float64Array, Int64Array

CONVERGENCE_TOLERANCE = 1e-6  # the largest relative error of a converged fit
MAX_HISTORY_VALUES = 1 << 23  # 64 MB


class HistoryRecorder:
    """Keeps every step up to MAX_HISTORY_VALUES, then every second, every fourth and so on."""

    def __init__(self, values_per_step: int) -> None:
        self.capacity = max(1, MAX_HISTORY_VALUES // values_per_step - 1)  # without the last step
        self.stride = 1
        self.batches: list[tuple[np.ndarray, ...]] = []

    def add_steps(self, steps: Int64Array, points: Float64Array, costs: Float64Array) -> None:
        while len(steps) and steps[-1] // self.stride >= self.capacity:
            self.stride *= 2
            previous, self.batches = self.batches, []
            while previous:
                self._add_batch(previous.pop())
            self.batches.reverse()
        self._add_batch((steps, points, costs))

    def finish(self, *last_batch: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the recorded steps, points and costs, followed by those in `last_batch`."""
        batches, self.batches = [*self.batches, last_batch], []
        return tuple(np.concatenate(values) for values in zip(*batches, strict=True))

    def _add_batch(self, batch: tuple[np.ndarray, ...]) -> None:
        mask = batch[0] % self.stride == 0
        if mask.any():
            self.batches.append(tuple(values[mask] for values in batch))
