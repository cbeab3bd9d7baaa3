# The choice among the forms of per-sample learning, which differ only by rounding.

from bpcore.model.network cimport Layer, Network
from bpcore.per_sample.updates cimport Rates
from bpcore.simd.vector cimport L1_VALUES, L2_VALUES, L3_VALUES, intp


cdef enum Form:
    ANY_FORM, PLAIN, ONE_PASS, BLOCKED
    SPARSE  # for the first layer, if the caller gives a reach


cdef enum:
    # Whole tiles. The longer one pays for fetching S from beyond the L2 cache.
    SHORT_BLOCK = 24
    LONG_BLOCK = 48
    # The longest history that is ever worth its corrections.
    MOST_UNSETTLED = 1024


cdef inline intp block_samples(const Network* network) noexcept nogil:
    return LONG_BLOCK if network.size > L2_VALUES else SHORT_BLOCK


cdef inline Form choose_form(
    const Network* network, const Layer* layer, Rates rates, intp unsettled, intp samples,
    Form wanted,
) noexcept nogil:
    """Return the fastest form for a layer, or the wanted one where the layer allows it."""
    if wanted == PLAIN or not layer.weights.learns:
        return PLAIN
    if wanted == ONE_PASS or layer.by_neuron or unsettled == MOST_UNSETTLED or samples < unsettled:
        return ONE_PASS
    if wanted == BLOCKED:
        return BLOCKED
    cdef intp weights = layer.inputs * layer.sums
    cdef intp corrections = (unsettled + block_samples(network) // 2) * (layer.inputs + layer.sums)
    cdef bint carries = rates.carry != 0
    if (1 + carries) * network.size < L1_VALUES or samples < 2 * unsettled + 4:
        return ONE_PASS
    # What a correction's multiply-add costs, against what blocking saves on a weight. The
    # first layer saves every pass over W. The others must still read it twice, and save only
    # ΔW and the writing, which costs nothing until it goes to main memory.
    cdef double cost = 0.6 if carries else 2
    if layer != network.layers:
        if not carries and network.size < L3_VALUES:
            return ONE_PASS
        cost = 1.3 if 2 * network.size > L2_VALUES else 2.5
    return BLOCKED if cost * corrections < weights else ONE_PASS
