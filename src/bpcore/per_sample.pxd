# An epoch of per-sample learning, with each layer in the form that suits it.

from libc.math cimport NAN, isfinite

from bpcore.activations cimport activate, differentiate
from bpcore.arena cimport Arena, take, take_bytes
from bpcore.blocked cimport (
    History, blocked_pass_back, blocked_sums, close_history, fading, look_ahead, open_history,
    remember, settling_age,
)
from bpcore.call cimport Call, listen
from bpcore.losses cimport Objective
from bpcore.network cimport PRELU, Layer, Network, Signals, last_layer, traced
from bpcore.one_pass cimport update_and_sum, update_now
from bpcore.rows cimport BOTH, Combination, Matrix
from bpcore.samples cimport Samples, gather_targets, gather_weights, pick
from bpcore.source cimport gather, view_in_place
from bpcore.steps cimport (
    Lesson, Pace, calculate_error, calculate_updates, compute, output_deltas, pass_back,
    update_network, update_of, update_vectors, weighted_sums, weights_in,
)
from bpcore.vector cimport (
    L1_VALUES, L2_VALUES, L3_VALUES, first_lane, intp, padded, real, row_sum, scale_row,
)


cdef enum Form:
    AUTO, PLAIN, ONE_PASS, BLOCKED


cdef enum:
    # Whole tiles. The longer one pays for fetching S from beyond the L2 cache.
    SHORT_BLOCK = 24
    LONG_BLOCK = 48
    # The longest history that is ever worth its corrections.
    MOST_UNSETTLED = 1024
    # Rows that are read at a time when no layer looks ahead.
    MOST_ROWS = 64


# One layer's part in a sample, worked out beforehand: in a small network, finding the
# addresses anew would take longer than the arithmetic.
cdef struct Stage:
    const Layer* layer
    History* history  # NULL unless the layer is blocked
    Combination sums  # with the earlier sample's update
    Signals signals


cdef struct Epoch:
    const Network* network
    Pace pace
    real* updates
    real* errors
    # Samples take turns with two traces, since a waiting update needs the earlier one.
    Stage* stages
    Stage* earlier_stages
    const real* earlier_x  # NULL before the first sample


