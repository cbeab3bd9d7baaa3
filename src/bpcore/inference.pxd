# Computing a matrix of rows, and the derivatives of the outputs.

from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memset

from bpcore.activations cimport differentiate
from bpcore.arena cimport take, take_bytes
from bpcore.batches cimport bounded_rows, chunk_rows
from bpcore.call cimport Call, is_abandoned, listen, share
from bpcore.losses cimport Objective
from bpcore.network cimport PRELU, Layer, Network, Signals, last_layer, public_size
from bpcore.passes cimport (
    BACKWARD, DENSE_INPUTS, Chunk, Span, backward, forward, inputs_of, locate_inputs, open_chunk,
    pass_rows_back, signals_of, take_transposed,
)
from bpcore.rows cimport Matrix
from bpcore.source cimport (
    Samples, Scaling, Source, gather_targets, gather_weights, pick, write_outputs,
)
from bpcore.system cimport counter_add, counter_store
from bpcore.vector cimport L2_VALUES, LINE, all_finite, intp, real

cdef enum:
    # Whole tiles of every height. Short chunks keep a small network's signals in the L1 cache.
    SHORT_CHUNK = 48
    LONG_CHUNK = 240
    SMALL_NETWORK = L2_VALUES // 3
    # Rows × cache lines of weights that pay for starting a thread.
    WORK_FOR_A_THREAD = 1 << 21


cdef struct Inference:
    Chunk* chunks  # for each thread
    const Scaling* scaling
    real* outputs
    int64_t next_row, suspect


cdef inline intp inference_rows(const Network* network, intp rows) noexcept nogil:
    return min(rows, SHORT_CHUNK if network.size < SMALL_NETWORK else bounded_rows(network, LONG_CHUNK))


cdef inline intp inference_threads(const Network* network, intp rows, intp allowed) noexcept nogil:
    cdef double useful = <double>network.size / LINE * rows / WORK_FOR_A_THREAD
    cdef intp chunks = (rows - 1) // inference_rows(network, rows) + 1
    return <intp>max(1.0, min(<double>min(allowed, chunks), useful))


cdef inline bint forward_from(Chunk* chunk, intp first) noexcept nogil:
    """Compute the chunk of the source's rows that starts at `first`."""
    cdef intp row
    chunk.rows = min(chunk.capacity, chunk.source.rows - first)
    for row in range(chunk.rows):
        chunk.picked[row] = first + row
    locate_inputs(chunk, NULL, first)
    return forward(chunk, Span(0, chunk.rows))


cdef inline void compute_part(void* job, intp part) noexcept nogil:
    cdef Inference* inference = <Inference*>job
    cdef Chunk* chunk = &inference.chunks[part]
    cdef const Signals* last = &chunk.signals[chunk.network.depth - 1]
    cdef intp first = counter_add(&inference.next_row, chunk.capacity)
    while first < chunk.source.rows and not is_abandoned(chunk.call, 0):
        if part == 0:
            listen(chunk.call, chunk.capacity * chunk.network.size)
        if not forward_from(chunk, first):
            counter_store(&inference.suspect, 1)
        write_outputs(
            inference.scaling, last.outputs, chunk.rows, last.stride,
            inference.outputs + first * last.stride,
        )
        first = counter_add(&inference.next_row, chunk.capacity)


cdef inline bint compute_rows(
    Call* call, const Network* network, const Source* source, const Scaling* scaling, real* outputs
) except -1 nogil:
    """Fill `outputs`; False if an input may not be finite."""
    cdef intp part, rows = inference_rows(network, source.rows)
    cdef Inference inference = Inference(NULL, scaling, outputs, 0, 0)
    inference.chunks = <Chunk*>take_bytes(&call.arena, call.threads * sizeof(Chunk))
    for part in range(call.threads):
        open_chunk(&inference.chunks[part], call, network, source, rows, 0)
    share(call, compute_part, &inference)
    return not inference.suspect


