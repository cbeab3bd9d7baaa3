# What one sample does with a matrix: the primitives under the plain steps and the fast forms.
#
# A matrix that is not in the L1 cache is read as a few long, ascending streams that lie far
# apart: rows i, i + gap, i + 2 gap, … together, and then the rows after those. Reading
# neighbouring rows together, or a panel of columns, gets half the L2 cache's bandwidth.

from bpcore.vector cimport (
    LANES, REGISTERS, empty_sum, inlined, intp, keep, last_vector, load, madd, outlined, real,
    splat, store, tail_mask, vec, vectors_in,
)


cdef struct Matrix:
    real* values
    intp rows, columns, stride


# Δ = carry Δ + gain u vᵀ, with u down the matrix's rows and v along them.
cdef struct Update:
    real* previous  # Δ, laid out like the matrix
    const real* u
    const real* v
    real carry, gain


cdef enum Change:
    NOTHING
    WEIGHTS  # W += gain u vᵀ, which is all there is to do when nothing carries over
    UPDATES  # store Δ
    BOTH  # store Δ, and W += Δ


# result = start + factors · matrix, after the matrix has taken an update.
cdef struct Combination:
    Matrix m
    Update update
    const real* factors
    const real* start  # NULL for zeros
    real* result  # written in whole vectors


cdef enum:
    # A narrow matrix's sums, and v, both stay in registers.
    NARROW_VECTORS = 4 + REGISTERS // 8
    # A wide one keeps a factor and a value of u for each stream there.
    STREAMS = REGISTERS // 4
    # Independent sums that hide the latency of a multiply-add.
    CHAINS = 8


cdef inline intp stream_gap(intp rows, intp streams) noexcept nogil:
    """The rows between streams. A round number would put them all in the same cache sets."""
    cdef intp gap = (rows + streams - 1) // streams
    return gap + 1 if gap % 16 == 0 else gap


cdef inline vec changed(
    Change change, real* weight, real* previous, vec u, vec v, vec carry
) noexcept nogil:
    """Update one vector of weights, and return it."""
    cdef vec w = load(weight), delta
    if change == WEIGHTS:
        w = madd(u, v, w)
    elif change != NOTHING:
        delta = madd(u, v, carry * load(previous))
        store(previous, delta)
        w = w + delta
    if change == WEIGHTS or change == BOTH:
        store(weight, w)
    return w


cdef inline inlined add_outer(Change change, Matrix m, const Update* update) noexcept nogil:
    """Apply an update."""
    cdef intp row, i, last = last_vector(m.columns)
    cdef const real* v = update.v
    cdef real* weights = m.values
    cdef real* previous = update.previous
    cdef vec u, carry = splat(update.carry), tail = keep(load(v + last), tail_mask(m.columns))
    for row in range(m.rows):
        u = splat(update.gain * update.u[row])
        i = 0
        while i + 4 * LANES <= last:
            for _ in range(4):
                changed(change, weights + i, previous + i, u, load(v + i), carry)
                i += LANES
        while i < last:
            changed(change, weights + i, previous + i, u, load(v + i), carry)
            i += LANES
        changed(change, weights + last, previous + last, u, tail, carry)
        weights += m.stride
        previous += m.stride


cdef inline inlined combine_row(
    Change change, int vectors, const Combination* c, intp row, const vec* v, vec* sums
) noexcept nogil:
    cdef real* weights = c.m.values + row * c.m.stride
    cdef real* previous = c.update.previous + row * c.m.stride
    cdef vec w, u = splat(c.update.u[row]), factor = splat(c.factors[row])
    cdef vec carry = splat(c.update.carry)
    cdef int i
    for i in range(vectors):
        w = changed(change, weights + i * LANES, previous + i * LANES, u, v[i], carry)
        sums[i] = madd(factor, w, sums[i])