cdef inline intp choose_block(
    const Network* network, const Layer* layer, Pace pace, intp unsettled, intp samples, Form form
) noexcept nogil:
    """Return the layer's block size if it should be blocked, and 0 for one pass."""
    if layer.by_neuron or unsettled == MOST_UNSETTLED or samples < unsettled or form == ONE_PASS:
        return 0
    cdef intp weights = layer.inputs * layer.sums
    cdef intp block = LONG_BLOCK if network.size > L2_VALUES else SHORT_BLOCK
    cdef intp corrections = (unsettled + block // 2) * (layer.inputs + layer.sums)
    cdef bint carries = pace.carry != 0
    if form == BLOCKED:
        return block
    if (1 + carries) * network.size < L1_VALUES or samples < 2 * unsettled + 4:
        return 0
    # What a correction's multiply-add costs, against what blocking saves on a weight. The
    # first layer saves every pass over W. The others must still read it twice, and save only
    # ΔW and the writing, which costs nothing until it goes to main memory.
    cdef double cost = 0.6 if carries else 2
    if layer != network.layers:
        if not carries and network.size < L3_VALUES:
            return 0
        cost = 1.3 if 2 * network.size > L2_VALUES else 2.5
    return block if cost * corrections < weights else 0


cdef inline void learn_fast(
    Epoch* epoch, const real* x, const Lesson* lesson, bint is_last
) noexcept nogil:
    """The four steps, with each layer's products and update in that layer's form."""
    cdef const Network* network = epoch.network
    cdef Stage* first = epoch.stages
    cdef Stage* last = first + network.depth - 1
    cdef Stage* stage = first
    cdef Stage* below
    first.sums.factors = x
    if first.layer.by_neuron:
        first.sums.update.v = epoch.earlier_x
    else:
        first.sums.update.u = epoch.earlier_x
    while stage <= last:
        if stage.history != NULL:
            blocked_sums(stage.history, stage.sums.factors, stage.signals.sums)
        elif epoch.earlier_x == NULL:
            weighted_sums(network, stage.layer, stage.sums.factors, stage.signals.sums)
        else:
            update_and_sum(stage.layer, &stage.sums)
        activate(stage.layer, network.parameters, &stage.signals)
        stage += 1

    output_deltas(network, lesson, &last.signals)
    while stage > first:
        stage -= 1
        if stage > first:
            below = stage - 1
            if stage.history != NULL:
                blocked_pass_back(stage.history, stage.signals.deltas, below.signals.errors)
            else:
                pass_back(network, stage.layer, stage.signals.deltas, below.signals.errors)
            differentiate(below.layer, network.parameters, &below.signals)
        update_vectors(BOTH, network, stage.layer, epoch.pace, epoch.errors, epoch.updates)
        if stage.history != NULL:
            remember(stage.history, stage.sums.factors, stage.signals.deltas)
        elif is_last:
            update_now(
                network, stage.layer, epoch.pace, stage.sums.factors, epoch.errors, epoch.updates
            )
    epoch.earlier_x = x
    epoch.stages, epoch.earlier_stages = epoch.earlier_stages, first


cdef inline void learn_plainly(Epoch* epoch, const real* x, const Lesson* lesson) noexcept nogil:
    cdef real* trace = epoch.stages.signals.sums - epoch.stages.layer.sums_at
    compute(epoch.network, x, trace)
    calculate_error(epoch.network, lesson, trace, epoch.errors)
    calculate_updates(epoch.network, epoch.pace, x, trace, epoch.errors, epoch.updates)
    update_network(epoch.network, epoch.updates)


cdef inline void publish_errors(
    const Network* network, const real* scratch, real* errors
) noexcept nogil:
    """Copy what users may read of `scratch`, without what its padding has picked up."""
    cdef const Layer* layer
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        scale_row(errors + layer.sums_at, scratch + layer.sums_at, 1, layer.sums)
        if layer.activation == PRELU:
            scale_row(errors + layer.outputs_at, scratch + layer.outputs_at, 1, layer.neurons)


cdef inline Stage* take_stages(
    Arena* arena, const Epoch* epoch, real* trace, const real* earlier_trace
) except NULL nogil:
    cdef const Network* network = epoch.network
    cdef Stage* stages = <Stage*>take_bytes(arena, network.depth * sizeof(Stage))
    cdef const Layer* layer
    cdef intp index, x_at = 0  # the first layer's inputs are set for each sample
    for index in range(network.depth):
        layer = stages[index].layer = &network.layers[index]
        stages[index].signals = traced(layer, trace, epoch.errors)
        stages[index].sums = Combination(
            weights_in(layer, network.parameters),
            update_of(layer, epoch.pace, earlier_trace + x_at, epoch.errors, epoch.updates),
            trace + x_at, network.parameters + layer.thresholds_at, trace + layer.sums_at,
        )
        x_at = layer.outputs_at
    return stages


cdef inline int open_epoch(
    Epoch* epoch, Arena* arena, const Network* network, Pace pace, real* updates, intp samples,
    Form form,
) except -1 nogil:
    cdef intp index, block, unsettled = settling_age(pace.carry, min(samples + 1, MOST_UNSETTLED))
    cdef real* trace = take(arena, network.trace_size)
    cdef real* other_trace = take(arena, network.trace_size)
    cdef History* history
    epoch.network, epoch.pace, epoch.updates, epoch.earlier_x = network, pace, updates, NULL
    epoch.errors = take(arena, network.trace_size)
    epoch.stages = take_stages(arena, epoch, trace, other_trace)
    epoch.earlier_stages = take_stages(arena, epoch, other_trace, trace)
    for index in range(0 if form == PLAIN else network.depth):
        block = choose_block(network, &network.layers[index], pace, unsettled, samples, form)
        if block:
            history = <History*>take_bytes(arena, sizeof(History))
            open_history(
                history, arena, network, &network.layers[index], pace, updates, unsettled, block
            )
            epoch.stages[index].history = epoch.earlier_stages[index].history = history
    return 0


cdef inline double learn_rows(
    Call* call, const Network* network, const Samples* samples, const Objective* objective,
    Pace pace, real* errors, real* updates, Form form,
) except? -1 nogil:
    """Return the summed loss, or NaN for bad data."""
    cdef Epoch epoch
    open_epoch(&epoch, &call.arena, network, pace, updates, samples.count, form)
    cdef History* ahead = epoch.stages.history
    cdef intp width = network.layers[0].inputs, outputs = last_layer(network).neurons
    cdef intp most = max(1, min(samples.count, MOST_ROWS, L1_VALUES // 4 // (width + outputs)))
    if ahead != NULL:
        most = ahead.capacity - ahead.unsettled
    cdef intp[MOST_ROWS] picked
    cdef double[MOST_ROWS] weights
    cdef real* staged = take(&call.arena, most * padded(width))
    cdef real* waiting_x = take(&call.arena, width)
    cdef real* targets = take(&call.arena, most * outputs)
    cdef real* losses = take(&call.arena, most * outputs)
    cdef Lesson lesson = Lesson(objective, NULL, NULL, NULL)
    cdef Matrix block
    cdef intp row, count, index, first = 0
    cdef double total = 0
    while first < samples.count and isfinite(total):
        count = min(most, samples.count - first)
        if ahead != NULL and fading(ahead):
            count = min(count, fading(ahead))
        if not pick(samples, first, count, picked):
            return NAN
        if not gather_targets(samples, objective, picked, Matrix(targets, count, outputs, outputs)):
            return NAN
        gather_weights(samples, picked, count, weights)
        block = Matrix(staged, count, width, padded(width))
        if not view_in_place(&samples.inputs, samples.order, first, &block):
            gather(&samples.inputs, picked, block)
        if ahead != NULL and not fading(ahead):
            look_ahead(ahead, &block)
        for row in range(count):
            lesson.target, lesson.losses = targets + row * outputs, losses + row * outputs
            lesson.weight = NULL if samples.weights == NULL else &weights[row]
            if form == PLAIN:
                learn_plainly(&epoch, block.values + row * block.stride, &lesson)
            else:
                learn_fast(
                    &epoch, block.values + row * block.stride, &lesson,
                    first + row + 1 == samples.count,
                )
            listen(call, network.size)
            if call.abandoned:
                return NAN
        if epoch.earlier_x != NULL and block.values == staged:  # about to be overwritten
            scale_row(waiting_x, epoch.earlier_x, 1, width)
            epoch.earlier_x = waiting_x
        total += first_lane(row_sum(losses, count * outputs))
        first += count
    if not isfinite(total):
        return NAN
    for index in range(network.depth):
        if epoch.stages[index].history != NULL:
            close_history(epoch.stages[index].history)
    publish_errors(network, epoch.errors, errors)
    return total
