# An epoch of batches, or the gradient of a whole data set.
#
# A batch goes a chunk at a time, in two parallel stretches: forward and backward, divided by
# rows; then the gradient and the step, divided by weights. Chunks do not depend on the number
# of threads, so neither does any sum.

from libc.math cimport NAN, isfinite
from libc.stdint cimport int64_t, uint32_t

from bpcore.arena cimport take, take_bytes
from bpcore.call cimport Call, listen, share
from bpcore.dropout cimport dropout_at
from bpcore.gradients cimport Descent, descend
from bpcore.losses cimport Objective, measure
from bpcore.network cimport Layer, Network, Signals, last_layer
from bpcore.optimizers cimport Rule, Step, schedule
from bpcore.passes cimport (
    BACKWARD, DROPOUT, Chunk, Span, backward, forward, locate_inputs, open_chunk, signals_of,
    take_transposed,
)
from bpcore.row_dots cimport dot_rows
from bpcore.rows cimport Matrix
from bpcore.samples cimport Samples, gather_targets, gather_weights, pick
from bpcore.system cimport counter_store
from bpcore.vector cimport (
    L2_VALUES, L3_VALUES, LANES, LINE, first_lane, intp, padded, real, row_sum,
)

cdef enum:
    # A chunk's signals stay in the L2 cache, and each weight that is fetched does enough work.
    MOST_CHUNK_ROWS = 256
    SHORT_CHUNK_ROWS = 64
    LONG_CHUNK_ROWS = 512  # for weights that come from main memory
    # No layer's product takes more multiply-adds than this, so that Ctrl-C is heard.
    MOST_PRODUCT_WORK = 2000000000
    LEAST_CHUNK_ROWS = 32
    # Rows × cache lines of weights that pay for a thread: in a chunk, and in a call.
    CHUNK_WORK_FOR_A_THREAD = 20000
    CALL_WORK_FOR_A_THREAD = 1 << 19


cdef struct Batches:
    Call* call
    const Samples* samples
    const Objective* objective
    Chunk chunk
    Descent descent
    bint learns  # else only the loss is wanted
    real* targets
    real* losses
    double* weights
    real** transposed  # for each thread


# What an epoch reports. The last two are scikit-learn's: sums over the batches, each times
# its rows, of the mean loss and of the L2 penalty.
cdef struct Totals:
    double loss
    int64_t steps
    double mean_losses, penalties


