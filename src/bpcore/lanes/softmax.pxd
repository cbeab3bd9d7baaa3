# Softmax under cross-entropy. The table's own loops go along a vector; here a sample's classes
# lie in successive vectors.

from bpcore.model.signals cimport Signals
from bpcore.simd.elementary cimport exponential, logarithm
from bpcore.simd.vector cimport (
    LANES, at_least, at_most, intp, load, madd, outlined, real, splat, store, vec,
)


cdef inline outlined softmax_entropy_in_lanes(
    real ceiling, const Signals* signals, const real* targets, real* losses
) noexcept nogil:
    """Fill `losses` and δ from the sums."""
    cdef Signals s = signals[0]
    cdef intp row, at
    cdef vec largest, power, powers, total, log_powers, minus_log
    for row from 0 <= row < s.rows * s.stride by s.stride:
        largest, powers, total = load(s.sums + row), splat(0), splat(0)
        for at from row <= at < row + s.stride by LANES:
            largest = at_least(load(s.sums + at), largest)
            total = total + load(targets + at)
        for at from row <= at < row + s.stride by LANES:
            power = exponential(load(s.sums + at) - largest)
            store(s.outputs + at, power)
            powers = powers + power
        log_powers, total = logarithm(powers), total / powers
        for at from row <= at < row + s.stride by LANES:
            minus_log = at_most(largest - load(s.sums + at) + log_powers, splat(ceiling))
            store(losses + at, load(targets + at) * minus_log)
            store(s.deltas + at, madd(-total, load(s.outputs + at), load(targets + at)))
