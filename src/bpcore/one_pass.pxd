# Small layers: each weight is read and written once for a sample.
#
# Nothing reads W between one sample's update and the next sample's sums, so
#     W += ΔW(t);  z = W x(t + 1)
# can share a pass over W. The update waits, with its x and δ, until that next sample comes.

from bpcore.network cimport PRELU, Layer, Network
from bpcore.rows cimport BOTH, WEIGHTS, Update, combine_changed
from bpcore.steps cimport Pace, update_vectors, update_weights, weights_in
from bpcore.vector cimport (
    add_magnitudes, by_real, first_lane, intp, outlined, real, splat, sum_lanes, vec,
)


cdef inline outlined update_and_sum(
    const Network* network, const Layer* layer, Pace pace, const real* earlier_x,
    const real* errors, real* updates, const real* x, real* sums,
) noexcept nogil:
    """Apply the earlier sample's update to a layer stored by input, and take x's sums."""
    cdef Update update = Update(
        updates + layer.weights_at, earlier_x, errors + layer.sums_at, pace.carry, pace.gain
    )
    cdef const real* thresholds = network.parameters + layer.thresholds_at
    if pace.carry == 0:
        combine_changed(
            WEIGHTS, weights_in(layer, network.parameters), &update, x, thresholds, sums
        )
    else:
        combine_changed(BOTH, weights_in(layer, network.parameters), &update, x, thresholds, sums)


cdef inline outlined update_now(
    const Network* network, const Layer* layer, Pace pace, const real* x, const real* errors,
    real* updates, bint is_last,
) noexcept nogil:
    """Apply an update with no sums to share the pass. After the last one, users can see ΔW."""
    if pace.carry == 0 and not is_last:
        update_weights(WEIGHTS, network, layer, pace, x, errors, updates)
    else:
        update_weights(BOTH, network, layer, pace, x, errors, updates)


cdef inline bint update_if_safe(
    const Network* network, Pace pace, const real* x, const real* trace, const real* errors,
    real* updates,
) noexcept nogil:
    """Apply one sample's whole update, unless it might leave the finite numbers."""
    cdef vec magnitude = add_magnitudes(splat(0), x, network.layers[0].inputs)
    cdef const Layer* layer
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        magnitude = add_magnitudes(magnitude, trace + layer.outputs_at, layer.neurons)
        magnitude = add_magnitudes(magnitude, errors + layer.sums_at, layer.sums)
        if layer.activation == PRELU:
            magnitude = add_magnitudes(magnitude, errors + layer.outputs_at, layer.neurons)
    # The square of this is under half an ulp of the largest real, so no sum can overflow.
    if not first_lane(sum_lanes(magnitude)) < by_real(1e14, 1e140):
        return False
    for index in range(network.depth):
        layer = &network.layers[index]
        update_now(network, layer, pace, x, errors, updates, True)
        update_vectors(BOTH, network, layer, pace, errors, updates)
        x = trace + layer.outputs_at
    return True