cdef inline inlined combine_narrow(Change change, int vectors, Combination c) noexcept nogil:
    cdef vec[CHAINS] sums, v
    cdef int i, way, ways = min(4, CHAINS // vectors)
    cdef intp row = 0
    for i in range(vectors):
        v[i] = splat(0 if change == NOTHING else c.update.gain)
        if change != NOTHING:
            v[i] = v[i] * load(c.update.v + i * LANES)
    v[vectors - 1] = keep(v[vectors - 1], tail_mask(c.m.columns))
    for i in range(ways * vectors):
        sums[i] = empty_sum()
    while row + ways <= c.m.rows:
        for way in range(ways):
            combine_row(change, vectors, &c, row + way, v, sums + way * vectors)
        row += ways
    if ways == 4 and row + 2 <= c.m.rows:
        combine_row(change, vectors, &c, row, v, sums + vectors)
        combine_row(change, vectors, &c, row + 1, v, sums + 2 * vectors)
        row += 2
    if ways > 1 and row < c.m.rows:
        combine_row(change, vectors, &c, row, v, sums)
    for i in range(vectors):
        if c.start != NULL:
            sums[(ways - 1) * vectors + i] += load(c.start + i * LANES)
        if ways == 4:
            sums[i] += sums[2 * vectors + i]
            sums[vectors + i] += sums[3 * vectors + i]
        if ways >= 2:
            sums[i] += sums[vectors + i]
        store(c.result + i * LANES, sums[i])


cdef inline inlined combine_streams(
    Change change, int streams, const Combination* c, intp first, intp gap
) noexcept nogil:
    """Add the rows first, first + gap, … to the result."""
    cdef vec[8] u, factor
    cdef vec v = splat(0), total, carry = splat(c.update.carry), mask = tail_mask(c.m.columns)
    cdef intp i, at, last = last_vector(c.m.columns)
    cdef int s
    for s in range(streams):
        u[s] = splat(c.update.gain * c.update.u[first + s * gap])
        factor[s] = splat(c.factors[first + s * gap])
    for i from 0 <= i <= last by LANES:
        if change != NOTHING:
            v = load(c.update.v + i)
            if i == last:
                v = keep(v, mask)
        total = load(c.start + i)
        for s in range(streams):
            at = (first + s * gap) * c.m.stride + i
            total = madd(
                factor[s], changed(change, c.m.values + at, c.update.previous + at, u[s], v, carry),
                total,
            )
        store(c.result + i, total)


cdef inline inlined combine_wide(Change change, Combination c) noexcept nogil:
    cdef intp i, first, gap = stream_gap(c.m.rows, STREAMS)
    cdef intp streams, fewest = c.m.rows // gap, longer = c.m.rows % gap
    if c.start == NULL:
        for i from 0 <= i < c.m.columns by LANES:
            store(c.result + i, splat(0))
        c.start = c.result
    for first in range(gap):
        streams = fewest + (first < longer)
        if streams == STREAMS:
            combine_streams(change, STREAMS, &c, first, gap)
        elif streams == 1:
            combine_streams(change, 1, &c, first, gap)
        elif streams == 2:
            combine_streams(change, 2, &c, first, gap)
        elif streams == 3 or STREAMS == 4:
            combine_streams(change, 3, &c, first, gap)
        elif streams == 4:
            combine_streams(change, 4, &c, first, gap)
        elif streams == 5:
            combine_streams(change, 5, &c, first, gap)
        elif streams == 6:
            combine_streams(change, 6, &c, first, gap)
        else:
            combine_streams(change, 7, &c, first, gap)
        c.start = c.result


cdef inline outlined combine_any_wide(Change change, const Combination* c) noexcept nogil:
    """Apart from `combine`, so that narrow matrices do not pay for saving its registers."""
    if change == NOTHING:
        combine_wide(NOTHING, c[0])
    elif change == WEIGHTS:
        combine_wide(WEIGHTS, c[0])
    else:
        combine_wide(BOTH, c[0])


cdef inline inlined combine(Change change, const Combination* c) noexcept nogil:
    cdef intp vectors = vectors_in(c.m.columns)
    if vectors == 1:
        combine_narrow(change, 1, c[0])
    elif vectors == 2:
        combine_narrow(change, 2, c[0])
    elif vectors == 3:
        combine_narrow(change, 3, c[0])
    elif vectors == 4:
        combine_narrow(change, 4, c[0])
    elif vectors > NARROW_VECTORS:
        combine_any_wide(change, c)
    elif vectors == 5:
        combine_narrow(change, 5, c[0])
    elif vectors == 6:
        combine_narrow(change, 6, c[0])
    elif vectors == 7:
        combine_narrow(change, 7, c[0])
    else:
        combine_narrow(change, 8, c[0])


cdef inline outlined combine_rows(
    const Matrix* m, const real* factors, const real* start, real* result
) noexcept nogil:
    """result = start + factors · matrix, written in whole vectors. `start` may be NULL."""
    cdef Update none = Update(m.values, factors, NULL, 0, 0)
    cdef Combination c = Combination(m[0], none, factors, start, result)
    combine(NOTHING, &c)
