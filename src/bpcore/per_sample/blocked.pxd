# The blocked form, for large layers: the same rule, with W written once for a block of samples.
#
# With μ = carry and e = gain δ, a sample that is `age` samples old has so far added
#     (1 + μ + … + μ^age) e xᵀ
# to the weights. So W = S + Σ growth(age) e xᵀ, over a history of recent samples and a stored
# matrix S that holds the rest. W x and Wᵀ δ are then a product with S plus a correction from
# the history. Once μ^age is below rounding a sample's growth is over, and a block of such
# samples is added to S by one matrix product. This regroups the arithmetic; it is no mini-batch.
#
# ΔW is Σ μ^age e xᵀ, and is only formed at the end. The ΔW that a call starts with fades
# into S directly, over the first samples.

from libc.string cimport memmove

from bpcore.linalg.matmul cimport Product, matmul
from bpcore.linalg.matmul_transposed cimport B_ROWS, TransposedProduct, matmul_transposed
from bpcore.linalg.matrix cimport Matrix
from bpcore.linalg.matvec cimport matvec
from bpcore.linalg.vecmat cimport vecmat
from bpcore.model.dense cimport back_propagate, weighted_sums
from bpcore.model.network cimport Layer, Network, thresholds_in, weights_in
from bpcore.per_sample.updates cimport Rates
from bpcore.runtime.arena cimport Arena, allocate
from bpcore.simd.vector cimport (
    LANES, REAL_EPSILON, intp, load, madd, outlined, padded_stride, real, scale_row, splat, store,
)


cdef struct History:
    const Network* network
    const Layer* layer  # stored by input
    Rates rates
    real* updates
    Matrix inputs, deltas  # x and e of the samples that are not in S, oldest first
    intp unsettled  # how many samples are still growing
    intp capacity  # those and a block
    intp seen
    # By age, oldest first and ending at age 0.
    real* growth
    real* decay
    real* factors  # scratch: one for each sample
    real* scaled  # scratch: like `deltas`
    # The first layer knows its inputs ahead, so it takes S x and x·x for a whole block.
    intp ahead, next_ahead
    real* ahead_sums
    real* ahead_dots


cdef inline intp settling_age(real carry, intp limit) noexcept nogil:
    """The first power of `carry` that is lost in rounding, or `limit` if that is less."""
    cdef intp age = 1
    cdef double power = carry
    while power > REAL_EPSILON / 2 and age < limit:
        power *= carry
        age += 1
    return age


cdef inline int open_history(
    History* h, Arena* arena, const Network* network, const Layer* layer, Rates rates,
    real* updates, intp unsettled, intp block,
) except -1 nogil:
    cdef intp age, capacity = unsettled + block
    cdef double power = 1, total = 0
    h.network, h.layer, h.rates, h.updates = network, layer, rates, updates
    h.unsettled, h.capacity = unsettled, capacity
    h.inputs = Matrix(NULL, 0, layer.inputs, padded_stride(layer.inputs))
    h.deltas = Matrix(NULL, 0, layer.sums, padded_stride(layer.sums))
    h.inputs.values = allocate(arena, capacity * h.inputs.stride)
    h.deltas.values = allocate(arena, capacity * h.deltas.stride)
    h.scaled = allocate(arena, capacity * h.deltas.stride)
    h.growth = allocate(arena, capacity)
    h.decay = allocate(arena, capacity)
    h.factors = allocate(arena, capacity)
    if layer == network.layers:
        h.ahead_sums = allocate(arena, block * h.deltas.stride)
        h.ahead_dots = allocate(arena, block * capacity)
    for age in range(capacity):
        total += power
        h.growth[capacity - 1 - age] = <real>total
        h.decay[capacity - 1 - age] = <real>power
        power = power * rates.carry if age < unsettled else 0
    return 0


cdef inline intp samples_until_faded(const History* h) noexcept nogil:
    """For how many more samples the call's first ΔW changes S."""
    return max(0, h.unsettled - 1 - h.seen)


cdef inline void add_correction(
    const History* h, const real* dots, const Matrix* rows, real* result
) noexcept nogil:
    """result += Σ growth(age) × dot × row, over the history."""
    cdef const real* growth = h.growth + h.capacity - rows.rows
    cdef intp i
    if rows.rows == 0:
        return
    for i from 0 <= i < rows.rows by LANES:
        store(h.factors + i, load(dots + i) * load(growth + i))
    vecmat(rows, h.factors, result, result)


