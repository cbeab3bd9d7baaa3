# Each activation, and beside it its step backward from the outputs' errors to δ.
#
# An elementwise one runs over all the rows as one flat array. The others go row by row.

from bpcore.elementary cimport exponential, falling_sigmoid, half_tanh
from bpcore.network cimport (
    EXPONENTIAL, IDENTITY, LEAKY_RELU, MAXOUT, PRELU, RELU, SIGMOID, SOFTMAX, STEP, TANH, Layer,
    Signals,
)
from bpcore.vector cimport (
    LANES, at_least, at_most, inlined, intp, keep, last_vector, load, madd, outlined, padded, real,
    row_max, row_sum, splat, store, store_first, sum_lanes, tail_mask, vec, where_less,
)


cdef inline bint is_elementwise(const Layer* layer) noexcept nogil:
    """Whether it can overwrite its sums with its outputs, and its errors with δ."""
    return layer.activation < PRELU


cdef inline inlined activate(
    const Layer* layer, const real* parameters, const Signals* signals
) noexcept nogil:
    """Turn the sums into the outputs."""
    cdef const real* z = signals.sums
    cdef real* y = signals.outputs
    cdef intp i, count = signals.rows * signals.stride
    cdef vec a = splat(layer.parameter), zero = splat(0), one = splat(1)
    if layer.activation == SIGMOID:
        for i from 0 <= i < count by LANES:
            store(y + i, falling_sigmoid(-a * load(z + i)))
    elif layer.activation == TANH:
        for i from 0 <= i < count by LANES:
            store(y + i, half_tanh((a + a) * load(z + i)))
    elif layer.activation == RELU:
        for i from 0 <= i < count by LANES:
            store(y + i, at_least(load(z + i), zero))
    elif layer.activation == IDENTITY:
        for i from 0 <= i < (0 if y == z else count) by LANES:
            store(y + i, load(z + i))
    elif layer.activation == LEAKY_RELU:
        for i from 0 <= i < count by LANES:
            store(y + i, leaky(load(z + i), a, load(z + i)))
    elif layer.activation == EXPONENTIAL:
        exponentiate(z, y, count)
    elif layer.activation == STEP:
        for i from 0 <= i < count by LANES:
            store(y + i, where_less(load(z + i), zero, a, one))
    elif layer.activation == PRELU:
        prelu(layer, parameters + layer.slopes_at, signals[0])
    elif layer.activation == MAXOUT:
        maxout(layer, signals[0])
    elif layer.activation == SOFTMAX:
        softmax(layer, signals[0])


cdef inline inlined differentiate(
    const Layer* layer, const real* parameters, const Signals* signals
) noexcept nogil:
    """Turn the outputs' errors into δ. A step has no derivative, and never gets here."""
    cdef const real* y = signals.outputs
    cdef const real* e = signals.errors
    cdef real* delta = signals.deltas
    cdef intp i, count = signals.rows * signals.stride
    cdef vec a = splat(layer.parameter), zero = splat(0), one = splat(1)
    if layer.activation == SIGMOID:
        for i from 0 <= i < count by LANES:
            store(delta + i, load(e + i) * (a * load(y + i) * (one - load(y + i))))
    elif layer.activation == TANH:
        for i from 0 <= i < count by LANES:
            store(delta + i, load(e + i) * (a * madd(-load(y + i), load(y + i), one)))
    elif layer.activation == RELU:
        for i from 0 <= i < count by LANES:
            store(delta + i, where_less(zero, load(y + i), load(e + i), zero))
    elif layer.activation == IDENTITY:
        for i from 0 <= i < (0 if delta == e else count) by LANES:
            store(delta + i, load(e + i))
    elif layer.activation == LEAKY_RELU:
        for i from 0 <= i < count by LANES:
            store(delta + i, leaky(load(y + i), a, load(e + i)))
    elif layer.activation == EXPONENTIAL:
        for i from 0 <= i < count by LANES:
            store(delta + i, load(e + i) * load(y + i))
    elif layer.activation == PRELU:
        prelu_backward(layer, parameters + layer.slopes_at, signals[0])
    elif layer.activation == MAXOUT:
        maxout_backward(layer, signals[0])
    elif layer.activation == SOFTMAX:
        softmax_backward(layer, signals[0])


