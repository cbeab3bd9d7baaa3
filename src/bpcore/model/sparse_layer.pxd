# The first layer's matrix, when its inputs are sparse rows x = s + z (see data/sparse_rows.pxd).
#
# Learning from such a row adds a multiple of z to every neuron's weights. To keep that from
# costing the whole matrix, a call may hold the weights as W = U + z aᵀ, with U in the buffer.
# Then, with q = z · U,
#     x · W = s · U + q + (s · z + z · z) a.
# q and a learn like the weights of two more inputs, whose values are s · z and 1.

from libc.string cimport memcpy, memset

from bpcore.data.samples cimport Samples
from bpcore.data.source cimport Source
from bpcore.data.sparse_rows cimport (
    DENSE_ADVANTAGE, SparseRow, SparseRows, mean_stored, open_sparse_rows, stays_sparse,
)
from bpcore.linalg.matrix cimport Matrix
from bpcore.linalg.matvec cimport matvec
from bpcore.linalg.sparse cimport SparseVector, sparse_matvec, sparse_vecmat
from bpcore.linalg.vecmat cimport vecmat
from bpcore.model.network cimport (
    Block, Layer, Network, all_blocks_finite, thresholds_in, weights_in,
)
from bpcore.runtime.arena cimport Arena, allocate_piece, allocate_zeroed
from bpcore.simd.vector cimport (
    LANES, LINE, all_finite, intp, is_finite, last_vector, load, madd, masked, outlined, padded,
    real, splat, store, tail_mask, vec,
)


# The inputs whose weights a call may change.
cdef struct Reach:
    const intp* inputs  # NULL for all of them
    intp count


cdef struct SparseLayer:
    const Layer* layer
    # The network with this matrix left out. It measures the work by the values that are stored.
    Network rest
    SparseRows rows
    Matrix weights
    intp input_step, sum_step  # between the weights of neighbouring inputs, and sums
    Matrix shift  # q and a; the values are NULL if z is zero
    real zeros_squared  # z · z


cdef inline intp reached(Reach reach, intp i) noexcept nogil:
    return i if reach.inputs == NULL else reach.inputs[i]


cdef inline intp sparse_size(const Network* network, const Source* source) noexcept nogil:
    """What `size` would be for a dense network that takes as long over a row."""
    cdef const Layer* layer = network.layers
    cdef intp per_value = layer.sums * LINE if layer.by_neuron else DENSE_ADVANTAGE * layer.stride
    cdef intp others = network.size - padded(layer.weights.size)
    return min(network.size, others + <intp>mean_stored(source) * per_value)


cdef inline SparseLayer* open_sparse_layer(
    Arena* arena, const Network* network, const Source* source, const Samples* learned,
    bint insists,
) except? NULL nogil:
    """Return NULL if the rows are dense, or if filling them in is faster and nobody `insists`."""
    if not (insists or stays_sparse(source, 0)):
        return NULL
    cdef SparseLayer* s = <SparseLayer*>allocate_zeroed(arena, sizeof(SparseLayer))
    open_sparse_rows(&s.rows, arena, source, learned)
    if not (insists or stays_sparse(source, s.rows.filled_count)):
        return NULL
    cdef const Layer* layer = network.layers
    cdef intp i
    cdef double squares = 0
    s.layer, s.weights = layer, weights_in(layer, network.parameters)
    s.input_step, s.sum_step = layer.stride, 1
    if layer.by_neuron:
        s.input_step, s.sum_step = 1, layer.stride
    s.rest, s.rest.size = network[0], sparse_size(network, source)
    s.rest.layers = <Layer*>allocate_piece(arena, network.depth * sizeof(Layer))
    memcpy(s.rest.layers, network.layers, network.depth * sizeof(Layer))
    s.rest.layers.weights = Block(layer.weights.at, 0, 0, False, False)
    s.rest.layers.rows, s.rest.layers.stride = 1 + <intp>mean_stored(source), padded(layer.sums)
    if s.rows.zeros != NULL:
        s.shift = Matrix(NULL, 2, layer.sums, padded(layer.sums))
        s.shift.values = allocate_shift(s, arena)
        weigh_zeros(s, s.weights.values, s.shift.values)
        for i in range(layer.inputs):
            squares += <double>s.rows.zeros[i] * s.rows.zeros[i]
        s.zeros_squared = <real>squares
    return s


