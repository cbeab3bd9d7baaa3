# The first layer's two products with a chunk of sparse rows.

from libc.string cimport memset

from bpcore.batch.chunk cimport Chunk, Span
from bpcore.batch.workspace cimport Workspace
from bpcore.data.sparse_rows cimport SparseRow, prefetch_sparse_row, read_sparse_row
from bpcore.linalg.matrix cimport Matrix
from bpcore.linalg.sparse cimport SparseVector
from bpcore.model.network cimport Layer
from bpcore.model.sparse_layer cimport add_scaled, sparse_sums
from bpcore.simd.vector cimport intp, outlined, real


cdef inline outlined sparse_sums_of_rows(
    const Chunk* chunk, Span span, Matrix sums, const Workspace* workspace
) noexcept nogil:
    cdef const intp* numbers = chunk.row_numbers + span.first
    cdef SparseRow row = workspace.row, coming = workspace.coming
    cdef intp i
    read_sparse_row(&chunk.sparse.rows, numbers[0], &coming)
    for i in range(span.rows):
        row, coming = coming, row
        coming.entries.count = 0
        if i + 3 < span.rows:
            prefetch_sparse_row(chunk.source, numbers[i + 3])
        if i + 1 < span.rows:
            read_sparse_row(&chunk.sparse.rows, numbers[i + 1], &coming)
        sparse_sums(chunk.sparse, &row, &coming, sums.values + i * sums.stride)


cdef inline const real* first_deltas(const Chunk* chunk, intp row) noexcept nogil:
    return chunk.signals.deltas + row * chunk.signals.sums_stride


cdef inline outlined add_shift_errors(
    const Chunk* chunk, real* errors, bint continues, const Workspace* workspace
) noexcept nogil:
    """Sum the errors of q and a."""
    cdef Matrix shift = chunk.sparse.shift
    cdef SparseRow row = workspace.row
    cdef intp i
    if not continues:
        memset(errors, 0, shift.rows * shift.stride * sizeof(real))
    for i in range(chunk.rows):
        read_sparse_row(&chunk.sparse.rows, chunk.row_numbers[i], &row)
        add_scaled(errors, 1, first_deltas(chunk, i), row.overlap, shift.columns)
        add_scaled(errors + shift.stride, 1, first_deltas(chunk, i), 1, shift.columns)


cdef inline outlined add_sparse_errors(
    const Chunk* chunk, real* matrix, intp first, intp end, const Workspace* workspace
) noexcept nogil:
    """Add Σ δ sᵀ to the rows of a matrix like the weights, from `first` up to `end`."""
    cdef const Layer* layer = chunk.sparse.layer
    cdef SparseRow row = workspace.row
    cdef SparseVector x
    cdef const real* deltas
    cdef intp i, entry, line
    for i in range(chunk.rows):
        read_sparse_row(&chunk.sparse.rows, chunk.row_numbers[i], &row)
        x, deltas = row.entries, first_deltas(chunk, i)
        if layer.by_neuron:
            for line in range(first, end):
                for entry in range(x.count):
                    matrix[line * layer.stride + x.indices[entry]] += x.values[entry] * deltas[line]
            continue
        for entry in range(x.count):
            line = x.indices[entry]
            if first <= line < end:
                add_scaled(matrix + line * layer.stride, 1, deltas, x.values[entry], layer.sums)
