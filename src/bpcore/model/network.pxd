# A network as the core sees it: offsets into buffers that the caller owns.

from libc.string cimport memset

from bpcore.linalg.matrix cimport Matrix
from bpcore.model.activation_rows cimport Activation
from bpcore.model.signals cimport MOST_OWN_VECTORS, Signals
from bpcore.simd.vector cimport all_finite, copy_vectors, intp, real, scale_row


# A matrix or a vector of parameters.
cdef struct Block:
    intp at, size  # in the parameters, or a buffer like them; a matrix's size includes its padding
    intp errors_at  # for a vector: where its errors are, in a buffer laid out like a trace
    bint decays  # whether L2 and weight decay apply
    bint learns


cdef enum:
    THRESHOLDS = 0  # the first of a layer's vectors; the activation's own follow


cdef struct Layer:
    Activation activation
    intp inputs, neurons
    intp sums  # neurons × Maxout pieces
    # The matrix is inputs × sums, or sums × inputs if it is stored by neuron.
    bint by_neuron
    intp rows, columns, stride
    intp sums_at, outputs_at  # in a trace of one sample
    Block weights
    # Each learns like the weights of an input that is always 1.
    intp vector_count
    Block vectors[1 + MOST_OWN_VECTORS]


cdef struct Network:
    Layer* layers
    intp depth
    intp lowest_learning  # errors need not be passed back below this layer
    real* parameters
    # The buffers have room for vectors that the activations do not use. `size` and
    # `signals_size` leave that room out, so they measure the work and the cache that is needed.
    intp buffer_size, trace_size
    intp size, signals_size


cdef inline Layer* last_layer(const Network* network) noexcept nogil:
    return &network.layers[network.depth - 1]


cdef inline const Block* block_of(const Layer* layer, intp index) noexcept nogil:
    """The weights for index 0, and then the vectors, up to `vector_count`."""
    return &layer.weights if index == 0 else &layer.vectors[index - 1]


cdef inline Matrix weights_in(const Layer* layer, real* buffer) noexcept nogil:
    return Matrix(buffer + layer.weights.at, layer.rows, layer.columns, layer.stride)


cdef inline real* thresholds_in(const Layer* layer, real* buffer) noexcept nogil:
    return buffer + layer.vectors[THRESHOLDS].at


cdef inline intp public_size(const Network* network) noexcept nogil:
    """The number of parameters, without padding."""
    cdef const Layer* layer
    cdef intp index, vector, size = 0
    for index in range(network.depth):
        layer = &network.layers[index]
        size += layer.sums * layer.inputs
        for vector in range(layer.vector_count):
            size += layer.vectors[vector].size
    return size


cdef inline bint all_blocks_finite(
    const Network* network, const real* buffer, intp skipped
) noexcept nogil:
    """`buffer` is laid out like the parameters. The first layer's first blocks may be skipped."""
    cdef const Block* block
    cdef intp index, number
    for index in range(network.depth):
        for number in range(0 if index else skipped, 1 + network.layers[index].vector_count):
            block = block_of(&network.layers[index], number)
            if not all_finite(buffer + block.at, block.size):
                return False
    return True


cdef inline Signals signals_in_trace(const Layer* layer, real* trace, real* errors) noexcept nogil:
    """One sample's signals, in a trace and in a buffer of errors that is laid out like it."""
    cdef Signals signals
    cdef int vector
    signals.rows = 1
    signals.sums = trace + layer.sums_at
    signals.deltas = errors + layer.sums_at
    signals.sums_stride = layer.sums
    signals.keeps_slopes = False
    signals.outputs = signals.scratch = trace + layer.outputs_at
    signals.errors = errors + layer.outputs_at
    for vector in range(MOST_OWN_VECTORS):
        signals.vector_errors[vector] = errors + layer.vectors[1 + vector].errors_at
    signals.stride = layer.neurons
    return signals


cdef inline real* errors_of_vector(const Signals* signals, intp vector) noexcept nogil:
    """The errors of one of a layer's vectors. Their rows are `sums_stride` apart."""
    return signals.deltas if vector == THRESHOLDS else signals.vector_errors[vector - 1]


cdef inline void copy_trace(const Network* network, const real* trace, real* target) noexcept nogil:
    cdef const Layer* layer
    cdef intp index
    for index in range(network.depth):
        layer = &network.layers[index]
        copy_vectors(target + layer.sums_at, trace + layer.sums_at, layer.sums)
        copy_vectors(target + layer.outputs_at, trace + layer.outputs_at, layer.neurons)


cdef inline void copy_errors(
    const Network* network, const real* errors, real* target
) noexcept nogil:
    """Copy the errors of every vector, δ among them, without what their padding has picked up."""
    cdef const Block* block
    cdef intp index, vector
    for index in range(network.depth):
        for vector in range(network.layers[index].vector_count):
            block = &network.layers[index].vectors[vector]
            if index < network.lowest_learning:  # the backward pass never got here
                memset(target + block.errors_at, 0, block.size * sizeof(real))
            else:
                scale_row(target + block.errors_at, errors + block.errors_at, 1, block.size)
