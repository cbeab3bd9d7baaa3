# A chunk's summed errors Σ δ xᵀ, which is minus its gradient, and the step that they lead to.
#
# The chunks of a batch add up in `summed`. The last one never stores its part: each tile goes
# straight into the optimiser, so a batch of one chunk needs no gradient in memory at all.

from libc.string cimport memset

from bpcore.network cimport PRELU, Layer
from bpcore.optimizers cimport Step, prefetch_step, take_step, unpenalized
from bpcore.passes cimport Chunk, Span, inputs_of, must_stop
from bpcore.products cimport (
    BLOCK_VALUES, TILE_COLUMNS, TILE_ROWS, Product, multiply, multiply_panel, panel_columns,
    part_of,
)
from bpcore.rows cimport Matrix, combine_rows
from bpcore.sparse cimport add_sparse_errors
from bpcore.vector cimport L3_VALUES, intp, keep, last_vector, load, real, store, tail_mask

cdef enum:
    # Rows of W that take their step together: whole tiles of either height, or of this one.
    NARROW_STRIP = 24


cdef struct Descent:
    const Chunk* chunk
    real* summed  # laid out like the parameters
    bint continues  # whether `summed` holds earlier chunks
    const Step* step  # NULL to leave the sums in `summed`
    const real* ones  # one for each row


cdef inline void multiply_and_step(
    const Product* p, const Step* step, intp at, intp stride, bint is_far
) noexcept nogil:
    cdef real[NARROW_STRIP * TILE_COLUMNS] held
    cdef intp strip = NARROW_STRIP if p.columns <= TILE_COLUMNS else TILE_ROWS
    cdef intp width = max(1, BLOCK_VALUES // (p.depth * TILE_COLUMNS)) * TILE_COLUMNS
    cdef intp row, column, end, corner, first = 0
    cdef Product panel
    cdef Matrix errors
    while first < p.columns:
        end = min(first + width, p.columns)
        row = 0
        while row < p.rows:
            column = first
            while column < end:
                panel = part_of(p, row, strip, column, panel_columns(end - column))
                panel.c, panel.c_stride = held, TILE_COLUMNS
                corner = at + row * stride + column
                if is_far or width < p.columns:
                    prefetch_step(step, panel.rows, panel.columns, corner, stride)
                multiply_panel(&panel)
                errors = Matrix(panel.c, panel.rows, panel.columns, TILE_COLUMNS)
                take_step(step, &errors, corner, stride)
                column += panel.columns
            row += strip
        first = end


cdef inline void descend_weights(
    const Descent* d, intp index, intp first, intp end
) noexcept nogil:
    """Sum the errors of the rows of a layer's matrix from `first` up to `end`, and step."""
    cdef const Chunk* chunk = d.chunk
    cdef const Layer* layer = &chunk.network.layers[index]
    cdef Matrix deltas = Matrix(
        chunk.signals[index].deltas, chunk.rows, layer.sums, chunk.signals[index].sums_stride
    )
    cdef bint is_far
    cdef intp at = layer.weights_at + first * layer.stride
    cdef Matrix summed = Matrix(d.summed + at, end - first, layer.columns, layer.stride)
    if index == 0 and chunk.sparse:
        if not d.continues:
            memset(summed.values, 0, summed.rows * summed.stride * sizeof(real))
        add_sparse_errors(layer, chunk.source, chunk.picked, deltas, d.summed, first, end)
        if d.step != NULL:
            take_step(d.step, &summed, at, layer.stride)
        return
    cdef Matrix down = inputs_of(chunk, index, Span(0, chunk.rows)), across = deltas
    if layer.by_neuron:
        down, across = deltas, down
    cdef Product product = Product(
        summed.rows, summed.columns, chunk.rows, down.values + first, 1, down.stride,
        across.values, across.stride, NULL, summed.stride, summed.values, summed.stride,
    )
    if d.continues:
        product.start = summed.values
    if d.step == NULL:
        multiply(&product)
    else:
        # While whole rows of weights come from some cache, asking early only costs time.
        is_far = 3 * chunk.network.size > L3_VALUES
        multiply_and_step(&product, d.step, at, layer.stride, is_far)


cdef inline void descend_vector(const Descent* d, Matrix errors, intp at) noexcept nogil:
    """The same for thresholds or slopes, whose input is 1."""
    cdef Matrix summed = Matrix(d.summed + at, 1, errors.columns, 0)
    cdef real* last = summed.values + last_vector(errors.columns)
    cdef Step step
    combine_rows(&errors, d.ones, summed.values if d.continues else NULL, summed.values)
    store(last, keep(load(last), tail_mask(errors.columns)))
    if d.step != NULL:
        step = unpenalized(d.step)
        take_step(&step, &summed, at, 0)


cdef inline void descend(const Descent* d, intp part, intp parts) noexcept nogil:
    """Do one thread's share: some rows of every matrix, and some layers' vectors."""
    cdef const Chunk* chunk = d.chunk
    cdef const Layer* layer
    cdef intp index, first, end, each
    cdef Matrix errors
    for index in range(chunk.network.depth - 1, -1, -1):
        layer = &chunk.network.layers[index]
        if must_stop(chunk, layer):
            return
        first, end = 0, layer.rows
        if parts > 1:
            each = ((layer.rows + parts - 1) // parts + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
            first, end = part * each, min((part + 1) * each, layer.rows)
        if first < end:
            descend_weights(d, index, first, end)
        if part != parts - 1:  # the last share of rows is the smallest
            continue
        errors = Matrix(
            chunk.signals[index].deltas, chunk.rows, layer.sums, chunk.signals[index].sums_stride
        )
        if chunk.network.has_thresholds:
            descend_vector(d, errors, layer.thresholds_at)
        if layer.activation == PRELU:
            errors.values = chunk.signals[index].errors
            descend_vector(d, errors, layer.slopes_at)
