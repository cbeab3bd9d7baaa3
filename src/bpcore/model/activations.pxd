# The activations. Each is a forward and a backward function, and a row in the table below.
#
# z is a weighted sum and y an output. A backward function turns the outputs' errors into δ.

from bpcore.model.activation_rows cimport (
    BACKWARD, BY_ROWS, DESCRIBE, FORWARD, GIVES_PROBABILITIES, HAS_PIECES, NEEDS_SCRATCH,
    NEEDS_SUMS, Activation, ActivationRequest, elementwise, with_own_loops,
)
from bpcore.model.signals cimport Signals, store_within
from bpcore.model.table cimport Selector, by_name, by_number, selects
from bpcore.simd.elementary cimport exponentials, half_tanh, sigmoid_of_negative
from bpcore.simd.vector cimport (
    LANES, at_least, at_most, copy_vectors, inlined, intp, last_vector, load, madd, masked,
    outlined, padded, real, row_max, row_sum, splat, store, sum_lanes, tail_mask, vec, where_less,
)


cdef inline inlined activation_table(Selector* s, const ActivationRequest* r) noexcept nogil:
    if selects(s, "sigmoid"):
        elementwise(r, sigmoid, sigmoid_backward, 0)
    elif selects(s, "tanh"):
        elementwise(r, hyperbolic_tangent, hyperbolic_tangent_backward, 0)
    elif selects(s, "relu"):
        elementwise(r, relu, relu_backward, 0)
    elif selects(s, "identity"):
        with_own_loops(r, identity, identity_backward, 0, 0)
    elif selects(s, "leaky_relu"):
        elementwise(r, leaky_relu, leaky_relu_backward, 0)
    elif selects(s, "exponential"):
        with_own_loops(r, exponentiate, exponentiate_backward, 0, 0)
    elif selects(s, "step"):
        elementwise(r, heaviside, heaviside_backward, 0)
    elif selects(s, "prelu"):
        with_own_loops(r, prelu, prelu_backward, BY_ROWS | NEEDS_SUMS, 1)
    elif selects(s, "maxout"):
        with_own_loops(r, maxout, maxout_backward, BY_ROWS | NEEDS_SUMS | HAS_PIECES, 0)
    elif selects(s, "softmax"):
        with_own_loops(
            r, softmax, softmax_backward, BY_ROWS | NEEDS_SCRATCH | GIVES_PROBABILITIES, 0
        )


cdef inline bint find_activation(const char* name, Activation* f) noexcept nogil:
    """Fill in the row and the properties; False if there is no such activation."""
    cdef Selector selector = by_name(name)
    cdef ActivationRequest request = ActivationRequest(DESCRIBE, f, NULL)
    activation_table(&selector, &request)
    f.row = selector.wanted
    return f.row != 0


cdef inline inlined activate(const Activation* f, const Signals* signals) noexcept nogil:
    """Turn the sums into the outputs."""
    cdef Selector selector = by_number(f.row)
    cdef ActivationRequest request = ActivationRequest(FORWARD, <Activation*>f, signals)
    activation_table(&selector, &request)


cdef inline inlined differentiate(const Activation* f, const Signals* signals) noexcept nogil:
    """Turn the outputs' errors into δ, and into the errors of the activation's own vectors."""
    cdef Selector selector = by_number(f.row)
    cdef ActivationRequest request = ActivationRequest(BACKWARD, <Activation*>f, signals)
    activation_table(&selector, &request)


cdef inline vec sigmoid(vec z, vec alpha) noexcept nogil:
    return sigmoid_of_negative(-alpha * z)


cdef inline vec sigmoid_backward(vec error, vec y, vec alpha) noexcept nogil:
    return error * (alpha * y * (splat(1) - y))


cdef inline vec hyperbolic_tangent(vec z, vec alpha) noexcept nogil:
    return half_tanh((alpha + alpha) * z)


cdef inline vec hyperbolic_tangent_backward(vec error, vec y, vec alpha) noexcept nogil:
    return error * (alpha * madd(-y, y, splat(1)))


cdef inline vec relu(vec z, vec _) noexcept nogil:
    return at_least(z, splat(0))


cdef inline vec relu_backward(vec error, vec y, vec _) noexcept nogil:
    return where_less(splat(0), y, error, splat(0))


cdef inline vec leaky_relu(vec z, vec slope) noexcept nogil:
    return where_less(splat(0), z, z, slope * z)


cdef inline vec leaky_relu_backward(vec error, vec y, vec slope) noexcept nogil:
    return where_less(splat(0), y, error, slope * error)


cdef inline vec heaviside(vec z, vec lower_value) noexcept nogil:
    return where_less(z, splat(0), lower_value, splat(1))


cdef inline vec heaviside_backward(vec _error, vec _y, vec _lower_value) noexcept nogil:
    return splat(0)


