# A step from a gradient that is all in memory: one that must be clipped, or the user's own.

from libc.math cimport INFINITY, isfinite, sqrt
from libc.stdint cimport int64_t

from bpcore.batch.optimizers cimport OptimizerStep, OptimizerSteps, Rule, apply_step, prepare_steps
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.network cimport Block, Layer, Network, block_of, weights_in
from bpcore.simd.vector cimport (
    LANES, first_lane, intp, last_vector, load, madd, masked, outlined, real, splat, sum_lanes,
    tail_mask, vec,
)


cdef inline const OptimizerStep* step_for(
    const OptimizerSteps* steps, const Network* network, const Block* block
) noexcept nogil:
    if steps == NULL:
        return NULL
    if block == &network.layers[0].weights:
        return &steps.with_l1
    return &steps.with_decay if block.decays else &steps.without_decay


cdef inline Matrix block_in(const Layer* layer, intp number, real* buffer) noexcept nogil:
    cdef const Block* block = block_of(layer, number)
    if number == 0:
        return weights_in(layer, buffer)
    return Matrix(buffer + block.at, 1, block.size, 0)


cdef inline double sum_of_squares(Matrix m) noexcept nogil:
    cdef intp row, i, last = last_vector(m.columns)
    cdef const real* values
    cdef vec value, squares = splat(0)
    for row in range(m.rows):
        values = m.values + row * m.stride
        value = masked(load(values + last), tail_mask(m.columns))
        value = value * value
        for i from 0 <= i < last by LANES:
            value = madd(load(values + i), load(values + i), value)
        squares = squares + value
    cdef double total = first_lane(sum_lanes(squares))
    if not isfinite(total):  # an exploding gradient may be too large to square in float32
        total = 0
        for row in range(m.rows):
            for i in range(row * m.stride, row * m.stride + m.columns):
                total += <double>m.values[i] * m.values[i]
    return total


cdef inline double clipping_factor(
    const Network* network, real* summed, double squares, double scale, double limit
) noexcept nogil:
    cdef const Layer* layer
    cdef intp index, number
    for index in range(network.depth):
        layer = &network.layers[index]
        for number in range(1 + layer.vector_count):
            if block_of(layer, number).learns:
                squares += sum_of_squares(block_in(layer, number, summed))
    # The small term is PyTorch's. An infinite norm must give NaN, and not a step of zero.
    cdef double norm = sqrt(squares * scale * scale) + 0 * squares
    return 1 if norm + 1e-6 <= limit else limit / (norm + 1e-6)


cdef inline outlined step_from_whole(
    const Network* network, OptimizerSteps* steps, const Rule* rule, int64_t time, real* summed,
    double scale, double l2, double other_squares,
) noexcept nogil:
    """Take step `time`, for the mean gradient scale × `summed`.

    `other_squares` is the sum of squares of any errors that are kept elsewhere.
    """
    cdef const Layer* layer
    cdef const Block* block
    cdef Matrix values
    cdef intp index, number
    if rule.clip_norm < INFINITY:
        scale *= clipping_factor(network, summed, other_squares, scale, rule.clip_norm)
    prepare_steps(steps, rule, time, scale, l2)
    for index in range(network.depth):
        layer = &network.layers[index]
        for number in range(1 + layer.vector_count):
            block, values = block_of(layer, number), block_in(layer, number, summed)
            if block.learns:
                apply_step(step_for(steps, network, block), &values, block.at, values.stride)
