# Batches in lanes. A pack goes through a chunk of rows at a time, and sums its gradient.

from libc.stdint cimport int64_t

from bpcore.batch.chunk cimport inputs_of
from bpcore.batch.optimizers cimport (
    OptimizerStep, OptimizerSteps, Rule, VectorStep, apply_vector_step, open_steps, prepare_steps,
)
from bpcore.lanes.pack cimport Pack, Rows, Settings, set_lane
from bpcore.lanes.passes cimport (
    LaneLayer, Passes, backward_in_lanes, forward_in_lanes, inputs_of, measure_in_lanes, neurons_in,
    take_rows,
)
from bpcore.lanes.products cimport Factor, LaneProduct, multiply_lanes
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.network cimport THRESHOLDS, Network
from bpcore.simd.vector cimport (
    L1_VALUES, LANES, REAL_TINY, at_least, copy_vectors, intp, load, outlined, real, splat, store,
    vec, where_less,
)

cdef enum:
    # Fewer rows would not pay for reading and writing the gradient.
    SHORTEST_CHUNK = 16
    LONGEST_CHUNK = 64


cdef inline intp lane_chunk_rows(const Network* network) noexcept nogil:
    """As many rows as have their signals stay in the cache."""
    cdef intp values = network.layers[0].inputs + 4 * neurons_in(network)
    cdef intp rows = L1_VALUES // (values * LANES) // SHORTEST_CHUNK * SHORTEST_CHUNK
    return max(<intp>SHORTEST_CHUNK, min(rows, <intp>LONGEST_CHUNK))


cdef inline void set_batch_rates(Pack* pack, const Rule* shared, intp count) noexcept nogil:
    cdef VectorStep* step = &pack.step
    cdef Rule rule = shared[0]
    cdef const Settings* own
    cdef OptimizerStep single
    cdef intp lane
    for lane in range(LANES):
        own = &pack.settings[min(lane, pack.members - 1)]
        rule.rate, rule.momentum, rule.beta2 = own.rate, own.momentum, own.beta2
        rule.weight_decay = own.weight_decay
        single = open_steps(&rule, pack.values, pack.values, 0).with_decay
        set_lane(&step.momentum, lane, single.momentum)
        set_lane(&step.one_minus_momentum, lane, single.one_minus_momentum)
        set_lane(&step.beta2, lane, single.beta2)
        set_lane(&step.one_minus_beta2, lane, single.one_minus_beta2)
        set_lane(&step.shrink, lane, single.shrink)
        set_lane(&step.l2, lane, <real>own.l2)
        set_lane(&pack.rate, lane, <real>own.rate)
        set_lane(&pack.epsilon, lane, <real>own.epsilon)
    step.parameters = pack.values
    step.first, step.second = pack.values + count * LANES, pack.values + 2 * count * LANES


cdef inline void add_product(LaneProduct* product, bint continues) noexcept nogil:
    if not continues:
        product.start = NULL
    multiply_lanes(product)


cdef inline void add_gradient(
    const Passes* p, const Pack* pack, intp rows, bint continues
) noexcept nogil:
    cdef const LaneLayer* each = p.first
    cdef LaneProduct product
    cdef vec one = splat(1)
    cdef Factor deltas, x, ones = Factor(<real*>&one, 0, 0, 0)
    cdef real* sums
    while each <= p.last:
        deltas = Factor(each.signals.deltas, 1, each.neurons, 0)
        x = Factor(inputs_of(p, each, rows).values, 1, each.inputs, 0)
        sums = pack.gradient + each.weights_at
        product = LaneProduct(
            sums, sums, each.inputs, deltas, x, each.neurons, each.inputs, rows, 1
        )
        add_product(&product, continues)
        sums = pack.gradient + each.thresholds_at
        product = LaneProduct(sums, sums, 0, ones, deltas, 1, each.neurons, rows, 1)
        add_product(&product, continues)
        each += 1