cdef inline void identity(const Activation* _, Signals s) noexcept nogil:
    if s.outputs != s.sums:
        copy_vectors(s.outputs, s.sums, s.rows * s.stride)


cdef inline void identity_backward(const Activation* _, Signals s) noexcept nogil:
    if s.deltas != s.errors:
        copy_vectors(s.deltas, s.errors, s.rows * s.stride)


cdef inline void exponentiate(const Activation* _, Signals s) noexcept nogil:
    exponentials(s.outputs, s.sums, s.rows * s.stride)


cdef inline void exponentiate_backward(const Activation* _, Signals s) noexcept nogil:
    cdef intp i
    for i from 0 <= i < s.rows * s.stride by LANES:
        store(s.deltas + i, load(s.errors + i) * load(s.outputs + i))


cdef inline outlined prelu(const Activation* f, Signals s) noexcept nogil:
    cdef const real* slopes = f.vectors[0]
    cdef intp row, i, at, end = padded(s.rows * s.stride)
    for row in range(s.rows):
        for i from 0 <= i < f.neurons by LANES:
            at = row * s.stride + i
            store_within(s.outputs, at, end, leaky_relu(load(s.sums + at), load(slopes + i)))


cdef inline outlined prelu_backward(const Activation* f, Signals s) noexcept nogil:
    """A slope may be negative, so the side of the kink is read from z and not from y."""
    cdef const real* slopes = f.vectors[0]
    cdef real* slope_errors = s.vector_errors[f.first_vector]
    cdef intp row, i, at, end = padded(s.rows * s.stride)
    cdef vec delta
    for row in range(s.rows):
        for i from 0 <= i < f.neurons by LANES:
            at = row * s.stride + i
            delta = leaky_relu_backward(load(s.errors + at), load(s.sums + at), load(slopes + i))
            store_within(s.deltas, at, end, delta)
    for at from 0 <= at < end by LANES:
        store(slope_errors + at, load(s.errors + at) * at_most(load(s.sums + at), splat(0)))


cdef inline outlined maxout(const Activation* f, Signals s) noexcept nogil:
    cdef intp row, neuron, piece, pieces = f.pieces
    cdef const real* z
    cdef real best, total
    for row in range(s.rows):
        for neuron in range(f.neurons):
            z = s.sums + row * s.sums_stride + neuron * pieces
            best = total = z[0]
            for piece in range(1, pieces):
                best = z[piece] if z[piece] > best else best
                total += z[piece]
            # A comparison would drop a NaN.
            s.outputs[row * s.stride + neuron] = best if total == total else total


cdef inline outlined maxout_backward(const Activation* f, Signals s) noexcept nogil:
    """The whole error goes to the first piece that equals the output."""
    cdef intp row, neuron, piece, at, winner, pieces = f.pieces
    cdef real output
    for row in range(s.rows):
        for neuron in range(f.neurons):
            at = row * s.sums_stride + neuron * pieces
            output = s.outputs[row * s.stride + neuron]
            winner = 0
            for piece in range(pieces - 1, -1, -1):
                winner = piece if s.sums[at + piece] == output else winner
                s.deltas[at + piece] = 0
            s.deltas[at + winner] = s.errors[row * s.stride + neuron]


cdef inline outlined softmax(const Activation* f, Signals s) noexcept nogil:
    cdef intp row, at, width = f.neurons, end = padded(s.rows * s.stride)
    cdef vec largest, inverse_sum
    for row from 0 <= row < s.rows * s.stride by s.stride:
        largest = row_max(s.sums + row, width)
        for at from row <= at < row + width by LANES:
            store_within(s.outputs, at, end, load(s.sums + at) - largest)
    exponentials(s.scratch, s.outputs, end)
    for row from 0 <= row < s.rows * s.stride by s.stride:
        inverse_sum = splat(1) / row_sum(s.scratch + row, width)
        for at from row <= at < row + width by LANES:
            store_within(s.outputs, at, end, load(s.scratch + at) * inverse_sum)


cdef inline outlined softmax_backward(const Activation* f, Signals s) noexcept nogil:
    """δ = y (e − e·y)."""
    cdef intp row, at, last, width = f.neurons, end = padded(s.rows * s.stride)
    cdef vec mean
    for row from 0 <= row < s.rows * s.stride by s.stride:
        last = row + last_vector(width)
        mean = masked(load(s.errors + last) * load(s.outputs + last), tail_mask(width))
        for at from row <= at < last by LANES:
            mean = madd(load(s.errors + at), load(s.outputs + at), mean)
        mean = sum_lanes(mean)
        for at from row <= at < row + width by LANES:
            store_within(s.deltas, at, end, load(s.outputs + at) * (load(s.errors + at) - mean))
