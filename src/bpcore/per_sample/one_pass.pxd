# The one-pass form, for small layers: each weight is read and written once for a sample.
#
# Nothing reads W between one sample's update and the next sample's sums, so
#     W += ΔW(t);  z = W x(t + 1)
# can share a pass over W. The update waits, with its x and δ, until that next sample comes.

from bpcore.linalg.matrix cimport CHAINS
from bpcore.linalg.matvec cimport reduce_lanes
from bpcore.linalg.rank_one cimport WRITE_BOTH, WRITE_WEIGHTS, Writes, apply_update
from bpcore.linalg.vecmat cimport Vecmat, update_and_vecmat
from bpcore.model.network cimport Block, Layer, Network
from bpcore.per_sample.updates cimport Rates, update_vectors, update_weights
from bpcore.simd.vector cimport (
    LANES, READ_AHEAD, add_magnitudes, by_real, empty_sum, first_lane, inlined, intp, last_vector,
    load, madd, masked, outlined, prefetch, real, splat, store, sum_lanes, tail_mask, vec,
)


cdef inline inlined update_and_accumulate(
    Writes writes, int count, const Vecmat* c, intp at, const vec* u, vec v, vec x, vec* sums
) noexcept nogil:
    cdef vec w, carry = splat(c.update.carry)
    cdef int r
    for r in range(count):
        w = apply_update(writes, c.m.values + at, c.update.previous + at, u[r], v, carry)
        sums[r] = madd(w, x, sums[r])
        at += c.m.stride


cdef inline inlined update_and_dot(
    Writes writes, int count, const Vecmat* c, intp first
) noexcept nogil:
    """Update `count` rows of a matrix that is stored by neuron, and dot them with x."""
    cdef vec[CHAINS] sums, u
    cdef const real* v = c.update.v
    cdef const real* x = c.factors
    cdef intp i = 0, row = first * c.m.stride, last = last_vector(c.m.columns)
    cdef vec mask = tail_mask(c.m.columns)
    cdef int r, way, ways = 4 if count == 1 else 2
    for r in range(CHAINS):
        sums[r] = empty_sum()
    for r in range(count):
        u[r] = splat(c.update.gain * c.update.u[first + r])
    while i + ways * LANES <= last:
        for way in range(ways):
            prefetch(x + i + READ_AHEAD)
            update_and_accumulate(
                writes, count, c, row + i, u, load(v + i), load(x + i), sums + way * count
            )
            i += LANES
    for r in range(count, ways * count):
        sums[r % count] += sums[r]
    while i < last:
        update_and_accumulate(writes, count, c, row + i, u, load(v + i), load(x + i), sums)
        i += LANES
    update_and_accumulate(
        writes, count, c, row + i, u, masked(load(v + i), mask), masked(load(x + i), mask), sums
    )
    reduce_lanes(sums, 4 if count == 3 else count, c.m.columns)
    # This may run on into the layer's outputs, which are written next.
    store(c.result + first, sums[0] + load(c.start + first))


cdef inline inlined update_and_dot_all(Writes writes, Vecmat c) noexcept nogil:
    cdef intp first, most = min(4, <int>LANES)
    for first from 0 <= first < c.m.rows by most:
        if c.m.rows - first >= most:
            update_and_dot(writes, most, &c, first)
        elif c.m.rows - first == 1:
            update_and_dot(writes, 1, &c, first)
        elif c.m.rows - first == 2:
            update_and_dot(writes, 2, &c, first)
        else:
            update_and_dot(writes, 3, &c, first)


cdef inline outlined update_and_sum_by_neuron(const Vecmat* c) noexcept nogil:
    if c.update.carry == 0:
        update_and_dot_all(WRITE_WEIGHTS, c[0])
    else:
        update_and_dot_all(WRITE_BOTH, c[0])


cdef inline outlined update_and_sum_by_input(const Vecmat* c) noexcept nogil:
    if c.update.carry == 0:
        update_and_vecmat(WRITE_WEIGHTS, c)
    else:
        update_and_vecmat(WRITE_BOTH, c)


cdef inline inlined update_and_sum(const Layer* layer, const Vecmat* c) noexcept nogil:
    """Apply the earlier sample's update to a layer, and take this sample's sums."""
    if layer.by_neuron:
        update_and_sum_by_neuron(c)
    else:
        update_and_sum_by_input(c)


cdef inline outlined update_now(
    const Network* network, const Layer* layer, Rates rates, const real* x, const real* errors,
    real* updates,
) noexcept nogil:
    """Apply the last sample's update, which has no later sums to share its pass."""
    update_weights(WRITE_BOTH, network, layer, rates, x, errors, updates)


cdef inline bint update_if_safe(
    const Network* network, Rates rates, const real* x, const real* trace, const real* errors,
    real* updates,
) noexcept nogil:
    """Apply one sample's whole update, unless it might leave the finite numbers."""
    cdef vec magnitude = add_magnitudes(splat(0), x, network.layers[0].inputs)
    cdef const Layer* layer
    cdef const Block* block
    cdef intp index, vector
    for index in range(network.depth):
        layer = &network.layers[index]
        magnitude = add_magnitudes(magnitude, trace + layer.outputs_at, layer.neurons)
        for vector in range(layer.vector_count):  # the thresholds' errors are δ
            block = &layer.vectors[vector]
            if index >= network.lowest_learning:
                magnitude = add_magnitudes(magnitude, errors + block.errors_at, block.size)
    # The square of this is under half an ulp of the largest real, so no sum can overflow.
    if not first_lane(sum_lanes(magnitude)) < by_real(1e14, 1e140):
        return False
    for index in range(network.depth):
        layer = &network.layers[index]
        update_now(network, layer, rates, x, errors, updates)
        update_vectors(WRITE_BOTH, network, layer, rates, errors, updates)
        x = trace + layer.outputs_at
    return True
