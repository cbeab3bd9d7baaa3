# The derivatives of each output, by the inputs and by the parameters.

from libc.math cimport sqrt
from libc.string cimport memset

from bpcore.activations cimport differentiate
from bpcore.arena cimport take, take_bytes
from bpcore.batches cimport chunk_rows
from bpcore.call cimport Call, listen
from bpcore.inference cimport forward_from
from bpcore.losses cimport Objective
from bpcore.network cimport PRELU, Layer, Network, Signals, last_layer, public_size
from bpcore.passes cimport (
    BACKWARD, DENSE_INPUTS, Chunk, Span, backward, forward, inputs_of, locate_inputs, open_chunk,
    pass_rows_back, signals_of, take_transposed,
)
from bpcore.rows cimport Matrix
from bpcore.samples cimport Samples, gather_targets, gather_weights, pick
from bpcore.source cimport Source
from bpcore.vector cimport all_finite, intp, real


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
