# Reading a sparse matrix a row at a time, scaled but still sparse.
#
# Subtracting a mean turns every zero into some other number. So a scaled row is read as
#     x = s + z,
# where z is the scaled row of zeros, which all rows share, and s is as sparse as the data.
#
# That sum would lose digits in a column whose mean is far from zero. Such columns are *filled*:
# every row's s holds their scaled value, stored or not, and z is zero there.

from libc.math cimport NAN, fabs

from bpcore.data.samples cimport Samples, select_rows
from bpcore.data.source cimport PREFETCH_BYTES, Scaling, Source, scaled, stored_column, stored_value
from bpcore.linalg.sparse cimport SparseVector
from bpcore.runtime.arena cimport Arena, allocate, allocate_zeroed, reserve
from bpcore.simd.vector cimport LANES, inlined, intp, outlined, prefetch, real

cdef enum:
    # A dense product does about this many multiply-adds in the time of one sparse one.
    DENSE_ADVANTAGE = 6
    # A mean of this many scales costs s + z four bits.
    FAR_MEAN = 16


cdef struct SparseRows:
    const Source* source
    real* zeros  # z; NULL if scaling leaves zeros as they are
    intp* filled  # in ascending order
    intp filled_count


cdef struct SparseRow:
    SparseVector entries  # s
    intp stored  # the first so many entries are the matrix's own
    real overlap  # s · z


cdef inline double mean_stored(const Source* source) noexcept nogil:
    return source.starts[source.rows] / <double>max(1, source.rows)


cdef inline bint stays_sparse(const Source* source, intp filled) noexcept nogil:
    """Whether to skip the zeros, or else fill them in a block at a time."""
    if source.starts == NULL:
        return False
    return (mean_stored(source) + filled) * DENSE_ADVANTAGE < source.columns


cdef inline void count_stored(const Samples* samples, intp* counts) noexcept nogil:
    """Count how many of the samples store each column."""
    cdef const Source* source = &samples.inputs
    cdef intp i, row, entry, column
    for i in range(samples.count):
        if select_rows(samples, i, 1, &row):
            for entry in range(source.starts[row], source.starts[row + 1]):
                column = stored_column(source, entry)
                if <size_t>column < <size_t>source.columns:
                    counts[column] += 1


cdef inline int open_sparse_rows(
    SparseRows* rows, Arena* arena, const Source* source, const Samples* learned
) except -1 nogil:
    """`learned` are the samples whose gradient is wanted, or NULL."""
    cdef intp column
    cdef real zero
    rows[0] = SparseRows(source, NULL, NULL, 0)
    if not source.scaling.shifts:
        return 0
    rows.zeros = allocate(arena, source.columns)
    rows.filled = <intp*>allocate_zeroed(arena, source.columns * sizeof(intp))
    # A constant column must get a gradient of exactly zero, since Adam and RPROP would magnify
    # the rounding of s + z. So columns that most samples store are filled too.
    cdef intp* counts = rows.filled  # each is read before the list grows that far
    if learned != NULL:
        count_stored(learned, counts)
    for column in range(source.columns):
        zero = rows.zeros[column] = scaled(&source.scaling, column, 0)
        if fabs(zero) > FAR_MEAN or zero and learned != NULL and 2 * counts[column] > learned.count:
            rows.zeros[column], rows.filled[rows.filled_count] = 0, column
            rows.filled_count += 1
    return 0


cdef inline int open_sparse_row(SparseRow* row, Arena* arena, intp width) except -1 nogil:
    """Make room for every column, stored and then filled. Few of its pages are ever touched."""
    row.entries.count = 0
    row.entries.indices = <intp*>reserve(arena, 2 * width * sizeof(intp))
    row.entries.values = <real*>reserve(arena, (2 * width + LANES) * sizeof(real))
    return 0


cdef inline void append_filled(const SparseRows* rows, intp place, SparseVector* x) noexcept nogil:
    x.indices[x.count] = rows.filled[place]
    x.values[x.count] = scaled(&rows.source.scaling, rows.filled[place], 0)
    x.count += 1


cdef inline void scale_entries(const SparseRows* rows, intp first, SparseRow* row) noexcept nogil:
    cdef const Scaling* scaling = &rows.source.scaling
    cdef SparseVector* x = &row.entries
    cdef intp i, column, place = 0
    cdef double value, overlap = 0
    for i in range(row.stored):
        column, value = x.indices[i], stored_value(rows.source, first + i)
        while place < rows.filled_count and rows.filled[place] < column:
            append_filled(rows, place, x)
            place += 1
        if place < rows.filled_count and rows.filled[place] == column:
            x.values[i] = scaled(scaling, column, value)
            place += 1
        else:
            x.values[i] = <real>(value * scaling.inverse[column])
            if rows.zeros != NULL:
                overlap += x.values[i] * rows.zeros[column]
    for place in range(place, rows.filled_count):
        append_filled(rows, place, x)
    row.overlap = <real>overlap


cdef inline inlined prefetch_sparse_row(const Source* source, intp number) noexcept nogil:
    """Ask for the start of a row early, since the reads of weights would hold it up."""
    cdef intp offset, first = source.starts[number]
    cdef intp index_bytes = 4 if source.short_indices else sizeof(intp)
    for offset in range(0, PREFETCH_BYTES, 64):
        prefetch(<const char*>source.indices + first * index_bytes + offset)
        prefetch(source.data + first * source.element_bytes + offset)


cdef inline outlined read_sparse_row(
    const SparseRows* rows, intp number, SparseRow* row
) noexcept nogil:
    """The indices are the user's own and may have changed, so a bad one makes the row NaN."""
    cdef Source source = rows.source[0]
    cdef intp i, first = source.starts[number]
    cdef intp count = min(source.starts[number + 1] - first, source.columns)
    cdef intp* columns = row.entries.indices
    cdef real* values = row.entries.values
    cdef size_t largest = 0
    for i in range(count):
        columns[i] = stored_column(&source, first + i)
        largest = max(largest, <size_t>columns[i])
    row.stored, row.entries.count, row.overlap = count, count, 0
    if largest >= <size_t>source.columns:
        row.stored, row.entries.count, columns[0], values[0] = 1, 1, 0, NAN
    elif source.scaling.mean != NULL:
        scale_entries(rows, first, row)
    else:
        for i in range(count):
            values[i] = <real>stored_value(&source, first + i)