cdef inline outlined blocked_sums(History* h, const real* x, real* sums) noexcept nogil:
    cdef const real* thresholds = thresholds_in(h.layer, h.network.parameters)
    cdef const real* known
    cdef intp i
    if h.next_ahead < h.ahead:
        known = h.ahead_sums + h.next_ahead * h.deltas.stride
        for i from 0 <= i < h.layer.sums by LANES:
            store(sums + i, load(known + i) + load(thresholds + i))
        add_correction(h, h.ahead_dots + h.next_ahead * h.capacity, &h.deltas, sums)
    else:
        weighted_sums(h.network, h.layer, x, sums)
        matvec(&h.inputs, x, NULL, h.factors)
        add_correction(h, h.factors, &h.deltas, sums)


cdef inline outlined blocked_back_propagate(
    History* h, const real* deltas, real* input_errors
) noexcept nogil:
    back_propagate(h.network, h.layer, deltas, input_errors)
    matvec(&h.deltas, deltas, NULL, h.factors)
    add_correction(h, h.factors, &h.inputs, input_errors)


cdef inline outlined record_sample(History* h, const real* x, const real* deltas) noexcept nogil:
    """Update the layer from one sample."""
    cdef real* weights = h.network.parameters
    cdef const real* first_update = h.updates
    cdef intp i, first = h.layer.weights.at
    cdef real share
    if h.next_ahead < h.ahead:
        h.next_ahead += 1
    else:
        make_room(h, 1)
        scale_row(h.inputs.values + h.inputs.rows * h.inputs.stride, x, 1, h.inputs.columns)
    scale_row(
        h.deltas.values + h.deltas.rows * h.deltas.stride, deltas, h.rates.gain, h.deltas.columns
    )
    h.inputs.rows = h.deltas.rows = h.deltas.rows + 1
    if samples_until_faded(h):
        share = h.decay[h.capacity - 2 - h.seen]
        for i from first <= i < first + h.layer.weights.size by LANES:
            store(weights + i, madd(splat(share), load(first_update + i), load(weights + i)))
    h.seen += 1


cdef inline outlined look_ahead(History* h, const Matrix* block) noexcept nogil:
    """Take the products of the coming inputs with S, and with every input before them."""
    make_room(h, block.rows)
    cdef Matrix coming = h.inputs, earlier = h.inputs
    cdef intp row, held = h.inputs.rows
    cdef real* dots
    coming.values += held * coming.stride
    for row in range(block.rows):
        scale_row(
            coming.values + row * coming.stride, block.values + row * block.stride, 1, block.columns
        )
    cdef Product sums = Product(
        block.rows, h.layer.sums, block.columns, coming.values, coming.stride, 1,
        h.network.parameters + h.layer.weights.at, h.layer.stride, NULL, 0,
        h.ahead_sums, h.deltas.stride, False,
    )
    matmul(&sums)
    for row from 0 <= row < block.rows by B_ROWS:
        coming.rows = min(<intp>B_ROWS, block.rows - row)
        earlier.rows = held + row + coming.rows - 1
        if earlier.rows > 0:
            dots = h.ahead_dots + row * h.capacity
            matmul_transposed(TransposedProduct(earlier, coming, NULL, dots, 1, h.capacity))
        coming.values += B_ROWS * coming.stride
    h.ahead, h.next_ahead = block.rows, 0


cdef inline void add_samples(
    History* h, real* buffer, bint accumulate, const real* by_age, intp first, intp count
) noexcept nogil:
    """Form Σ by_age(age) e xᵀ over some of the history, in the layer's part of `buffer`."""
    cdef Matrix target = weights_in(h.layer, buffer)
    cdef intp row, stride = h.deltas.stride
    by_age += h.capacity - h.deltas.rows
    for row in range(first, first + count):
        scale_row(
            h.scaled + row * stride, h.deltas.values + row * stride, by_age[row], h.layer.sums
        )
    cdef Product outer = Product(
        target.rows, target.columns, count,
        h.inputs.values + first * h.inputs.stride, 1, h.inputs.stride,
        h.scaled + first * stride, stride,
        NULL, target.stride, target.values, target.stride, False,
    )
    if accumulate:
        outer.start = target.values
    matmul(&outer)


cdef inline void drop_oldest(Matrix* m, intp count) noexcept nogil:
    m.rows -= count
    memmove(m.values, m.values + count * m.stride, m.rows * m.stride * sizeof(real))


cdef inline void make_room(History* h, intp count) noexcept nogil:
    """If `count` more samples would not fit, move the settled ones into S."""
    cdef intp settled = h.deltas.rows - h.unsettled
    if h.deltas.rows + count > h.capacity:
        add_samples(h, h.network.parameters, True, h.growth, 0, settled)
        drop_oldest(&h.inputs, settled)
        drop_oldest(&h.deltas, settled)


cdef inline void close_history(History* h) noexcept nogil:
    """Leave W and ΔW as the plain steps would. The first ΔW must have faded by now."""
    add_samples(h, h.network.parameters, True, h.growth, 0, h.deltas.rows)
    add_samples(h, h.updates, False, h.decay, h.deltas.rows - h.unsettled, h.unsettled)