cdef inline bint count_step(Pack* pack, const Rule* shared) noexcept nogil:
    """Set the numbers of each member's next step. False if the batch has no weight for some."""
    cdef Rule unit = shared[0]
    cdef OptimizerSteps factors = open_steps(shared, pack.values, pack.values, 0)
    cdef const Settings* own
    cdef int64_t time = -1
    cdef intp lane, stepping = 0
    cdef real[LANES] weights, rates, epsilons
    store(weights, pack.batch_weight)
    store(rates, splat(0))
    store(epsilons, splat(1))
    unit.rate = unit.epsilon = 1
    for lane in range(pack.members):
        if not weights[lane] > 0:
            continue
        own = &pack.settings[lane]
        pack.steps[lane] += 1
        stepping += 1
        # Adam's corrections take longer than a tiny batch, and neighbours mostly share them.
        if pack.steps[lane] != time or own.momentum != unit.momentum or own.beta2 != unit.beta2:
            time, unit.momentum, unit.beta2 = pack.steps[lane], own.momentum, own.beta2
            prepare_steps(&factors, &unit, time, 1, 0)
        rates[lane], epsilons[lane] = factors.with_decay.rate, factors.with_decay.epsilon
    pack.step.scale = splat(-1) / at_least(pack.batch_weight, splat(REAL_TINY))
    pack.step.rate = pack.rate * load(rates)
    pack.step.epsilon = at_least(pack.epsilon * load(epsilons), splat(REAL_TINY))
    return stepping == pack.members


cdef inline outlined move_values(
    const Rule* rule, const VectorStep* step, real* gradient, intp at, intp size
) noexcept nogil:
    cdef Matrix errors = Matrix(gradient + at, 1, size, 0)
    apply_vector_step(rule.optimizer, step, &errors, at, 0)


cdef inline void take_lane_step(
    const Passes* p, Pack* pack, const Rule* rule, real* before
) noexcept nogil:
    """`before` is room for the pack's values."""
    cdef intp at, size = (1 + rule.optimizer.state_arrays) * p.count * LANES
    cdef bint all_step = count_step(pack, rule)
    cdef const LaneLayer* each = p.first
    cdef VectorStep without_decay = pack.step
    without_decay.l2, without_decay.shrink = splat(0), splat(1)
    if not all_step:
        copy_vectors(before, pack.values, size)
    while each <= p.last:
        if each.layer.weights.learns:
            at = each.weights_at
            move_values(rule, &pack.step, pack.gradient, at, each.thresholds_at - at)
        if each.layer.vectors[THRESHOLDS].learns:
            at = each.thresholds_at
            move_values(rule, &without_decay, pack.gradient, at, each.neurons * LANES)
        each += 1
    if not all_step:
        for at from 0 <= at < size by LANES:
            store(pack.values + at, where_less(
                splat(0), pack.batch_weight, load(pack.values + at), load(before + at)
            ))


cdef inline vec weight_of(const Pack* pack, const Rows* block, intp row, intp rows) noexcept nogil:
    cdef vec total = splat(0)
    cdef intp index
    if pack.weights == NULL:
        return splat(rows)
    for index in range(row, row + rows):
        total = total + load(pack.weights + index * block.weights_stride)
    return total


cdef inline outlined learn_batches_in_lanes(
    Passes* p, Pack* pack, const Rows* block, const Rule* rule, intp epoch_rows, real* spare
) noexcept nogil:
    """Take a pack through a block, which may start or end inside a batch. With no rule, only add
    up the loss."""
    cdef intp rows, done, left, row = 0, batch = epoch_rows if rule == NULL else rule.batch_size
    while row < block.count:
        done = (block.first + row) % batch
        left = min(batch - done, epoch_rows - block.first - row)
        rows = min(p.capacity, block.count - row, left)
        take_rows(p, pack, 1, block, row, rows)
        forward_in_lanes(p, pack, 1, rows, False)
        measure_in_lanes(p, pack, 1, block, row, rows)
        if rule != NULL:
            backward_in_lanes(p, pack, 1, rows, False)
            add_gradient(p, pack, rows, done > 0)
            if done == 0:
                pack.batch_weight = splat(0)
            pack.batch_weight = pack.batch_weight + weight_of(pack, block, row, rows)
            if rows == left:
                take_lane_step(p, pack, rule, spare)
        row += rows
