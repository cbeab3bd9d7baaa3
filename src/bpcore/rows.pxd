# What one sample does with a matrix: the primitives under the plain steps and the fast forms.

from bpcore.vector cimport (
    LANE_BITS, LANES, REGISTERS, add_pairs, inlined, intp, keep, last_vector, load, madd,
    outlined, real, splat, store, tail_mask, vec, vectors_in,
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


cdef enum:
    # A panel's sums and its part of v both stay in registers.
    PANEL_VECTORS = 4 + REGISTERS // 8
    # Independent sums that hide the latency of a multiply-add.
    CHAINS = 8
    # A matrix beyond the L2 cache is read this many rows at a time, nearly in memory order.
    STREAMED_BYTES = 512 * 1024
    STREAMED_ROWS = 8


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
    cdef intp row, i, at, last = last_vector(m.columns)
    cdef const real* v = update.v
    cdef real* previous = update.previous
    cdef vec u, carry = splat(update.carry), tail = keep(load(v + last), tail_mask(m.columns))
    for row in range(m.rows):
        u = splat(update.gain * update.u[row])
        at = row * m.stride
        for i in range(last // LANES):
            changed(change, m.values + at, previous + at, u, load(v + i * LANES), carry)
            at += LANES
        changed(change, m.values + at, previous + at, u, tail, carry)


cdef inline inlined combine_panel(
    Change change, int vectors, Matrix m, intp first, intp end, intp column,
    const Update* update, const real* factors, const real* start, real* result,
) noexcept nogil:
    cdef vec[CHAINS] sums, v
    cdef vec carry = splat(0)
    cdef int i, way, ways = min(4, CHAINS // vectors)
    cdef real* weights = m.values + first * m.stride + column
    cdef real* previous = weights
    cdef const real* u = factors
    cdef intp row = first
    if change != NOTHING:
        previous = update.previous + first * m.stride + column
        u = update.u
        carry = splat(update.carry)
        for i in range(vectors):
            v[i] = splat(update.gain) * load(update.v + column + i * LANES)
        if column + vectors * LANES > m.columns:
            v[vectors - 1] = keep(v[vectors - 1], tail_mask(m.columns))
    for i in range(ways * vectors):
        sums[i] = splat(0)
    while row + ways <= end:
        for way in range(ways):
            combine_row(
                change, vectors, weights, previous, u[row + way], v, carry, factors[row + way],
                sums + way * vectors,
            )
            weights += m.stride
            previous += m.stride
        row += ways
    for way in range(ways - 1):
        if row + way < end:
            combine_row(
                change, vectors, weights + way * m.stride, previous + way * m.stride,
                u[row + way], v, carry, factors[row + way], sums + way * vectors,
            )
    for i in range(vectors):
        if start != NULL:
            sums[(ways - 1) * vectors + i] += load(start + column + i * LANES)
        if ways == 4:
            sums[i] += sums[2 * vectors + i]
            sums[vectors + i] += sums[3 * vectors + i]
        if ways >= 2:
            sums[i] += sums[vectors + i]
        store(result + column + i * LANES, sums[i])


cdef inline inlined combine_row(
    Change change, int vectors, real* weights, real* previous, real u, const vec* v, vec carry,
    real factor, vec* sums,
) noexcept nogil:
    cdef vec w
    cdef int i
    for i in range(vectors):
        w = load(weights + i * LANES)
        if change != NOTHING:
            w = changed(change, weights + i * LANES, previous + i * LANES, splat(u), v[i], carry)
        sums[i] = madd(splat(factor), w, sums[i])


cdef inline inlined combine_changed(
    Change change, Matrix m, const Update* update, const real* factors, const real* start,
    real* result,
) noexcept nogil:
    """Apply an update, and in the same pass take result = start + factors · matrix.

    `start` may be NULL. The result is written in whole vectors.
    """
    cdef intp vectors = vectors_in(m.columns), first = 0, end, column, left, step = m.rows
    if vectors > PANEL_VECTORS and m.rows * m.stride * <intp>sizeof(real) > STREAMED_BYTES:
        step = STREAMED_ROWS
    while True:
        end = min(first + step, m.rows)
        column, left = 0, vectors
        while left >= PANEL_VECTORS:
            combine_panel(
                change, PANEL_VECTORS, m, first, end, column, update, factors, start, result
            )
            column += PANEL_VECTORS * LANES
            left -= PANEL_VECTORS
        if left >= 4:
            combine_panel(change, 4, m, first, end, column, update, factors, start, result)
            column += 4 * LANES
            left -= 4
        if left == 1:
            combine_panel(change, 1, m, first, end, column, update, factors, start, result)
        elif left == 2:
            combine_panel(change, 2, m, first, end, column, update, factors, start, result)
        elif left == 3:
            combine_panel(change, 3, m, first, end, column, update, factors, start, result)
        if end == m.rows:
            break
        first, start = end, result


cdef inline outlined combine_rows(
    const Matrix* m, const real* factors, const real* start, real* result
) noexcept nogil:
    """result = start + factors · matrix."""
    combine_changed(NOTHING, m[0], NULL, factors, start, result)


cdef inline inlined dot_some(
    int count, const real* rows, intp stride, intp present, intp columns, const real* x, vec* dots
) noexcept nogil:
    """Dot `count` rows with x, a power of two up to LANES; the last present one fills in."""
    cdef vec[16] sums
    cdef const real* row[16]
    cdef int r, way, ways = max(1, min(4, CHAINS // count)), left = count
    cdef intp i = 0, last = last_vector(columns)
    cdef vec mask = tail_mask(columns)
    for r in range(count):
        row[r] = rows + (r if 2 * r < count else min(r, present - 1)) * stride
        sums[r] = keep(load(row[r] + last) * load(x + last), mask)
    if ways > 1 and last >= ways * LANES:
        for r in range(count, ways * count):
            sums[r] = splat(0)
        while i + ways * LANES <= last:
            for way in range(ways):
                for r in range(count):
                    sums[way * count + r] = madd(
                        load(row[r] + i), load(x + i), sums[way * count + r]
                    )
                i += LANES
        for way in range(1, ways):
            for r in range(count):
                sums[r] += sums[way * count + r]
    while i < last:
        for r in range(count):
            sums[r] = madd(load(row[r] + i), load(x + i), sums[r])
        i += LANES
    for _ in range(LANE_BITS):
        if left == 1:
            sums[0] = add_pairs(sums[0], sums[0])
        else:
            left //= 2
            for r in range(left):
                sums[r] = add_pairs(sums[2 * r], sums[2 * r + 1])
    dots[0] = sums[0]


cdef inline inlined dot_group(const Matrix* m, intp first, const real* x, vec* dots) noexcept nogil:
    """Dot up to LANES rows with x, one in each lane."""
    cdef const real* rows = m.values + first * m.stride
    cdef intp present = m.rows - first
    if present >= LANES:
        dot_some(LANES, rows, m.stride, LANES, m.columns, x, dots)
    elif present == 1:
        dot_some(1, rows, m.stride, 1, m.columns, x, dots)
    elif present == 2:
        dot_some(2, rows, m.stride, 2, m.columns, x, dots)
    elif present <= 4:
        dot_some(4, rows, m.stride, present, m.columns, x, dots)
    elif present <= 8:
        dot_some(8, rows, m.stride, present, m.columns, x, dots)
    else:
        dot_some(16, rows, m.stride, present, m.columns, x, dots)


cdef inline outlined dot_rows(
    const Matrix* m, const real* x, const real* start, real* result
) noexcept nogil:
    """result = start + matrix · x, written in whole vectors. `start` may be NULL.

    It goes up the rows, so that it begins with those that `combine_rows` left in cache.
    """
    cdef intp first = last_vector(m.rows)
    cdef vec dots
    while first >= 0:
        dot_group(m, first, x, &dots)
        store(result + first, dots if start == NULL else dots + load(start + first))
        first -= LANES
