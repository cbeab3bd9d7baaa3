# Large layers: the same per-sample rule, with W written once for a block of samples.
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

from bpcore.arena cimport Arena, take
from bpcore.dots cimport B_ROWS, Dots, dot_products
from bpcore.network cimport Layer, Network
from bpcore.products cimport Product, multiply
from bpcore.row_dots cimport dot_rows
from bpcore.rows cimport Matrix, combine_rows
from bpcore.steps cimport Pace, pass_back, weighted_sums, weights_in
from bpcore.vector cimport (
    LANES, REAL_EPSILON, intp, load, madd, outlined, real, scale_row, splat, spread, store,
)


cdef struct History:
    const Network* network
    const Layer* layer  # stored by input
    Pace pace
    real* updates
    Matrix inputs, steps  # x and e of the samples that are not in S, oldest first
    intp unsettled  # how many samples are still growing
    intp capacity  # those and a block
    intp seen
    # By age, oldest first and ending at age 0.
    real* growth
    real* decay
    real* factors  # scratch: one for each sample
    real* scaled  # scratch: like `steps`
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
    History* h, Arena* arena, const Network* network, const Layer* layer, Pace pace,
    real* updates, intp unsettled, intp block,
) except -1 nogil:
    cdef intp age, capacity = unsettled + block
    cdef double power = 1, total = 0
    h.network, h.layer, h.pace, h.updates = network, layer, pace, updates
    h.unsettled, h.capacity = unsettled, capacity
    h.inputs = Matrix(NULL, 0, layer.inputs, spread(layer.inputs))
    h.steps = Matrix(NULL, 0, layer.sums, spread(layer.sums))
    h.inputs.values = take(arena, capacity * h.inputs.stride)
    h.steps.values = take(arena, capacity * h.steps.stride)
    h.scaled = take(arena, capacity * h.steps.stride)
    h.growth = take(arena, capacity)
    h.decay = take(arena, capacity)
    h.factors = take(arena, capacity)
    if layer == network.layers:
        h.ahead_sums = take(arena, block * h.steps.stride)
        h.ahead_dots = take(arena, block * capacity)
    for age in range(capacity):
        total += power
        h.growth[capacity - 1 - age] = <real>total
        h.decay[capacity - 1 - age] = <real>power
        power = power * pace.carry if age < unsettled else 0
    return 0


cdef inline intp fading(const History* h) noexcept nogil:
    """For how many more samples the call's first ΔW changes S."""
    return max(0, h.unsettled - 1 - h.seen)


cdef inline void correct(
    const History* h, const real* dots, const Matrix* rows, real* result
) noexcept nogil:
    """result += Σ growth(age) × dot × row, over the history."""
    cdef const real* growth = h.growth + h.capacity - rows.rows
    cdef intp i
    if rows.rows == 0:
        return
    for i from 0 <= i < rows.rows by LANES:
        store(h.factors + i, load(dots + i) * load(growth + i))
    combine_rows(rows, h.factors, result, result)


cdef inline outlined blocked_sums(History* h, const real* x, real* sums) noexcept nogil:
    cdef const real* thresholds = h.network.parameters + h.layer.thresholds_at
    cdef const real* known
    cdef intp i
    if h.next_ahead < h.ahead:
        known = h.ahead_sums + h.next_ahead * h.steps.stride
        for i from 0 <= i < h.layer.sums by LANES:
            store(sums + i, load(known + i) + load(thresholds + i))
        correct(h, h.ahead_dots + h.next_ahead * h.capacity, &h.steps, sums)
    else:
        weighted_sums(h.network, h.layer, x, sums)
        dot_rows(&h.inputs, x, NULL, h.factors)
        correct(h, h.factors, &h.steps, sums)


cdef inline outlined blocked_pass_back(
    History* h, const real* deltas, real* input_errors
) noexcept nogil:
    pass_back(h.network, h.layer, deltas, input_errors)
    dot_rows(&h.steps, deltas, NULL, h.factors)
    correct(h, h.factors, &h.inputs, input_errors)


cdef inline outlined remember(History* h, const real* x, const real* deltas) noexcept nogil:
    """Update the layer from one sample."""
    cdef real* weights = h.network.parameters
    cdef const real* first_update = h.updates
    cdef intp i
    cdef real share
    if h.next_ahead < h.ahead:
        h.next_ahead += 1
    else:
        make_room(h, 1)
        scale_row(h.inputs.values + h.inputs.rows * h.inputs.stride, x, 1, h.inputs.columns)
    scale_row(h.steps.values + h.steps.rows * h.steps.stride, deltas, h.pace.gain, h.steps.columns)
    h.inputs.rows = h.steps.rows = h.steps.rows + 1
    if fading(h):
        share = h.decay[h.capacity - 2 - h.seen]
        for i from h.layer.weights_at <= i < h.layer.thresholds_at by LANES:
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
        h.network.parameters + h.layer.weights_at, h.layer.stride, NULL, 0,
        h.ahead_sums, h.steps.stride,
    )
    multiply(&sums)
    for row from 0 <= row < block.rows by B_ROWS:
        coming.rows = min(<intp>B_ROWS, block.rows - row)
        earlier.rows = held + row + coming.rows - 1
        if earlier.rows > 0:
            dots = h.ahead_dots + row * h.capacity
            dot_products(Dots(earlier, coming, NULL, dots, 1, h.capacity))
        coming.values += B_ROWS * coming.stride
    h.ahead, h.next_ahead = block.rows, 0


cdef inline void add_samples(
    History* h, real* buffer, bint accumulate, const real* by_age, intp first, intp count
) noexcept nogil:
    """Form Σ by_age(age) e xᵀ over some of the history, in the layer's part of `buffer`."""
    cdef Matrix target = weights_in(h.layer, buffer)
    cdef intp row, stride = h.steps.stride
    by_age += h.capacity - h.steps.rows
    for row in range(first, first + count):
        scale_row(h.scaled + row * stride, h.steps.values + row * stride, by_age[row], h.layer.sums)
    cdef Product outer = Product(
        target.rows, target.columns, count,
        h.inputs.values + first * h.inputs.stride, 1, h.inputs.stride,
        h.scaled + first * stride, stride,
        NULL, target.stride, target.values, target.stride,
    )
    if accumulate:
        outer.start = target.values
    multiply(&outer)


cdef inline void drop_oldest(Matrix* m, intp count) noexcept nogil:
    m.rows -= count
    memmove(m.values, m.values + count * m.stride, m.rows * m.stride * sizeof(real))


cdef inline void make_room(History* h, intp count) noexcept nogil:
    """If `count` more samples would not fit, move the settled ones into S."""
    cdef intp settled = h.steps.rows - h.unsettled
    if h.steps.rows + count > h.capacity:
        add_samples(h, h.network.parameters, True, h.growth, 0, settled)
        drop_oldest(&h.inputs, settled)
        drop_oldest(&h.steps, settled)


cdef inline void close_history(History* h) noexcept nogil:
    """Leave W and ΔW as the plain steps would. The first ΔW must have faded by now."""
    add_samples(h, h.network.parameters, True, h.growth, 0, h.steps.rows)
    add_samples(h, h.updates, False, h.decay, h.steps.rows - h.unsettled, h.unsettled)
