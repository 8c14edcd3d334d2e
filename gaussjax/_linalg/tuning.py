"""The one table of thresholds that decides which algorithm runs.

The CPU figures come from `make bench`. Other platforms take only the loop-free
unrolled code and otherwise the library call.
"""

import dataclasses
import math
import os
import sys

import jax


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Thresholds for one kind of device. A zero size switches a path off."""

    # A long axis that they divide may be sharded over this many devices.
    devices: int = 1
    # Scalar arithmetic that XLA fuses over the batch. Compile time grows as d³, so
    # small batches take it only for tiny matrices.
    unrolled_dim: int = 8
    unrolled_members: int = 64
    always_unrolled_dim: int = 2
    # A short formula goes further, since in a `scan` a library call costs twenty times more.
    lone_dim: int = 0
    # In large batches a factorisation and its solves go further, for seconds more of compiling.
    light_dim: int = 16
    light_members: int = 2000
    # On an H200 their derivatives ran at half the speed of the library's, at d = 10.
    light_tangents: bool = False
    # Any other derivative is as fast in lanes from here, and compiles in half the time.
    unrolled_tangent_dim: int = 8
    # The derivative of a matrix that all members share is a matrix product beyond this.
    unrolled_shared_tangent_dim: int = 4
    # Up to this many terms, a product or a running sum is written as a plain sum. XLA then
    # compiles a whole loop of them as one function, several times faster.
    summed_terms: int = 2048
    # Otherwise a running sum is a product with a triangle of ones, up to this length.
    multiplied_terms: int = 128
    # A factor shared by this many points per coordinate is inverted once.
    inverted_points_per_dim: int = 4
    # Loops over the entries with the batch axis last, in chunks if an array exceeds the cache.
    # A few members cannot fill a vector, and gain only what a library call would cost.
    swept_dim: int = 0
    swept_members: int = 48
    always_swept_dim: int = 0
    # Beyond this many points under each matrix, the work counts as a matrix product.
    swept_points: int = 4
    cubic_dim: int = 40
    unchunked_entries: int = 2**22
    cached_entries: int = 2**16
    fewest_lanes: int = 96
    # Singular values by Jacobi's rotations, likewise.
    rotated_dim: int = 0
    # A matrix that unrolled code reads in many loops is first stored entry by entry.
    gathered_dim: float = math.inf
    # See fusion.py: loops this long are shared among threads, in equal parts.
    guides_fusion: bool = False
    even_multiple: int = 1
    threaded_members: int = 2000
    # Block columns joined by matrix products, with LAPACK only on the diagonal.
    blocked_dim: float = math.inf
    block_width: int = 128
    # A lone vector is doubled, since in a `scan` XLA's matrix-vector loop may cross the
    # matrix's layout and run seven times slower than a library product.
    paired_dim: float = math.inf
    # XᵀX of a long thin X, summed over chunks that stay in the cache.
    chunked_columns: int = 0
    chunked_rows: int = 100_000
    chunk_rows: int = 4096
    # The entries of the largest temporary array in one chunk of a pass over data.
    chunk_entries: int = 2**26
    # A loop of pivoted reflections in place of the library's QR, for accuracy.
    pivoted_dim: int = 16
    # An update takes this many observations one at a time, the fewest without a loop.
    inlined_observations: int = 4
    serial_observations: int = 16
    dims_per_serial_observation: int = 32


def _thread_multiple() -> int:
    """XLA shares a loop among all cores, or their square root if memory limits it."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return math.lcm(cores, math.ceil(cores**0.5))


# A thin matrix product adds its terms one by one, and a million cost it three digits.
# From this length it is written as a reduction, which adds them in a tree.
LONG_SUM = 16_384
# Up to this length a sum over the coordinates of a point is written out term by term.
SHORT_SUM = 32

PORTABLE = Tuning()
# Slicing or flattening a sharded batch would gather it onto every device.
SHARDED_CPU = Tuning(
    always_unrolled_dim=3, lone_dim=6, light_tangents=True, blocked_dim=300, chunk_entries=2**19
)
CPU = dataclasses.replace(
    SHARDED_CPU,
    swept_dim=64,
    always_swept_dim=28,
    unrolled_tangent_dim=6,
    # Beyond it XLA no longer fuses a factorisation and its solves into one loop.
    light_dim=11,
    gathered_dim=4,
    rotated_dim=16,
    paired_dim=64,
    chunked_columns=16,
    guides_fusion=True,
    even_multiple=_thread_multiple(),
)


def of_default_device() -> Tuning:
    """For a layout that is chosen while tracing, before the platform is known for sure."""
    if jax.default_backend() != "cpu":
        return PORTABLE
    return CPU if jax.device_count() == 1 else SHARDED_CPU


def count(shape: tuple[int, ...]) -> int:
    """The number of members in a batch; 1 if `jax.export` keeps it symbolic."""
    members = math.prod(shape)
    return members if isinstance(members, int) else 1


def work(shape: tuple[int, ...]) -> float:
    """The number of entries in an array; no limit if `jax.export` keeps it symbolic."""
    entries = math.prod(shape)
    return entries if isinstance(entries, int) else math.inf
