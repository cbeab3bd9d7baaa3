# The first layer's two products, for inputs that are mostly zero.

from bpcore.data.source cimport Source
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.network cimport THRESHOLDS, Layer
from bpcore.simd.vector cimport intp, outlined, real

cdef enum:
    # A dense product does about this many multiply-adds in the time of one sparse one.
    DENSE_ADVANTAGE = 6


cdef inline bint stays_sparse(const Source* source) noexcept nogil:
    """Whether to skip the zeros, or else fill them in a block at a time. Scaling fills them."""
    if source.starts == NULL or source.scaling.mean != NULL:
        return False
    return source.starts[source.rows] / <double>source.rows * DENSE_ADVANTAGE < source.columns


cdef inline void add_scaled(
    real* target, intp target_step, const real* values, intp step, real factor, intp count
) noexcept nogil:
    cdef intp i
    for i in range(count):
        target[i * target_step] += factor * values[i * step]


cdef inline outlined sparse_sums(
    const Layer* layer, const real* parameters, const Source* source, const intp* row_numbers,
    Matrix sums,
) noexcept nogil:
    cdef const double* values = <const double*>source.data
    cdef const real* weights = parameters + layer.weights.at
    cdef const real* thresholds = parameters + layer.vectors[THRESHOLDS].at
    cdef intp row, entry, column, i
    cdef real* target
    for row in range(sums.rows):
        target = sums.values + row * sums.stride
        for i in range(layer.sums):
            target[i] = thresholds[i]
        for entry in range(source.starts[row_numbers[row]], source.starts[row_numbers[row] + 1]):
            column = source.indices[entry]
            if layer.by_neuron:
                add_scaled(
                    target, 1, weights + column, layer.stride, <real>values[entry], layer.sums
                )
            else:
                add_scaled(
                    target, 1, weights + column * layer.stride, 1, <real>values[entry], layer.sums
                )


cdef inline outlined add_sparse_errors(
    const Layer* layer, const Source* source, const intp* row_numbers, Matrix deltas, real* summed,
    intp first, intp end,
) noexcept nogil:
    """Add Σ δ xᵀ to the rows of the layer's matrix in `summed`, from `first` up to `end`."""
    cdef const double* values = <const double*>source.data
    cdef real* matrix = summed + layer.weights.at
    cdef const real* delta
    cdef intp row, entry, column
    for row in range(deltas.rows):
        delta = deltas.values + row * deltas.stride
        for entry in range(source.starts[row_numbers[row]], source.starts[row_numbers[row] + 1]):
            column = source.indices[entry]
            if layer.by_neuron:
                add_scaled(
                    matrix + first * layer.stride + column, layer.stride, delta + first, 1,
                    <real>values[entry], end - first,
                )
            elif first <= column < end:
                add_scaled(
                    matrix + column * layer.stride, 1, delta, 1, <real>values[entry], layer.sums
                )
