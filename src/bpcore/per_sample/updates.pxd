# One layer's update from one sample, which the plain steps and the faster forms share.

from bpcore.linalg.rank_one cimport RankOneUpdate, Writes, apply_update, rank_one_update
from bpcore.model.network cimport Block, Layer, Network, weights_in
from bpcore.simd.vector cimport (
    LANES, inlined, intp, last_vector, load, masked, outlined, real, splat, store, tail_mask, vec,
)


# ΔW = carry ΔW + gain δ xᵀ, where carry = rate × momentum and gain = rate × (1 − momentum).
cdef struct Rates:
    real carry, gain


cdef inline RankOneUpdate update_of(
    const Layer* layer, Rates rates, const real* x, const real* errors, real* updates
) noexcept nogil:
    cdef const real* deltas = errors + layer.sums_at
    cdef RankOneUpdate update = RankOneUpdate(
        updates + layer.weights.at, x, deltas, rates.carry, rates.gain
    )
    if layer.by_neuron:
        update.u, update.v = deltas, x
    return update


cdef inline inlined update_weights(
    Writes writes, const Network* network, const Layer* layer, Rates rates, const real* x,
    const real* errors, real* updates,
) noexcept nogil:
    cdef RankOneUpdate update = update_of(layer, rates, x, errors, updates)
    if layer.weights.learns:
        rank_one_update(writes, weights_in(layer, network.parameters), &update)


cdef inline inlined update_vector(
    Writes writes, Rates rates, real* values, real* updates, const real* errors, intp count
) noexcept nogil:
    cdef intp i, last = last_vector(count)
    cdef vec gain = splat(rates.gain), carry = splat(rates.carry)
    for i from 0 <= i < last by LANES:
        apply_update(writes, values + i, updates + i, gain, load(errors + i), carry)
    apply_update(
        writes, values + last, updates + last, gain, masked(load(errors + last), tail_mask(count)),
        carry,
    )


cdef inline inlined update_vectors(
    Writes writes, const Network* network, const Layer* layer, Rates rates, const real* errors,
    real* updates,
) noexcept nogil:
    cdef const Block* block
    cdef intp vector
    for vector in range(layer.vector_count):
        block = &layer.vectors[vector]
        if block.learns:
            update_vector(
                writes, rates, network.parameters + block.at, updates + block.at,
                errors + block.errors_at, block.size,
            )


cdef inline outlined add_updates(
    const Block* block, real* parameters, const real* updates
) noexcept nogil:
    cdef intp i, end = block.at + block.size
    if block.learns:
        for i from block.at <= i < end by LANES:
            store(parameters + i, load(parameters + i) + load(updates + i))
