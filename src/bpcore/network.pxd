# A network as the kernels see it: offsets into buffers that the caller owns.

from bpcore.vector cimport intp, real


cdef enum Activation:
    IDENTITY, SIGMOID, TANH, EXPONENTIAL, RELU, LEAKY_RELU, STEP, PRELU, MAXOUT, SOFTMAX


cdef struct Layer:
    Activation activation
    real parameter  # the steepness, the leaky slope, or a step's lower value
    intp inputs, neurons
    intp sums  # neurons × Maxout pieces
    # The matrix is inputs × sums, or sums × inputs if it is stored by neuron.
    bint by_neuron
    intp rows, columns, stride
    intp weights_at, thresholds_at, slopes_at  # in the parameters, or a buffer like them
    intp sums_at, outputs_at  # in a trace of one sample


cdef struct Network:
    Layer* layers
    intp depth
    real* parameters
    intp size, trace_size
    bint has_thresholds


# Some samples on their way through one layer. Errors are minus the loss's derivatives.
cdef struct Signals:
    intp rows
    real* sums
    real* deltas  # the sums' errors
    intp sums_stride
    real* outputs
    real* errors  # the outputs' errors; PReLU then replaces them with its slopes'
    real* spare  # for softmax
    intp stride


cdef inline Layer* last_layer(const Network* network) noexcept nogil:
    return &network.layers[network.depth - 1]


cdef inline intp public_size(const Network* network) noexcept nogil:
    """The number of parameters, without padding."""
    cdef const Layer* layer
    cdef intp index, size = 0
    for index in range(network.depth):
        layer = &network.layers[index]
        size += layer.sums * (layer.inputs + 1 + (layer.activation == PRELU))
    return size


cdef inline Signals traced(const Layer* layer, real* trace, real* errors) noexcept nogil:
    """One sample's signals, in a trace and in a buffer of errors that is laid out like it."""
    cdef Signals signals
    signals.rows = 1
    signals.sums = trace + layer.sums_at
    signals.deltas = errors + layer.sums_at
    signals.sums_stride = layer.sums
    signals.outputs = signals.spare = trace + layer.outputs_at
    signals.errors = errors + layer.outputs_at
    signals.stride = layer.neurons
    return signals