cdef inline vec leaky(vec side, vec slope, vec value) noexcept nogil:
    return where_less(splat(0), side, value, slope * value)


cdef inline outlined exponentiate(const real* x, real* y, intp count) noexcept nogil:
    cdef intp i
    for i from 0 <= i < count by LANES:
        store(y + i, exponential(load(x + i)))


cdef inline inlined store_within(real* buffer, intp at, intp end, vec value) noexcept nogil:
    """Store part of a row. It may run into the next row, which is still to be written, but
    not past `end`, where another thread's rows begin."""
    if at + LANES <= end:
        store(buffer + at, value)
    else:
        store_first(buffer + at, value, end - at)


cdef inline outlined prelu(const Layer* layer, const real* slopes, Signals s) noexcept nogil:
    cdef intp row, i, at, end = padded(s.rows * s.stride)
    for row in range(s.rows):
        for i from 0 <= i < layer.neurons by LANES:
            at = row * s.stride + i
            store_within(
                s.outputs, at, end, leaky(load(s.sums + at), load(slopes + i), load(s.sums + at))
            )


cdef inline outlined prelu_backward(
    const Layer* layer, const real* slopes, Signals s
) noexcept nogil:
    cdef intp row, i, at, end = padded(s.rows * s.stride)
    for row in range(s.rows):
        for i from 0 <= i < layer.neurons by LANES:
            at = row * s.stride + i
            store_within(
                s.deltas, at, end, leaky(load(s.sums + at), load(slopes + i), load(s.errors + at))
            )
    for at from 0 <= at < end by LANES:
        store(s.errors + at, load(s.errors + at) * at_most(load(s.sums + at), splat(0)))


cdef inline outlined maxout(const Layer* layer, Signals s) noexcept nogil:
    cdef intp row, neuron, piece, pieces = layer.sums // layer.neurons
    cdef const real* z
    cdef real best, total
    for row in range(s.rows):
        for neuron in range(layer.neurons):
            z = s.sums + row * s.sums_stride + neuron * pieces
            best = total = z[0]
            for piece in range(1, pieces):
                best = z[piece] if z[piece] > best else best
                total += z[piece]
            # A comparison would drop a NaN.
            s.outputs[row * s.stride + neuron] = best if total == total else total


cdef inline outlined maxout_backward(const Layer* layer, Signals s) noexcept nogil:
    """The whole error goes to the first piece that equals the output."""
    cdef intp row, neuron, piece, at, winner, pieces = layer.sums // layer.neurons
    cdef real output
    for row in range(s.rows):
        for neuron in range(layer.neurons):
            at = row * s.sums_stride + neuron * pieces
            output = s.outputs[row * s.stride + neuron]
            winner = 0
            for piece in range(pieces - 1, -1, -1):
                winner = piece if s.sums[at + piece] == output else winner
                s.deltas[at + piece] = 0
            s.deltas[at + winner] = s.errors[row * s.stride + neuron]


cdef inline outlined softmax(const Layer* layer, Signals s) noexcept nogil:
    cdef intp row, at, width = layer.neurons, end = padded(s.rows * s.stride)
    cdef vec largest, share
    for row from 0 <= row < s.rows * s.stride by s.stride:
        largest = row_max(s.sums + row, width)
        for at from row <= at < row + width by LANES:
            store_within(s.outputs, at, end, load(s.sums + at) - largest)
    exponentiate(s.outputs, s.spare, end)
    for row from 0 <= row < s.rows * s.stride by s.stride:
        share = splat(1) / row_sum(s.spare + row, width)
        for at from row <= at < row + width by LANES:
            store_within(s.outputs, at, end, load(s.spare + at) * share)


cdef inline outlined softmax_backward(const Layer* layer, Signals s) noexcept nogil:
    """δ = y (e − e·y)."""
    cdef intp row, at, last, width = layer.neurons, end = padded(s.rows * s.stride)
    cdef vec mean
    for row from 0 <= row < s.rows * s.stride by s.stride:
        last = row + last_vector(width)
        mean = keep(load(s.errors + last) * load(s.outputs + last), tail_mask(width))
        for at from row <= at < last by LANES:
            mean = madd(load(s.errors + at), load(s.outputs + at), mean)
        mean = sum_lanes(mean)
        for at from row <= at < row + width by LANES:
            store_within(s.deltas, at, end, load(s.outputs + at) * (load(s.errors + at) - mean))
