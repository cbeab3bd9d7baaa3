# Back-propagation for one sample: compute, and then the three classic steps.
#
# `trace` holds each layer's sums and outputs, and `errors` its δ at the same offsets.
# `updates` holds ΔW and is laid out like the parameters.

from bpcore.linalg.rank_one cimport WRITE_UPDATES
from bpcore.model.activations cimport activate, differentiate
from bpcore.model.dense cimport back_propagate, weighted_sums
from bpcore.model.losses cimport Objective, evaluate_loss
from bpcore.model.network cimport Layer, Network, block_of, last_layer, signals_in_trace
from bpcore.model.signals cimport Signals
from bpcore.per_sample.updates cimport Rates, add_updates, update_vectors, update_weights
from bpcore.simd.vector cimport first_lane, intp, real, row_sum


# What one sample's outputs should be, and how much that counts.
cdef struct Target:
    const Objective* objective
    const real* values
    const double* weight  # NULL for 1
    real* losses  # room for each output's loss


cdef inline void compute(const Network* network, const real* x, real* trace) noexcept nogil:
    """y = f(W x + thresholds), layer by layer."""
    cdef const Layer* layer
    cdef Signals signals
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        signals = signals_in_trace(layer, trace, trace)
        weighted_sums(network, layer, x, signals.sums)
        activate(&layer.activation, &signals)
        x = signals.outputs


cdef inline real calculate_error(
    const Network* network, const Target* target, real* trace, real* errors
) noexcept nogil:
    """δ = (target − y) f'(y) at the output, and δ = (Wᵀ δ) f'(y) below it."""
    cdef const Layer* layer = last_layer(network)
    cdef Signals signals = signals_in_trace(layer, trace, errors)
    evaluate_loss(
        target.objective, &layer.activation, &signals, target.values, target.weight, target.losses
    )
    while layer > network.layers + network.lowest_learning:
        back_propagate(network, layer, signals.deltas, errors + (layer - 1).outputs_at)
        layer -= 1
        signals = signals_in_trace(layer, trace, errors)
        differentiate(&layer.activation, &signals)
    return first_lane(row_sum(target.losses, last_layer(network).neurons))


cdef inline void calculate_updates(
    const Network* network, Rates rates, const real* x, real* trace, real* errors, real* updates
) noexcept nogil:
    """ΔW = carry ΔW + gain δ xᵀ."""
    cdef const Layer* layer
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        update_weights(WRITE_UPDATES, network, layer, rates, x, errors, updates)
        update_vectors(WRITE_UPDATES, network, layer, rates, errors, updates)
        x = trace + layer.outputs_at


cdef inline void update_network(const Network* network, const real* updates) noexcept nogil:
    """W += ΔW."""
    cdef const Layer* layer
    cdef intp index, number
    for index in range(network.depth):
        layer = &network.layers[index]
        for number in range(1 + layer.vector_count):
            add_updates(block_of(layer, number), network.parameters, updates)
