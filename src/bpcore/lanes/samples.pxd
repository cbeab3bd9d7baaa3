# Per-sample learning in lanes. Each sample waits for the one before, so a band of several packs
# takes each step together, and their waits overlap.

from bpcore.batch.chunk cimport inputs_of
from bpcore.lanes.pack cimport Pack, Rows, set_lane
from bpcore.lanes.passes cimport (
    LaneLayer, Passes, backward_in_lanes, forward_in_lanes, inputs_of, measure_in_lanes, neurons_in,
    take_rows,
)
from bpcore.lanes.products cimport Factor
from bpcore.linalg.rank_one cimport WRITE_UPDATES, WRITE_WEIGHTS, apply_update
from bpcore.model.network cimport THRESHOLDS, Network, public_size
from bpcore.per_sample.updates cimport Rates
from bpcore.simd.vector cimport (
    L1_VALUES, LANES, inlined, intp, load, madd, outlined, real, splat, store, vec, where_less,
)

cdef enum:
    WIDEST_BAND = 8


cdef inline intp band_width(const Network* network, bint carries) noexcept nogil:
    """As many packs as stay in the cache."""
    cdef intp values = (1 + carries) * public_size(network) + 2 * neurons_in(network)
    return max(1, min(<intp>WIDEST_BAND, L1_VALUES // (values * LANES)))


cdef inline void set_sample_rates(Pack* pack, const Rates* rates) noexcept nogil:
    cdef intp lane
    for lane in range(pack.members):
        set_lane(&pack.carry, lane, rates[lane].carry)
        set_lane(&pack.gain, lane, rates[lane].gain)


cdef inline inlined update_value(
    bint remembers, real* value, intp updates_at, vec u, vec v, vec carry, vec counts
) noexcept nogil:
    if remembers:
        apply_update(WRITE_UPDATES, value, value + updates_at, u, v, carry)
        store(value, madd(load(value + updates_at), counts, load(value)))
    else:
        apply_update(WRITE_WEIGHTS, value, value, u, v, carry)


cdef inline inlined update_layer(
    bint remembers, const Passes* p, const LaneLayer* layer, const Pack* packs, intp count,
    intp sample_at,
) noexcept nogil:
    """ΔW = carry ΔW + gain δ xᵀ, and W += ΔW. Where the sample has no weight, both stay."""
    cdef LaneLayer each = layer[0]  # a copy, which the stores cannot change
    cdef Factor inputs = inputs_of(p, layer, 1)
    cdef intp pack, at, i, height = each.neurons * LANES, updates_at = p.count * LANES
    cdef intp width = each.inputs * LANES if each.layer.weights.learns else 0
    cdef bint moves_thresholds = each.layer.vectors[THRESHOLDS].learns
    cdef vec zero = splat(0), one = splat(1), weight = one, gain, carry, counts, delta
    cdef const real* x = inputs.values
    cdef const real* deltas = each.signals.deltas
    cdef real* weights
    cdef real* thresholds
    cdef real* kept
    for pack in range(count):
        if remembers and packs.weights != NULL:
            weight = load(packs[pack].weights + sample_at)
        gain, carry = packs[pack].gain, where_less(zero, weight, packs[pack].carry, one)
        counts, kept = where_less(zero, weight, one, zero), packs[pack].values + each.deltas_at
        weights = packs[pack].values + each.weights_at
        thresholds = packs[pack].values + each.thresholds_at
        for at from 0 <= at < height by LANES:
            delta = load(deltas + at)
            if remembers:
                store(kept + at, where_less(zero, weight, delta, load(kept + at)))
            if moves_thresholds:
                update_value(remembers, thresholds + at, updates_at, gain, delta, carry, counts)
            delta = gain * delta
            for i from 0 <= i < width by LANES:
                update_value(remembers, weights + i, updates_at, delta, load(x + i), carry, counts)
            weights += width
        x += inputs.pack_stride * LANES
        deltas += height


cdef inline outlined learn_samples_in_lanes(
    Passes* p, Pack* packs, intp count, const Rows* block, intp first_remembered
) noexcept nogil:
    """Take a band through a block. Samples before `first_remembered` leave no ΔW or δ behind."""
    cdef const LaneLayer* each
    cdef intp row
    for row in range(block.count):
        take_rows(p, packs, count, block, row, 1)
        forward_in_lanes(p, packs, count, 1, True)
        measure_in_lanes(p, packs, count, block, row, 1)
        backward_in_lanes(p, packs, count, 1, True)
        each = p.first
        while each <= p.last:
            if block.first + row < first_remembered:
                update_layer(False, p, each, packs, count, 0)
            else:
                update_layer(True, p, each, packs, count, row * block.weights_stride)
            each += 1
