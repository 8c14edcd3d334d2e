"""The clock, shared with the PyTorch worker."""

import time


def sample_times(call, seconds):
    """The times of repeated calls, after one that warms the caches."""
    call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
