# The products of a matrix with a vector that is mostly zeros.
#
# The rows that they read lie anywhere in a large matrix, so no hardware can guess them. Each
# product therefore asks for the next vector's rows while it reads its own.

from bpcore.linalg.matrix cimport CHAINS, Matrix
from bpcore.simd.vector cimport (
    LANES, LINE, inlined, intp, load, madd, outlined, prefetch_far, real, splat, store_first, vec,
    vectors_in,
)


cdef struct SparseVector:
    intp count
    intp* indices
    real* values


cdef inline inlined sum_panel(
    int vectors, const Matrix* m, intp column, SparseVector x, SparseVector coming,
    const real* start, real* result,
) noexcept nogil:
    cdef vec[CHAINS] sums
    cdef const real* panel = m.values + column
    cdef const real* row
    cdef intp entry, stride = m.stride
    cdef int i
    for i in range(vectors):
        sums[i] = load(start + column + i * LANES)
    for entry in range(x.count):
        if entry < coming.count:
            for i from 0 <= i < vectors * LANES by LINE:
                prefetch_far(panel + coming.indices[entry] * stride + i)
        row = panel + x.indices[entry] * stride
        for i in range(vectors):
            sums[i] = madd(splat(x.values[entry]), load(row + i * LANES), sums[i])
    for i in range(vectors):
        store_first(result + column, sums[i], min(<intp>LANES, m.columns - column))
        column += LANES


cdef inline outlined sparse_vecmat(
    const Matrix* m, SparseVector x, SparseVector coming, const real* start, real* result
) noexcept nogil:
    """result = start + x · matrix. Nothing is written past the result's end."""
    cdef intp left, column = 0
    while column < m.columns:
        left = vectors_in(m.columns - column)
        if left >= CHAINS:
            sum_panel(CHAINS, m, column, x, coming, start, result)
            column += CHAINS * LANES
        elif left >= 4:
            sum_panel(4, m, column, x, coming, start, result)
            column += 4 * LANES
        elif left >= 2:
            sum_panel(2, m, column, x, coming, start, result)
            column += 2 * LANES
        else:
            sum_panel(1, m, column, x, coming, start, result)
            column += LANES


cdef inline outlined sparse_matvec(
    const Matrix* m, SparseVector x, const real* start, real* result
) noexcept nogil:
    """result = start + matrix · x."""
    cdef const real* values
    cdef real even, odd
    cdef intp row, entry
    for row in range(m.rows):
        values, even, odd = m.values + row * m.stride, start[row], 0
        for entry in range(0, x.count - 1, 2):
            even += x.values[entry] * values[x.indices[entry]]
            odd += x.values[entry + 1] * values[x.indices[entry + 1]]
        if x.count % 2:
            even += x.values[x.count - 1] * values[x.indices[x.count - 1]]
        result[row] = even + odd
