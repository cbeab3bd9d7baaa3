# A vector times a matrix, where the sum runs down the columns. The same pass over the matrix
# can first apply a rank-one update to it.

from bpcore.linalg.matrix cimport CHAINS, STREAMS, Matrix, stream_gap
from bpcore.linalg.rank_one cimport (
    WRITE_BOTH, WRITE_NOTHING, WRITE_WEIGHTS, RankOneUpdate, Writes, apply_update,
)
from bpcore.simd.vector cimport (
    LANES, REGISTERS, empty_sum, inlined, intp, last_vector, load, madd, masked, outlined, real,
    splat, store, tail_mask, vec, vectors_in,
)


# result = start + factors · matrix, after the matrix has taken an update.
cdef struct Vecmat:
    Matrix m
    RankOneUpdate update
    const real* factors
    const real* start  # NULL for zeros
    real* result  # written in whole vectors


cdef enum:
    # A narrow matrix's sums, and v, both stay in registers.
    NARROW_VECTORS = 4 + REGISTERS // 8


cdef inline inlined accumulate_row(
    Writes writes, int vectors, const Vecmat* c, intp row, const vec* v, vec* sums
) noexcept nogil:
    cdef real* weights = c.m.values + row * c.m.stride
    cdef real* previous = c.update.previous + row * c.m.stride
    cdef vec w, u = splat(c.update.u[row]), factor = splat(c.factors[row])
    cdef vec carry = splat(c.update.carry)
    cdef int i
    for i in range(vectors):
        w = apply_update(writes, weights + i * LANES, previous + i * LANES, u, v[i], carry)
        sums[i] = madd(factor, w, sums[i])


cdef inline inlined vecmat_narrow(Writes writes, int vectors, Vecmat c) noexcept nogil:
    cdef vec[CHAINS] sums, v
    cdef int i, way, ways = min(4, CHAINS // vectors)
    cdef intp row = 0
    for i in range(vectors):
        v[i] = splat(0 if writes == WRITE_NOTHING else c.update.gain)
        if writes != WRITE_NOTHING:
            v[i] = v[i] * load(c.update.v + i * LANES)
    v[vectors - 1] = masked(v[vectors - 1], tail_mask(c.m.columns))
    for i in range(ways * vectors):
        sums[i] = empty_sum()
    while row + ways <= c.m.rows:
        for way in range(ways):
            accumulate_row(writes, vectors, &c, row + way, v, sums + way * vectors)
        row += ways
    if ways == 4 and row + 2 <= c.m.rows:
        accumulate_row(writes, vectors, &c, row, v, sums + vectors)
        accumulate_row(writes, vectors, &c, row + 1, v, sums + 2 * vectors)
        row += 2
    if ways > 1 and row < c.m.rows:
        accumulate_row(writes, vectors, &c, row, v, sums)
    for i in range(vectors):
        if c.start != NULL:
            sums[(ways - 1) * vectors + i] += load(c.start + i * LANES)
        if ways == 4:
            sums[i] += sums[2 * vectors + i]
            sums[vectors + i] += sums[3 * vectors + i]
        if ways >= 2:
            sums[i] += sums[vectors + i]
        store(c.result + i * LANES, sums[i])


cdef inline inlined accumulate_streams(
    Writes writes, int streams, const Vecmat* c, intp first, intp gap
) noexcept nogil:
    """Add the rows first, first + gap, … to the result."""
    cdef vec[8] u, factor
    cdef vec v = splat(0), w, total, carry = splat(c.update.carry), mask = tail_mask(c.m.columns)
    cdef intp i, at, last = last_vector(c.m.columns)
    cdef int s
    for s in range(streams):
        u[s] = splat(c.update.gain * c.update.u[first + s * gap])
        factor[s] = splat(c.factors[first + s * gap])
    for i from 0 <= i <= last by LANES:
        if writes != WRITE_NOTHING:
            v = load(c.update.v + i)
            if i == last:
                v = masked(v, mask)
        total = load(c.start + i)
        for s in range(streams):
            at = (first + s * gap) * c.m.stride + i
            w = apply_update(writes, c.m.values + at, c.update.previous + at, u[s], v, carry)
            total = madd(factor[s], w, total)
        store(c.result + i, total)


cdef inline inlined vecmat_wide(Writes writes, Vecmat c) noexcept nogil:
    cdef intp i, first, gap = stream_gap(c.m.rows, STREAMS)
    cdef intp streams, fewest = c.m.rows // gap, longer = c.m.rows % gap
    if c.start == NULL:
        for i from 0 <= i < c.m.columns by LANES:
            store(c.result + i, splat(0))
        c.start = c.result
    for first in range(gap):
        streams = fewest + (first < longer)
        if streams == STREAMS:
            accumulate_streams(writes, STREAMS, &c, first, gap)
        elif streams == 1:
            accumulate_streams(writes, 1, &c, first, gap)
        elif streams == 2:
            accumulate_streams(writes, 2, &c, first, gap)
        elif streams == 3 or STREAMS == 4:
            accumulate_streams(writes, 3, &c, first, gap)
        elif streams == 4:
            accumulate_streams(writes, 4, &c, first, gap)
        elif streams == 5:
            accumulate_streams(writes, 5, &c, first, gap)
        elif streams == 6:
            accumulate_streams(writes, 6, &c, first, gap)
        else:
            accumulate_streams(writes, 7, &c, first, gap)
        c.start = c.result


cdef inline outlined vecmat_wide_outlined(Writes writes, const Vecmat* c) noexcept nogil:
    """Not inlined, so that narrow matrices do not pay for saving its registers."""
    if writes == WRITE_NOTHING:
        vecmat_wide(WRITE_NOTHING, c[0])
    elif writes == WRITE_WEIGHTS:
        vecmat_wide(WRITE_WEIGHTS, c[0])
    else:
        vecmat_wide(WRITE_BOTH, c[0])


cdef inline inlined update_and_vecmat(Writes writes, const Vecmat* c) noexcept nogil:
    cdef intp vectors = vectors_in(c.m.columns)
    if vectors == 1:
        vecmat_narrow(writes, 1, c[0])
    elif vectors == 2:
        vecmat_narrow(writes, 2, c[0])
    elif vectors == 3:
        vecmat_narrow(writes, 3, c[0])
    elif vectors == 4:
        vecmat_narrow(writes, 4, c[0])
    elif vectors > NARROW_VECTORS:
        vecmat_wide_outlined(writes, c)
    elif vectors == 5:
        vecmat_narrow(writes, 5, c[0])
    elif vectors == 6:
        vecmat_narrow(writes, 6, c[0])
    elif vectors == 7:
        vecmat_narrow(writes, 7, c[0])
    else:
        vecmat_narrow(writes, 8, c[0])


cdef inline outlined vecmat(
    const Matrix* m, const real* factors, const real* start, real* result
) noexcept nogil:
    """result = start + factors · matrix, written in whole vectors. `start` may be NULL."""
    cdef RankOneUpdate none = RankOneUpdate(m.values, factors, NULL, 0, 0)
    cdef Vecmat c = Vecmat(m[0], none, factors, start, result)
    update_and_vecmat(WRITE_NOTHING, &c)
