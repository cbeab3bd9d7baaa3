# A chunk of rows on its way forward and backward through the network, by matrix products.
#
# Rows do not depend on one another, so threads each take a span of them. A span starts at a
# multiple of LANES rows, which keeps the flat passes over one span out of the next.

from bpcore.activations cimport activate, differentiate, is_elementwise
from bpcore.arena cimport Arena, take, take_bytes
from bpcore.call cimport Call, is_abandoned
from bpcore.dots cimport Dots, dot_products
from bpcore.dropout cimport Dropout, drop
from bpcore.network cimport SOFTMAX, Layer, Network, Signals
from bpcore.products cimport TILE_COLUMNS, Product, multiply, transpose
from bpcore.rows cimport Matrix
from bpcore.source cimport Source, gather, view_in_place
from bpcore.sparse cimport sparse_sums, stays_sparse
from bpcore.steps cimport pass_back, weighted_sums, weights_in
from bpcore.vector cimport LINE, intp, is_finite, padded, real, spread

cdef enum:
    # With fewer rows than this, transposing W costs more than dot products lose.
    ROWS_TO_TRANSPOSE = 16
    # One neuron with so few inputs is summed sooner by a tile than across lanes.
    FEW_INPUTS = 12
    # A transposed piece of W stays in the L2 cache, beside the errors that it multiplies.
    TRANSPOSED_VALUES = 64 * 1024 // 64 * LINE


# What a chunk needs besides the forward pass.
cdef enum:
    BACKWARD = 1
    DROPOUT = 2
    DENSE_INPUTS = 4


cdef struct Chunk:
    Call* call
    const Network* network
    const Source* source
    bint sparse
    intp capacity, rows
    intp* picked  # the row numbers
    Matrix inputs
    real* staged  # room for inputs that cannot be read in place
    Signals* signals  # for each layer
    real** passed  # what each layer hands on: its outputs, after any dropout
    Dropout dropout
    intp first_in_batch


cdef struct Span:
    intp first, rows


cdef inline intp stride_for(intp width) noexcept nogil:
    """Narrow rows are packed, so that the activation wastes no lanes on padding."""
    return width if 5 * padded(width) >= 6 * width else spread(width)


cdef inline int open_chunk(
    Chunk* chunk, Call* call, const Network* network, const Source* source, intp capacity,
    int uses,
) except -1 nogil:
    cdef Arena* arena = &call.arena
    cdef const Layer* layer
    cdef Signals* s
    cdef intp index, size, sums_size
    cdef bint is_output, overwrites, learns = uses & BACKWARD, drops = uses & DROPOUT
    chunk.call, chunk.network, chunk.source, chunk.capacity = call, network, source, capacity
    chunk.sparse = stays_sparse(source) and not uses & DENSE_INPUTS
    chunk.dropout = Dropout(0, 0, 1)
    chunk.picked = <intp*>take_bytes(arena, capacity * sizeof(intp))
    chunk.staged = take(arena, 0 if chunk.sparse else capacity * spread(source.columns))
    chunk.signals = <Signals*>take_bytes(arena, network.depth * sizeof(Signals))
    chunk.passed = <real**>take_bytes(arena, network.depth * sizeof(real*))
    for index in range(network.depth):
        layer, s = &network.layers[index], &chunk.signals[index]
        is_output = index == network.depth - 1
        s.stride = layer.neurons if is_output else stride_for(layer.neurons)
        s.sums_stride = s.stride if layer.sums == layer.neurons else stride_for(layer.sums)
        size, sums_size = capacity * s.stride, capacity * s.sums_stride
        overwrites = is_elementwise(layer)
        s.outputs = take(arena, size)
        # A fused loss reads the output layer's sums.
        s.sums = s.outputs if overwrites and not (is_output and learns) else take(arena, sums_size)
        s.spare = take(arena, size) if layer.activation == SOFTMAX else s.outputs
        s.errors = take(arena, size) if learns else s.outputs
        s.deltas = s.errors if overwrites else take(arena, sums_size) if learns else s.sums
        chunk.passed[index] = take(arena, size) if drops and not is_output else s.outputs
    return 0


cdef inline void locate_inputs(Chunk* chunk, const intp* order, intp first) noexcept nogil:
    """Decide where the inputs of the picked rows will be read from."""
    cdef intp width = chunk.source.columns
    chunk.inputs = Matrix(chunk.staged, chunk.rows, width, spread(width))
    view_in_place(chunk.source, order, first, &chunk.inputs)


cdef inline Signals signals_of(const Chunk* chunk, intp index, Span span) noexcept nogil:
    cdef Signals s = chunk.signals[index]
    s.rows = span.rows
    s.sums += span.first * s.sums_stride
    s.deltas += span.first * s.sums_stride
    s.outputs += span.first * s.stride
    s.errors += span.first * s.stride
    s.spare += span.first * s.stride
    return s


