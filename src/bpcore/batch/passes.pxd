# A chunk of rows on its way forward and backward through the network, by matrix products.

from bpcore.batch.chunk cimport Chunk, Span, inputs_of, signals_of
from bpcore.batch.sparse cimport sparse_sums
from bpcore.data.source cimport gather
from bpcore.linalg.matmul cimport TILE_COLUMNS, Product, matmul, transpose
from bpcore.linalg.matmul_transposed cimport TransposedProduct, matmul_transposed
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.activations cimport activate, differentiate
from bpcore.model.dense cimport back_propagate, weighted_sums
from bpcore.model.dropout cimport apply_dropout
from bpcore.model.network cimport Layer, Network, thresholds_in, weights_in
from bpcore.model.signals cimport Signals
from bpcore.runtime.arena cimport allocate
from bpcore.runtime.call cimport is_abandoned
from bpcore.simd.vector cimport LINE, intp, is_finite, padded, padded_stride, real

cdef enum:
    # With fewer rows than this, transposing W costs more than dot products lose.
    ROWS_TO_TRANSPOSE = 16
    # One neuron with so few inputs is summed sooner by a tile than across lanes.
    FEW_INPUTS = 12
    # A transposed piece of W stays in the L2 cache, beside the errors that it multiplies.
    TRANSPOSED_VALUES = 64 * 1024 // 64 * LINE


cdef inline bint must_stop(const Chunk* chunk, const Layer* layer) noexcept nogil:
    """Asked before each product, because a chunk through a huge network takes long."""
    return is_abandoned(chunk.call, chunk.rows * layer.rows * layer.stride)


cdef inline void weighted_sums_of_rows(
    const Chunk* chunk, const Layer* layer, Matrix x, Matrix sums
) noexcept nogil:
    cdef Matrix weights = weights_in(layer, chunk.network.parameters)
    cdef const real* thresholds = thresholds_in(layer, chunk.network.parameters)
    cdef Product product
    if chunk.rows == 1:
        weighted_sums(chunk.network, layer, x.values, sums.values)
    elif layer.by_neuron and (layer.sums > 1 or layer.inputs > FEW_INPUTS):
        matmul_transposed(TransposedProduct(x, weights, thresholds, sums.values, sums.stride, 1))
    else:
        product = Product(
            x.rows, layer.sums, layer.inputs, x.values, x.stride, 1,
            weights.values, weights.stride, thresholds, 0, sums.values, sums.stride,
        )
        if layer.by_neuron:  # a single row, which serves as a column
            product.b_stride = 1
        matmul(&product)


cdef inline bint forward(const Chunk* chunk, Span span) noexcept nogil:
    """Compute a span's outputs; False if an input may not be finite."""
    cdef const Network* network = chunk.network
    cdef const Layer* layer
    cdef Signals s
    cdef Matrix sums
    cdef intp index, row
    cdef bint finite = True
    if chunk.inputs.values == chunk.staged and not chunk.sparse:
        gather(chunk.source, chunk.row_numbers + span.first, inputs_of(chunk, 0, span))
    for index in range(network.depth):
        layer, s = &network.layers[index], signals_of(chunk, index, span)
        if must_stop(chunk, layer):
            return False
        sums = Matrix(s.sums, span.rows, layer.sums, s.sums_stride)
        if index == 0 and chunk.sparse:
            sparse_sums(
                layer, network.parameters, chunk.source, chunk.row_numbers + span.first, sums
            )
        else:
            weighted_sums_of_rows(chunk, layer, inputs_of(chunk, index, span), sums)
        if index == 0:
            for row in range(span.rows):
                finite &= is_finite(s.sums[row * s.sums_stride])
        activate(&layer.activation, &s)
        if chunk.dropped_out[index] != chunk.signals[index].outputs:
            apply_dropout(
                chunk.dropout, index, chunk.first_in_batch + span.first, span.rows, layer.neurons,
                s.stride, s.outputs, chunk.dropped_out[index] + span.first * s.stride,
            )
    return finite


cdef inline intp transposed_inputs(const Layer* layer) noexcept nogil:
    """How many inputs' weights are transposed at a time."""
    cdef intp panels = max(1, TRANSPOSED_VALUES // (padded(layer.sums) * TILE_COLUMNS))
    return min(panels * TILE_COLUMNS, padded(layer.inputs))


cdef inline real* allocate_transposed(const Chunk* chunk, intp first_layer) except NULL nogil:
    """Return the room that one thread needs for `backward`."""
    cdef const Layer* layer
    cdef intp index, size = 0
    for index in range(first_layer, chunk.network.depth):
        layer = &chunk.network.layers[index]
        if chunk.capacity >= ROWS_TO_TRANSPOSE and not layer.by_neuron:
            size = max(size, padded(layer.sums) * padded_stride(transposed_inputs(layer)))
    return allocate(&chunk.call.arena, size)


cdef inline void back_propagate_rows(
    const Chunk* chunk, intp index, Span span, Matrix errors, real* transposed
) noexcept nogil:
    """errors = δ W, for the inputs of one layer."""
    cdef const Layer* layer = &chunk.network.layers[index]
    cdef Signals s = signals_of(chunk, index, span)
    cdef Matrix weights = weights_in(layer, chunk.network.parameters), piece = weights
    cdef Matrix deltas = Matrix(s.deltas, span.rows, layer.sums, s.sums_stride)
    cdef Product product = Product(
        span.rows, layer.inputs, layer.sums, deltas.values, deltas.stride, 1,
        weights.values, weights.stride, NULL, 0, errors.values, errors.stride,
    )
    cdef intp first = 0, step
    if layer.by_neuron:
        matmul(&product)
    elif chunk.rows < ROWS_TO_TRANSPOSE:
        matmul_transposed(TransposedProduct(weights, deltas, NULL, errors.values, 1, errors.stride))
    else:
        step = transposed_inputs(layer)
        product.b, product.b_stride = transposed, padded_stride(step)
        while first < layer.inputs:
            piece.values = weights.values + first * weights.stride
            product.columns = piece.rows = min(step, layer.inputs - first)
            product.c = errors.values + first
            transpose(&piece, transposed, product.b_stride)
            matmul(&product)
            first += step


cdef inline void backward(const Chunk* chunk, Span span, real* transposed) noexcept nogil:
    """Find every layer's δ from the output layer's."""
    cdef const Layer* layer
    cdef Signals s
    cdef intp index
    for index in range(chunk.network.depth - 2, -1, -1):
        layer, s = &chunk.network.layers[index], signals_of(chunk, index, span)
        if must_stop(chunk, layer + 1):
            return
        if chunk.rows == 1:
            back_propagate(chunk.network, layer + 1, chunk.signals[index + 1].deltas, s.errors)
        else:
            back_propagate_rows(
                chunk, index + 1, span, Matrix(s.errors, span.rows, layer.neurons, s.stride),
                transposed,
            )
        if chunk.dropped_out[index] != chunk.signals[index].outputs:
            apply_dropout(
                chunk.dropout, index, chunk.first_in_batch + span.first, span.rows, layer.neurons,
                s.stride, s.errors, s.errors,
            )
        differentiate(&layer.activation, &s)