cdef inline real* allocate_shift(const SparseLayer* s, Arena* arena) except NULL nogil:
    """Return zeros that are laid out like q and a."""
    return <real*>allocate_zeroed(arena, (2 * s.shift.stride + LANES) * sizeof(real))


cdef inline void weigh_zeros(const SparseLayer* s, real* matrix, real* shift) noexcept nogil:
    """Set q = z · matrix, and a = 0."""
    cdef Matrix m = s.weights
    m.values = matrix
    if s.layer.by_neuron:
        matvec(&m, s.rows.zeros, NULL, shift)
    else:
        vecmat(&m, s.rows.zeros, NULL, shift)
    memset(shift + s.layer.sums, 0, (2 * s.shift.stride - s.layer.sums) * sizeof(real))


cdef inline void sparse_product(
    const SparseLayer* s, real* matrix, SparseVector x, SparseVector coming, const real* start,
    real* sums,
) noexcept nogil:
    """sums = start + x · matrix, for a matrix that is laid out like the weights."""
    cdef Matrix m = s.weights
    m.values = matrix
    if s.layer.by_neuron:
        sparse_matvec(&m, x, start, sums)
    else:
        sparse_vecmat(&m, x, coming, start, sums)


cdef inline void sparse_sums(
    const SparseLayer* s, const SparseRow* row, const SparseRow* coming, real* sums
) noexcept nogil:
    """sums = W x + thresholds."""
    cdef const real* thresholds = thresholds_in(s.layer, s.rest.parameters)
    cdef const real* shift = s.shift.values
    cdef intp i
    sparse_product(s, s.weights.values, row.entries, coming.entries, thresholds, sums)
    if shift != NULL:
        for i in range(s.layer.sums):
            sums[i] += shift[i] + (row.overlap + s.zeros_squared) * shift[s.shift.stride + i]


cdef inline void add_scaled(
    real* target, intp step, const real* values, real factor, intp count
) noexcept nogil:
    """Add factor × values to `count` reals that are `step` apart."""
    cdef intp i, last = last_vector(count)
    if step != 1 or count == 1:
        for i in range(count):
            target[i * step] += factor * values[i]
        return
    for i from 0 <= i < last by LANES:
        store(target + i, madd(splat(factor), load(values + i), load(target + i)))
    cdef vec tail = masked(load(values + last), tail_mask(count))
    store(target + last, madd(splat(factor), tail, load(target + last)))


cdef inline outlined add_zeros_times(
    const SparseLayer* s, real* matrix, const real* a, intp first, intp end
) noexcept nogil:
    """Add z aᵀ to the rows of a matrix like the weights, from `first` up to `end`."""
    cdef const real* down = s.rows.zeros
    cdef const real* across = a
    cdef intp row
    if s.layer.by_neuron:
        down, across = across, down
    for row in range(first, end):
        if down[row]:
            add_scaled(matrix + row * s.weights.stride, 1, across, down[row], s.weights.columns)


cdef inline bint finite_within(
    const Network* network, const real* buffer, Reach reach
) noexcept nogil:
    """Whether all is finite that a call may have changed, in a buffer like the parameters."""
    if reach.inputs == NULL:
        return all_blocks_finite(network, buffer, 0)
    cdef const Layer* layer = network.layers
    cdef const real* matrix = buffer + layer.weights.at
    cdef bint finite = all_blocks_finite(network, buffer, 1)
    cdef intp i, row
    for i in range(reach.count):
        if layer.by_neuron:
            for row in range(layer.sums):
                finite &= is_finite(matrix[row * layer.stride + reach.inputs[i]])
        else:
            finite &= all_finite(matrix + reach.inputs[i] * layer.stride, layer.sums)
    return finite
