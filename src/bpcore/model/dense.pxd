# A layer's two products with one sample, whichever way its matrix is stored.

from bpcore.linalg.matrix cimport Matrix
from bpcore.linalg.matvec cimport matvec
from bpcore.linalg.vecmat cimport vecmat
from bpcore.model.network cimport Layer, Network, thresholds_in, weights_in
from bpcore.simd.vector cimport inlined, real


cdef inline inlined weighted_sums(
    const Network* network, const Layer* layer, const real* x, real* sums
) noexcept nogil:
    """sums = W x + thresholds."""
    cdef Matrix weights = weights_in(layer, network.parameters)
    if layer.by_neuron:
        matvec(&weights, x, thresholds_in(layer, network.parameters), sums)
    else:
        vecmat(&weights, x, thresholds_in(layer, network.parameters), sums)


cdef inline inlined back_propagate(
    const Network* network, const Layer* layer, const real* deltas, real* input_errors
) noexcept nogil:
    """input_errors = Wᵀ δ."""
    cdef Matrix weights = weights_in(layer, network.parameters)
    if layer.by_neuron:
        vecmat(&weights, deltas, NULL, input_errors)
    else:
        matvec(&weights, deltas, NULL, input_errors)
