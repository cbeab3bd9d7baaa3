# Each loss's value for every output, and the δ of the output layer that follows from it.
#
# The output layer's rows, the targets and the losses have no padding between rows.

from bpcore.activations cimport differentiate, store_within
from bpcore.elementary cimport clamp, exponential, log_one_plus, logarithm
from bpcore.network cimport Layer, Signals
from bpcore.vector cimport (
    LANES, absolute, at_least, at_most, first_lane, inlined, intp, load, madd, outlined, padded,
    real, row_max, row_sum, splat, store, vec, where_less,
)


cdef enum Loss:
    SQUARED, ABSOLUTE, HUBER, QUANTILE
    # These are fused with their activation, and give δ directly.
    PERCEPTRON, POISSON, SIGMOID_ENTROPY, SOFTMAX_ENTROPY


cdef struct Objective:
    Loss loss
    real parameter  # Huber's delta, the quantile, or the most that -log(y) counts for
    real low, high  # the range of targets


cdef inline inlined measure(
    const Objective* objective,
    const Layer* layer,
    const real* parameters,
    const Signals* signals,
    const real* targets,
    const double* weights,
    real* losses,
) noexcept nogil:
    """Fill `losses` and the layer's δ. `weights` has one for each row, or is NULL."""
    cdef bint fused = objective.loss >= PERCEPTRON
    cdef real* errors = signals.deltas if fused else signals.errors
    cdef const real* y = signals.outputs
    cdef intp i, count = signals.rows * signals.stride
    cdef vec e
    if objective.loss == SQUARED:
        for i from 0 <= i < count by LANES:
            e = load(targets + i) - load(y + i)
            store(errors + i, e)
            store(losses + i, splat(0.5) * e * e)
    elif objective.loss == SOFTMAX_ENTROPY:
        softmax_entropy(objective.parameter, signals[0], targets, losses)
    elif objective.loss == SIGMOID_ENTROPY:
        sigmoid_entropy(objective.parameter, layer.parameter, signals[0], targets, losses)
    else:
        other_loss(objective, signals[0], targets, errors, losses)
    if weights != NULL:
        weigh(errors, weights, signals.rows, signals.stride)
        weigh(losses, weights, signals.rows, signals.stride)
    if not fused:
        differentiate(layer, parameters, signals)


cdef inline vec by_sign(vec value, vec if_positive, vec if_negative) noexcept nogil:
    cdef vec zero = splat(0)
    return where_less(zero, value, if_positive, where_less(value, zero, if_negative, zero))


cdef inline outlined other_loss(
    const Objective* objective, Signals s, const real* targets, real* errors, real* losses
) noexcept nogil:
    cdef Loss kind = objective.loss
    cdef real parameter = objective.parameter
    cdef vec e, error, loss
    cdef intp i
    for i from 0 <= i < s.rows * s.stride by LANES:
        e = load(targets + i) - load(s.outputs + i)
        if kind == ABSOLUTE:
            error = by_sign(e, splat(1), splat(-1))
            loss = absolute(e)
        elif kind == HUBER:
            error = clamp(e, -parameter, parameter)
            loss = error * (e - splat(0.5) * error)
        elif kind == QUANTILE:
            error = by_sign(e, splat(parameter), splat(parameter - 1))
            loss = error * e
        elif kind == PERCEPTRON:
            error = e
            loss = absolute(e)
        else:  # Poisson on an exponential, so log(y) is the sum
            error = e
            loss = load(s.outputs + i) - load(targets + i) * load(s.sums + i)
        store(errors + i, error)
        store(losses + i, loss)


cdef inline outlined sigmoid_entropy(
    real ceiling, real alpha, Signals s, const real* targets, real* losses
) noexcept nogil:
    """With a = alpha z:  −log(y) = max(−a, 0) + log(1 + exp(−|a|)),  and 1 − y mirrors it."""
    cdef vec a, target, shared, if_one, if_zero
    cdef intp i
    for i from 0 <= i < s.rows * s.stride by LANES:
        a = splat(alpha) * load(s.sums + i)
        target = load(targets + i)
        store(s.deltas + i, splat(alpha) * (target - load(s.outputs + i)))
        shared = log_one_plus(exponential(-absolute(a)))
        if_one = at_most(at_least(-a, splat(0)) + shared, splat(ceiling))
        if_zero = at_most(at_least(a, splat(0)) + shared, splat(ceiling))
        store(losses + i, madd(target, if_one, (splat(1) - target) * if_zero))


cdef inline outlined softmax_entropy(
    real ceiling, Signals s, const real* targets, real* losses
) noexcept nogil:
    """−log(y) = max(z) − z − log(max(y)), which holds even where y has underflowed."""
    cdef intp index, row, at, width = s.stride, end = padded(s.rows * width)
    cdef vec largest, total, surprise
    cdef real* least = s.errors  # each row's −log(max(y)); a fused loss leaves this room unused
    for index in range(s.rows):
        least[index] = first_lane(row_max(s.outputs + index * width, width))
    for index from 0 <= index < s.rows by LANES:
        store(least + index, logarithm(splat(1) / load(least + index)))
    for index in range(s.rows):
        row = index * width
        largest = row_max(s.sums + row, width)
        total = row_sum(targets + row, width)
        for at from row <= at < row + width by LANES:
            surprise = at_most(largest - load(s.sums + at) + splat(least[index]), splat(ceiling))
            store_within(losses, at, end, load(targets + at) * surprise)
            store_within(s.deltas, at, end, madd(-total, load(s.outputs + at), load(targets + at)))


cdef inline outlined weigh(
    real* values, const double* weights, intp rows, intp width
) noexcept nogil:
    cdef intp row, i
    for row in range(rows):
        for i in range(row * width, (row + 1) * width):
            values[i] *= <real>weights[row]
