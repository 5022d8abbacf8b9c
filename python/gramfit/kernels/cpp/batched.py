"""Batched fits in C++. See BatchedKernels."""

from gramfit._cpp import batched as compiled
from gramfit.kernels.batched_protocol import get_compiled_segments_per_task

get_segments_per_task = get_compiled_segments_per_task
sort_rows = compiled.sort_rows
find_window_starts = compiled.find_window_starts
split_windows = compiled.split_windows
compute_segment_moments = compiled.compute_segment_moments
merge_moments = compiled.merge_moments
solve_moments = compiled.solve_moments
solve_windows = compiled.solve_windows
