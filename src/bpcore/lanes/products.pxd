# The product of two matrices whose every element is a vector, with a network in each lane.
# Nothing is summed across lanes, so no size has to fill a vector.

from bpcore.simd.vector cimport (
    LANES, REGISTERS, empty_sum, inlined, intp, load, madd, outlined, real, store, vec,
)

cdef enum:
    TALLEST = REGISTERS // 8  # of a tile that is four wide
    WIDEST = 8  # for a single row, which needs this many sums under way to hide their latency


# The strides count vectors.
cdef struct Factor:
    const real* values
    intp stride, depth_stride
    intp pack_stride


# result[row, column] = start[row, column] + Σ left[row, k] × right[column, k]
cdef struct LaneProduct:
    real* result  # its rows have no padding
    const real* start  # NULL for zeros
    intp start_stride
    Factor left, right
    intp rows, columns, depth
    intp packs  # each has a product of its own; the starts are as far apart as the right factors


cdef inline inlined multiply_tile(
    const LaneProduct* p, intp row, intp column, int height, int width
) noexcept nogil:
    cdef vec[TALLEST][WIDEST] sums
    cdef const real* left
    cdef const real* right
    cdef intp pack, i, j, at
    for pack in range(p.packs):
        left = p.left.values + (pack * p.left.pack_stride + row * p.left.stride) * LANES
        right = p.right.values + (pack * p.right.pack_stride + column * p.right.stride) * LANES
        at = pack * p.right.pack_stride + row * p.start_stride + column
        for i in range(height):
            for j in range(width):
                sums[i][j] = empty_sum()
                if p.start != NULL:
                    sums[i][j] = load(p.start + (at + i * p.start_stride + j) * LANES)
        for _ in range(p.depth):
            for i in range(height):
                for j in range(width):
                    sums[i][j] = madd(
                        load(left + i * p.left.stride * LANES),
                        load(right + j * p.right.stride * LANES),
                        sums[i][j],
                    )
            left += p.left.depth_stride * LANES
            right += p.right.depth_stride * LANES
        at = (pack * p.rows + row) * p.columns + column
        for i in range(height):
            for j in range(width):
                store(p.result + (at + i * p.columns + j) * LANES, sums[i][j])


cdef inline inlined multiply_rows(const LaneProduct* p, intp row, int height) noexcept nogil:
    cdef intp column = 0
    while height == 1 and column + WIDEST <= p.columns:
        multiply_tile(p, row, column, 1, WIDEST)
        column += WIDEST
    while column + 4 <= p.columns:
        multiply_tile(p, row, column, height, 4)
        column += 4
    if column + 2 <= p.columns:
        multiply_tile(p, row, column, height, 2)
        column += 2
    if column < p.columns:
        multiply_tile(p, row, column, height, 1)


cdef inline outlined multiply_lanes(const LaneProduct* product) noexcept nogil:
    """For many rows of one pack."""
    cdef LaneProduct p = product[0]  # a copy, which the stores cannot change
    cdef intp row = 0
    p.packs = 1
    while row + TALLEST <= p.rows:
        multiply_rows(&p, row, TALLEST)
        row += TALLEST
    while row < p.rows:
        multiply_rows(&p, row, 1)
        row += 1
