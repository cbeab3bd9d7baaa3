# Back-propagation for one sample, in the four plain steps.
#
# `trace` holds each layer's sums and outputs, and `errors` its δ at the same offsets.
# `updates` holds ΔW and is laid out like the parameters.

from bpcore.activations cimport activate, differentiate
from bpcore.losses cimport Objective, measure
from bpcore.network cimport PRELU, Layer, Network, Signals, last_layer, traced
from bpcore.row_dots cimport dot_rows
from bpcore.rows cimport UPDATES, Change, Matrix, Update, add_outer, changed, combine_rows
from bpcore.vector cimport (
    LANES, first_lane, inlined, intp, keep, last_vector, load, outlined, padded, real, row_sum,
    splat, store, tail_mask, vec,
)


# ΔW = carry ΔW + gain δ xᵀ, where carry = rate × momentum and gain = rate × (1 − momentum).
cdef struct Pace:
    real carry, gain


# One sample's target, and how much it counts.
cdef struct Lesson:
    const Objective* objective
    const real* target
    const double* weight  # NULL for 1
    real* losses  # room for each output's loss


cdef inline void compute(const Network* network, const real* x, real* trace) noexcept nogil:
    """y = f(W x + thresholds), layer by layer."""
    cdef const Layer* layer
    cdef Signals signals
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        signals = traced(layer, trace, trace)
        weighted_sums(network, layer, x, signals.sums)
        activate(layer, network.parameters, &signals)
        x = signals.outputs


cdef inline real calculate_error(
    const Network* network, const Lesson* lesson, real* trace, real* errors
) noexcept nogil:
    """δ = (target − y) f'(y) at the output, and δ = (Wᵀ δ) f'(y) below it."""
    cdef const Layer* layer = last_layer(network)
    cdef Signals signals = traced(layer, trace, errors)
    output_deltas(network, lesson, &signals)
    while layer > network.layers:
        pass_back(network, layer, signals.deltas, errors + (layer - 1).outputs_at)
        layer -= 1
        signals = traced(layer, trace, errors)
        differentiate(layer, network.parameters, &signals)
    return first_lane(row_sum(lesson.losses, last_layer(network).neurons))


cdef inline void calculate_updates(
    const Network* network, Pace pace, const real* x, real* trace, real* errors, real* updates
) noexcept nogil:
    """ΔW = carry ΔW + gain δ xᵀ."""
    cdef const Layer* layer
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        update_weights(UPDATES, network, layer, pace, x, errors, updates)
        update_vectors(UPDATES, network, layer, pace, errors, updates)
        x = trace + layer.outputs_at


cdef inline void update_network(const Network* network, const real* updates) noexcept nogil:
    """W += ΔW."""
    cdef const Layer* layer
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        add(network.parameters, updates, layer.weights_at, layer.rows * layer.stride)
        if network.has_thresholds:
            add(network.parameters, updates, layer.thresholds_at, layer.sums)
        if layer.activation == PRELU:
            add(network.parameters, updates, layer.slopes_at, layer.neurons)


# One layer's part in those steps.

cdef inline Matrix weights_in(const Layer* layer, real* buffer) noexcept nogil:
    return Matrix(buffer + layer.weights_at, layer.rows, layer.columns, layer.stride)


cdef inline inlined weighted_sums(
    const Network* network, const Layer* layer, const real* x, real* sums
) noexcept nogil:
    cdef Matrix weights = weights_in(layer, network.parameters)
    if layer.by_neuron:
        dot_rows(&weights, x, network.parameters + layer.thresholds_at, sums)
    else:
        combine_rows(&weights, x, network.parameters + layer.thresholds_at, sums)


cdef inline inlined pass_back(
    const Network* network, const Layer* layer, const real* deltas, real* input_errors
) noexcept nogil:
    cdef Matrix weights = weights_in(layer, network.parameters)
    if layer.by_neuron:
        combine_rows(&weights, deltas, NULL, input_errors)
    else:
        dot_rows(&weights, deltas, NULL, input_errors)


cdef inline inlined output_deltas(
    const Network* network, const Lesson* lesson, const Signals* signals
) noexcept nogil:
    measure(
        lesson.objective, last_layer(network), network.parameters, signals, lesson.target,
        lesson.weight, lesson.losses,
    )


cdef inline Update update_of(
    const Layer* layer, Pace pace, const real* x, const real* errors, real* updates
) noexcept nogil:
    cdef const real* deltas = errors + layer.sums_at
    cdef Update update = Update(updates + layer.weights_at, x, deltas, pace.carry, pace.gain)
    if layer.by_neuron:
        update.u, update.v = deltas, x
    return update


cdef inline inlined update_weights(
    Change change, const Network* network, const Layer* layer, Pace pace, const real* x,
    const real* errors, real* updates,
) noexcept nogil:
    cdef Update update = update_of(layer, pace, x, errors, updates)
    add_outer(change, weights_in(layer, network.parameters), &update)


cdef inline inlined update_vector(
    Change change, Pace pace, real* values, real* updates, const real* errors, intp count
) noexcept nogil:
    cdef intp i, last = last_vector(count)
    cdef vec gain = splat(pace.gain), carry = splat(pace.carry)
    for i from 0 <= i < last by LANES:
        changed(change, values + i, updates + i, gain, load(errors + i), carry)
    changed(
        change, values + last, updates + last, gain, keep(load(errors + last), tail_mask(count)),
        carry,
    )


cdef inline inlined update_vectors(
    Change change, const Network* network, const Layer* layer, Pace pace, const real* errors,
    real* updates,
) noexcept nogil:
    """Thresholds and slopes learn like weights whose input is 1."""
    cdef intp at = layer.thresholds_at
    if network.has_thresholds:
        update_vector(
            change, pace, network.parameters + at, updates + at, errors + layer.sums_at, layer.sums
        )
    if layer.activation == PRELU:
        at = layer.slopes_at
        update_vector(
            change, pace, network.parameters + at, updates + at, errors + layer.outputs_at,
            layer.neurons,
        )


cdef inline outlined add(real* target, const real* source, intp at, intp count) noexcept nogil:
    cdef intp i
    for i from at <= i < at + padded(count) by LANES:
        store(target + i, load(target + i) + load(source + i))
