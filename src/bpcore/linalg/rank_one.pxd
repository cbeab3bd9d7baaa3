# The update of a matrix by the outer product of two vectors, with momentum.

from bpcore.linalg.matrix cimport Matrix
from bpcore.simd.vector cimport (
    LANES, inlined, intp, last_vector, load, madd, masked, real, splat, store, tail_mask, vec,
)


# Δ = carry Δ + gain u vᵀ, with u down the matrix's rows and v along them.
cdef struct RankOneUpdate:
    real* previous  # Δ, laid out like the matrix
    const real* u
    const real* v
    real carry, gain


# Which buffers an update writes.
cdef enum Writes:
    WRITE_NOTHING
    WRITE_WEIGHTS  # W += gain u vᵀ, which is all there is to do when nothing carries over
    WRITE_UPDATES  # store Δ
    WRITE_BOTH  # store Δ, and W += Δ


cdef inline vec apply_update(
    Writes writes, real* weight, real* previous, vec u, vec v, vec carry
) noexcept nogil:
    """Update one vector of weights, and return it."""
    cdef vec w = load(weight), delta
    if writes == WRITE_WEIGHTS:
        w = madd(u, v, w)
    elif writes != WRITE_NOTHING:
        delta = madd(u, v, carry * load(previous))
        store(previous, delta)
        w = w + delta
    if writes == WRITE_WEIGHTS or writes == WRITE_BOTH:
        store(weight, w)
    return w


cdef inline inlined rank_one_update(
    Writes writes, Matrix m, const RankOneUpdate* update
) noexcept nogil:
    cdef intp row, i, last = last_vector(m.columns)
    cdef const real* v = update.v
    cdef real* weights = m.values
    cdef real* previous = update.previous
    cdef vec u, carry = splat(update.carry), tail = masked(load(v + last), tail_mask(m.columns))
    for row in range(m.rows):
        u = splat(update.gain * update.u[row])
        i = 0
        while i + 4 * LANES <= last:
            for _ in range(4):
                apply_update(writes, weights + i, previous + i, u, load(v + i), carry)
                i += LANES
        while i < last:
            apply_update(writes, weights + i, previous + i, u, load(v + i), carry)
            i += LANES
        apply_update(writes, weights + last, previous + last, u, tail, carry)
        weights += m.stride
        previous += m.stride