cdef inline void differentiate_output(
    const Chunk* chunk, intp output, real* transposed
) noexcept nogil:
    """Make each layer's δ the derivative of one output by its sums."""
    cdef const Network* network = chunk.network
    cdef Span span = Span(0, chunk.rows)
    cdef Signals last = signals_of(chunk, network.depth - 1, span)
    cdef intp row
    memset(last.errors, 0, chunk.rows * last.stride * sizeof(real))
    for row in range(chunk.rows):
        last.errors[row * last.stride + output] = 1
    differentiate(last_layer(network), network.parameters, &last)
    backward(chunk, span, transposed)


cdef inline int input_jacobians(
    Call* call, const Network* network, const Source* source, real* jacobians
) except -1 nogil:
    cdef intp output, outputs = last_layer(network).neurons, width = source.columns, first = 0
    cdef Chunk chunk
    open_chunk(&chunk, call, network, source, chunk_rows(network, source.rows), BACKWARD)
    cdef real* transposed = take_transposed(&chunk, 0)
    cdef Matrix target
    while first < source.rows:
        forward_from(&chunk, first)
        for output in range(outputs):
            differentiate_output(&chunk, output, transposed)
            target = Matrix(
                jacobians + (first * outputs + output) * width, chunk.rows, width, outputs * width
            )
            pass_rows_back(&chunk, 0, Span(0, chunk.rows), target, transposed)
            listen(call, chunk.rows * network.size)
            if call.abandoned:
                return 0
        first += chunk.rows
    return 0


cdef inline double* write_scaled(
    double* target, const real* values, double factor, intp count
) noexcept nogil:
    cdef intp i
    for i in range(count):
        target[i] = factor * values[i]
    return target + count


cdef inline void write_derivatives(
    const Chunk* chunk, intp row, double factor, double* target
) noexcept nogil:
    """Write one row's δ xᵀ for every parameter, in their public order."""
    cdef const Layer* layer
    cdef const real* x
    cdef Signals s
    cdef intp index, i
    for index in range(chunk.network.depth):
        layer, s = &chunk.network.layers[index], signals_of(chunk, index, Span(row, 1))
        x = inputs_of(chunk, index, Span(row, 1)).values
        for i in range(layer.sums):
            target = write_scaled(target, x, factor * s.deltas[i], layer.inputs)
        target = write_scaled(target, s.deltas, factor * chunk.network.has_thresholds, layer.sums)
        if layer.activation == PRELU:
            target = write_scaled(target, s.errors, factor, layer.neurons)


cdef inline bint linearize(
    Call* call, const Network* network, const Samples* samples, const Objective* objective,
    double* jacobian, double* residuals,
) except -1 nogil:
    """Fill a row of both for each output of each sample; False for bad data."""
    cdef intp row, output, at, outputs = last_layer(network).neurons, first = 0
    cdef intp rows = chunk_rows(network, samples.count), parameters = public_size(network)
    cdef Chunk chunk
    open_chunk(&chunk, call, network, &samples.inputs, rows, BACKWARD | DENSE_INPUTS)
    cdef real* transposed = take_transposed(&chunk, 1)
    cdef Matrix targets = Matrix(take(&call.arena, rows * outputs), rows, outputs, outputs)
    cdef double* weights = <double*>take_bytes(&call.arena, rows * sizeof(double))
    cdef const real* y = chunk.signals[network.depth - 1].outputs
    cdef double factor
    while first < samples.count:
        chunk.rows = targets.rows = min(rows, samples.count - first)
        if not pick(samples, first, chunk.rows, chunk.picked):
            return False
        locate_inputs(&chunk, samples.order, first)
        gather_weights(samples, chunk.picked, chunk.rows, weights)
        if not (
            gather_targets(samples, objective, chunk.picked, targets)
            and all_finite(targets.values, chunk.rows * outputs)
            and forward(&chunk, Span(0, chunk.rows))
        ):
            return False
        for output in range(outputs):
            differentiate_output(&chunk, output, transposed)
            for row in range(chunk.rows):
                factor = 1 if samples.weights == NULL else sqrt(weights[row])
                at = row * outputs + output
                residuals[at] = factor * (<double>targets.values[at] - y[at])
                write_derivatives(&chunk, row, factor, jacobian + at * parameters)
        residuals += chunk.rows * outputs
        jacobian += chunk.rows * outputs * parameters
        first += chunk.rows
    return True