cdef inline intp bounded_rows(const Network* network, intp rows) noexcept nogil:
    cdef intp index, weights
    for index in range(network.depth):
        weights = network.layers[index].rows * network.layers[index].stride
        rows = min(rows, max(MOST_PRODUCT_WORK // weights, LEAST_CHUNK_ROWS))
    return rows


cdef inline intp chunk_rows(const Network* network, intp batch) noexcept nogil:
    """The size of equal chunks that make up a batch."""
    cdef intp most = bounded_rows(
        network, LONG_CHUNK_ROWS if network.size > L3_VALUES // 4 else MOST_CHUNK_ROWS
    )
    cdef intp fitting = max(L2_VALUES // 2 // network.trace_size, SHORT_CHUNK_ROWS)
    if network.size < L2_VALUES // 4:  # the weights are at hand, so make room for the signals
        most = min(most, fitting // SHORT_CHUNK_ROWS * SHORT_CHUNK_ROWS)
    cdef intp chunks = (batch + most - 1) // most
    return (batch + chunks - 1) // chunks


cdef inline intp batch_threads(
    const Network* network, intp batch, intp rows, intp allowed
) noexcept nogil:
    cdef double lines = <double>network.size / LINE
    cdef double by_chunk = lines * chunk_rows(network, batch) / CHUNK_WORK_FOR_A_THREAD
    return <intp>max(1.0, min(<double>allowed, by_chunk, lines * rows / CALL_WORK_FOR_A_THREAD))


cdef inline int open_batches(
    Batches* b, Call* call, const Network* network, const Samples* samples,
    const Objective* objective, intp batch, bint drops,
) except -1 nogil:
    cdef intp i, rows = chunk_rows(network, batch), outputs = last_layer(network).neurons
    b.call, b.samples, b.objective, b.learns = call, samples, objective, True
    open_chunk(&b.chunk, call, network, &samples.inputs, rows, BACKWARD | drops * DROPOUT)
    b.targets = take(&call.arena, rows * outputs)
    b.losses = take(&call.arena, rows * outputs)
    b.weights = <double*>take_bytes(&call.arena, rows * sizeof(double))
    b.transposed = <real**>take_bytes(&call.arena, call.threads * sizeof(real*))
    for i in range(call.threads):
        b.transposed[i] = take_transposed(&b.chunk, 1)
    cdef real* ones = take(&call.arena, rows)
    for i in range(rows):
        ones[i] = 1
    b.descent = Descent(&b.chunk, NULL, False, NULL, ones)
    return 0


cdef inline void propagate_part(void* job, intp part) noexcept nogil:
    cdef Batches* b = <Batches*>job
    cdef const Chunk* chunk = &b.chunk
    cdef const Network* network = chunk.network
    cdef Span span = Span(0, chunk.rows)
    if b.call.threads > 1:
        span.rows = padded((chunk.rows + b.call.threads - 1) // b.call.threads)
        span.first = part * span.rows
        span.rows = min(span.rows, chunk.rows - span.first)
        if span.rows <= 0:
            return
    cdef Signals output = signals_of(chunk, network.depth - 1, span)
    cdef intp at = span.first * output.stride
    cdef Matrix targets = Matrix(b.targets + at, span.rows, output.stride, output.stride)
    if not (
        gather_targets(b.samples, b.objective, chunk.picked + span.first, targets)
        and forward(chunk, span)
    ):
        counter_store(&b.call.abandoned, 1)
        return
    measure(
        b.objective, last_layer(network), network.parameters, &output, targets.values,
        NULL if b.samples.weights == NULL else b.weights + span.first, b.losses + at,
    )
    if b.learns:
        backward(chunk, span, b.transposed[part])


cdef inline void descend_part(void* job, intp part) noexcept nogil:
    cdef Batches* b = <Batches*>job
    descend(&b.descent, part, b.call.threads)


cdef inline double propagate(Batches* b, intp first, intp end, double* weight) noexcept nogil:
    """Take the next chunk before `end` forward and back. Return its loss, or NaN for bad data."""
    cdef Chunk* chunk = &b.chunk
    chunk.rows = min(chunk.capacity, end - first)
    listen(b.call, chunk.rows * chunk.network.size)
    if not pick(b.samples, first, chunk.rows, chunk.picked):
        return NAN
    weight[0] += gather_weights(b.samples, chunk.picked, chunk.rows, b.weights)
    locate_inputs(chunk, b.samples.order, first)
    share(b.call, propagate_part, b)
    if b.call.abandoned:
        return NAN
    return first_lane(row_sum(b.losses, chunk.rows * last_layer(chunk.network).neurons))


cdef inline double sum_errors(
    Call* call, const Network* network, const Samples* samples, const Objective* objective,
    real* summed,
) except? -1 nogil:
    """Return the summed loss, and put minus its gradient in `summed` unless that is NULL."""
    cdef Batches b
    cdef double loss = 0, weight = 0
    cdef intp first = 0
    open_batches(&b, call, network, samples, objective, samples.count, False)
    b.learns, b.descent.summed = summed != NULL, summed
    while first < samples.count:
        loss += propagate(&b, first, samples.count, &weight)
        if not isfinite(loss):
            return NAN
        if b.learns:
            b.descent.continues = first > 0
            share(call, descend_part, &b)
        first += b.chunk.rows
    return loss


cdef inline double squared_weights(const Network* network) noexcept nogil:
    cdef const Layer* layer
    cdef real[LANES] result
    cdef Matrix flat
    cdef double total = 0
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        flat = Matrix(network.parameters + layer.weights_at, 1, layer.rows * layer.stride, 0)
        dot_rows(&flat, flat.values, NULL, result)
        total += result[0]
    return total


cdef inline int learn_batches(
    Call* call, const Network* network, const Samples* samples, const Objective* objective,
    const Rule* rule, real* memory, Totals* totals,
) except -1 nogil:
    """Take a step for each batch. The total loss is NaN for bad data."""
    cdef Batches b
    cdef Step step
    cdef double loss, weight
    cdef intp start, end, first = 0
    open_batches(&b, call, network, samples, objective, rule.batch_size, rule.dropout > 0)
    b.descent.summed = take(&call.arena, network.size)
    step.parameters, step.first, step.second = network.parameters, memory, memory + network.size
    step.epsilon = 0
    while first < samples.count:
        start, end = first, min(first + rule.batch_size, samples.count)
        loss = weight = 0
        b.chunk.dropout = dropout_at(rule.dropout, rule.seed, <uint32_t>(totals.steps + 1))
        while first < end:
            b.chunk.first_in_batch = first - start
            loss += propagate(&b, first, end, &weight)
            if not isfinite(loss):
                totals.loss = NAN
                return 0
            b.descent.continues, b.descent.step = first > start, NULL
            first += b.chunk.rows
            if first == end and weight > 0:
                totals.steps += 1
                schedule(&step, rule, totals.steps, weight)
                b.descent.step = &step
                if rule.scikit_learn:
                    totals.mean_losses += (end - start) / weight * loss
                    totals.penalties += (
                        (end - start) / weight * rule.l2 / 2 * squared_weights(network)
                    )
            share(call, descend_part, &b)
        totals.loss += loss
    return 0