cdef inline Matrix inputs_of(const Chunk* chunk, intp index, Span span) noexcept nogil:
    cdef Matrix x = chunk.inputs
    if index > 0:
        x.values, x.stride = chunk.passed[index - 1], chunk.signals[index - 1].stride
    x.values += span.first * x.stride
    x.rows, x.columns = span.rows, chunk.network.layers[index].inputs
    return x


cdef inline bint must_stop(const Chunk* chunk, const Layer* layer) noexcept nogil:
    """Asked before each product, because a chunk through a huge network takes long."""
    return is_abandoned(chunk.call, chunk.rows * layer.rows * layer.stride)


cdef inline void sum_rows(
    const Chunk* chunk, const Layer* layer, Matrix x, Matrix sums
) noexcept nogil:
    cdef Matrix weights = weights_in(layer, chunk.network.parameters)
    cdef const real* thresholds = chunk.network.parameters + layer.thresholds_at
    cdef Product product
    if chunk.rows == 1:
        weighted_sums(chunk.network, layer, x.values, sums.values)
    elif layer.by_neuron and (layer.sums > 1 or layer.inputs > FEW_INPUTS):
        dot_products(Dots(x, weights, thresholds, sums.values, sums.stride, 1))
    else:
        product = Product(
            x.rows, layer.sums, layer.inputs, x.values, x.stride, 1,
            weights.values, weights.stride, thresholds, 0, sums.values, sums.stride,
        )
        if layer.by_neuron:  # a single row, which serves as a column
            product.b_stride = 1
        multiply(&product)


cdef inline bint forward(const Chunk* chunk, Span span) noexcept nogil:
    """Compute a span's outputs; False if an input may not be finite."""
    cdef const Network* network = chunk.network
    cdef const Layer* layer
    cdef Signals s
    cdef Matrix sums
    cdef intp index, row
    cdef bint finite = True
    if chunk.inputs.values == chunk.staged and not chunk.sparse:
        gather(chunk.source, chunk.picked + span.first, inputs_of(chunk, 0, span))
    for index in range(network.depth):
        layer, s = &network.layers[index], signals_of(chunk, index, span)
        if must_stop(chunk, layer):
            return False
        sums = Matrix(s.sums, span.rows, layer.sums, s.sums_stride)
        if index == 0 and chunk.sparse:
            sparse_sums(layer, network.parameters, chunk.source, chunk.picked + span.first, sums)
        else:
            sum_rows(chunk, layer, inputs_of(chunk, index, span), sums)
        if index == 0:
            for row in range(span.rows):
                finite &= is_finite(s.sums[row * s.sums_stride])
        activate(layer, network.parameters, &s)
        if chunk.passed[index] != chunk.signals[index].outputs:
            drop(
                chunk.dropout, index, chunk.first_in_batch + span.first, span.rows, layer.neurons,
                s.stride, s.outputs, chunk.passed[index] + span.first * s.stride,
            )
    return finite


cdef inline intp transposed_inputs(const Layer* layer) noexcept nogil:
    """How many inputs' weights are transposed at a time."""
    cdef intp panels = max(1, TRANSPOSED_VALUES // (padded(layer.sums) * TILE_COLUMNS))
    return min(panels * TILE_COLUMNS, padded(layer.inputs))


cdef inline real* take_transposed(const Chunk* chunk, intp first_layer) except NULL nogil:
    """Return the room that one thread needs for `backward`."""
    cdef const Layer* layer
    cdef intp index, size = 0
    for index in range(first_layer, chunk.network.depth):
        layer = &chunk.network.layers[index]
        if chunk.capacity >= ROWS_TO_TRANSPOSE and not layer.by_neuron:
            size = max(size, padded(layer.sums) * spread(transposed_inputs(layer)))
    return take(&chunk.call.arena, size)


cdef inline void pass_rows_back(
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
        multiply(&product)
    elif chunk.rows < ROWS_TO_TRANSPOSE:
        dot_products(Dots(weights, deltas, NULL, errors.values, 1, errors.stride))
    else:
        step = transposed_inputs(layer)
        product.b, product.b_stride = transposed, spread(step)
        while first < layer.inputs:
            piece.values = weights.values + first * weights.stride
            product.columns = piece.rows = min(step, layer.inputs - first)
            product.c = errors.values + first
            transpose(&piece, transposed, product.b_stride)
            multiply(&product)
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
            pass_back(chunk.network, layer + 1, chunk.signals[index + 1].deltas, s.errors)
        else:
            pass_rows_back(
                chunk, index + 1, span, Matrix(s.errors, span.rows, layer.neurons, s.stride),
                transposed,
            )
        if chunk.passed[index] != chunk.signals[index].outputs:
            drop(
                chunk.dropout, index, chunk.first_in_batch + span.first, span.rows, layer.neurons,
                s.stride, s.errors, s.errors,
            )
        differentiate(layer, chunk.network.parameters, &s)
