# An epoch of per-sample learning, with each layer in the form that suits it.

from libc.math cimport NAN, isfinite

from bpcore.arena cimport take, take_bytes
from bpcore.blocked cimport (
    History, blocked_pass_back, blocked_sums, close_history, fading, look_ahead, open_history,
    remember, settling_age,
)
from bpcore.call cimport Call, listen
from bpcore.losses cimport Objective
from bpcore.network cimport PRELU, Layer, Network, last_layer
from bpcore.one_pass cimport update_and_sum, update_now
from bpcore.rows cimport BOTH, Matrix
from bpcore.source cimport Samples, gather, gather_targets, gather_weights, pick, view_in_place
from bpcore.steps cimport (
    Lesson, Pace, calculate_error, calculate_updates, compute, deltas_from_errors, output_deltas,
    outputs_from_sums, pass_back, update_network, update_vectors, weighted_sums,
)
from bpcore.vector cimport L1_VALUES, L2_VALUES, L3_VALUES, intp, padded, real, scale_row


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


cdef struct Epoch:
    const Network* network
    Pace pace
    real* updates
    real* errors
    real* trace
    History** histories  # NULL for a layer that is not blocked
    # The sample whose update is waiting.
    const real* earlier_x
    real* earlier_trace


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


cdef inline real learn_fast(
    Epoch* epoch, const real* x, const Lesson* lesson, bint is_last
) noexcept nogil:
    """The four steps, with each layer's products and update in that layer's form."""
    cdef const Network* network = epoch.network
    cdef const Layer* layer
    cdef real* trace = epoch.trace
    cdef real* errors = epoch.errors
    cdef const real* inputs = x
    cdef const real* earlier = epoch.earlier_x
    cdef History* history
    cdef intp index
    for index in range(network.depth):
        layer, history = &network.layers[index], epoch.histories[index]
        if history != NULL:
            blocked_sums(history, inputs, trace + layer.sums_at)
        elif epoch.earlier_x == NULL:
            weighted_sums(network, layer, inputs, trace + layer.sums_at)
        else:
            update_and_sum(
                network, layer, epoch.pace, earlier, errors, epoch.updates, inputs,
                trace + layer.sums_at,
            )
        inputs = outputs_from_sums(network, layer, trace)
        earlier = epoch.earlier_trace + layer.outputs_at

    cdef real loss = output_deltas(network, lesson, trace, errors)
    for index in range(network.depth - 1, -1, -1):
        layer, history = &network.layers[index], epoch.histories[index]
        inputs = x
        if index > 0:
            inputs = trace + (layer - 1).outputs_at
            if history != NULL:
                blocked_pass_back(history, errors + layer.sums_at, errors + (layer - 1).outputs_at)
            else:
                pass_back(network, layer, errors + layer.sums_at, errors + (layer - 1).outputs_at)
            deltas_from_errors(network, layer - 1, trace, errors)
        update_vectors(BOTH, network, layer, epoch.pace, errors, epoch.updates)
        if history != NULL:
            remember(history, inputs, errors + layer.sums_at)
        elif is_last:
            update_now(network, layer, epoch.pace, inputs, errors, epoch.updates)

    epoch.earlier_x = x
    epoch.trace, epoch.earlier_trace = epoch.earlier_trace, trace
    return loss


cdef inline real learn_plainly(Epoch* epoch, const real* x, const Lesson* lesson) noexcept nogil:
    compute(epoch.network, x, epoch.trace)
    cdef real loss = calculate_error(epoch.network, lesson, epoch.trace, epoch.errors)
    calculate_updates(epoch.network, epoch.pace, x, epoch.trace, epoch.errors, epoch.updates)
    update_network(epoch.network, epoch.updates)
    return loss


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


cdef inline int open_epoch(
    Epoch* epoch, Call* call, const Network* network, Pace pace, real* updates, intp samples,
    Form form,
) except -1 nogil:
    cdef intp index, block, unsettled = settling_age(pace.carry, min(samples + 1, MOST_UNSETTLED))
    epoch.network, epoch.pace, epoch.updates, epoch.earlier_x = network, pace, updates, NULL
    epoch.errors = take(&call.arena, network.trace_size)
    epoch.trace = take(&call.arena, network.trace_size)
    epoch.earlier_trace = take(&call.arena, network.trace_size)
    epoch.histories = <History**>take_bytes(&call.arena, network.depth * sizeof(History*))
    for index in range(0 if form == PLAIN else network.depth):
        block = choose_block(network, &network.layers[index], pace, unsettled, samples, form)
        if block:
            epoch.histories[index] = <History*>take_bytes(&call.arena, sizeof(History))
            open_history(
                epoch.histories[index], &call.arena, network, &network.layers[index], pace,
                updates, unsettled, block,
            )
    return 0


cdef inline double learn_rows(
    Call* call, const Network* network, const Samples* samples, const Objective* objective,
    Pace pace, real* errors, real* updates, Form form,
) except? -1 nogil:
    """Return the summed loss, or NaN for bad data."""
    cdef Epoch epoch
    open_epoch(&epoch, call, network, pace, updates, samples.count, form)
    cdef History* ahead = epoch.histories[0]
    cdef intp width = network.layers[0].inputs, outputs = last_layer(network).neurons
    cdef intp most = max(1, min(samples.count, MOST_ROWS, L1_VALUES // 4 // (width + outputs)))
    if ahead != NULL:
        most = ahead.capacity - ahead.unsettled
    cdef intp[MOST_ROWS] picked
    cdef double[MOST_ROWS] weights
    cdef real* staged = take(&call.arena, most * padded(width))
    cdef real* waiting_x = take(&call.arena, width)
    cdef real* targets = take(&call.arena, most * outputs)
    cdef Lesson lesson = Lesson(objective, NULL, NULL, take(&call.arena, outputs))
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
            lesson.target = targets + row * outputs
            lesson.weight = NULL if samples.weights == NULL else &weights[row]
            if form == PLAIN:
                total += learn_plainly(&epoch, block.values + row * block.stride, &lesson)
            else:
                total += learn_fast(
                    &epoch, block.values + row * block.stride, &lesson,
                    first + row + 1 == samples.count,
                )
            listen(call, network.size)
            if call.abandoned:
                return NAN
        if epoch.earlier_x != NULL and block.values == staged:  # about to be overwritten
            scale_row(waiting_x, epoch.earlier_x, 1, width)
            epoch.earlier_x = waiting_x
        first += count
    if not isfinite(total):
        return NAN
    for index in range(network.depth):
        if epoch.histories[index] != NULL:
            close_history(epoch.histories[index])
    publish_errors(network, epoch.errors, errors)
    return total
