# A training set: which rows come next, and their targets and weights.

from libc.string cimport memset

from bpcore.losses cimport Objective
from bpcore.rows cimport Matrix
from bpcore.source cimport Source, gather
from bpcore.vector cimport intp, real


cdef struct Samples:
    Source inputs, targets
    const intp* labels  # in place of the targets, or NULL
    const double* weights  # or NULL
    const intp* order  # or NULL
    intp count


cdef inline bint pick(const Samples* samples, intp first, intp count, intp* picked) noexcept nogil:
    """Write the row numbers of a block; False if one is out of range."""
    cdef bint bad = False
    cdef intp i
    for i in range(count):
        picked[i] = first + i if samples.order == NULL else samples.order[first + i]
        bad |= <size_t>picked[i] >= <size_t>samples.inputs.rows
    return not bad


cdef inline double gather_weights(
    const Samples* samples, const intp* picked, intp count, double* weights
) noexcept nogil:
    """Fill `weights` if the samples have any, and return their total."""
    cdef double total = 0
    cdef intp i
    if samples.weights == NULL:
        return count
    for i in range(count):
        weights[i] = samples.weights[picked[i]]
        total += weights[i]
    return total


cdef inline bint gather_targets(
    const Samples* samples, const Objective* objective, const intp* picked, Matrix block
) noexcept nogil:
    """Fill an unpadded block; False for a label or a target out of range. NaN shows in the loss."""
    cdef intp i, label
    cdef real low = objective.low, high = objective.high
    cdef bint bad = False
    if samples.labels == NULL:
        gather(&samples.targets, picked, block)
        for i in range(block.rows * block.columns):
            bad |= (block.values[i] < low) | (block.values[i] > high)
        return not bad
    memset(block.values, 0, block.rows * block.columns * sizeof(real))
    for i in range(block.rows):
        label = samples.labels[picked[i]]
        if <size_t>label >= <size_t>block.columns:
            return False
        block.values[i * block.columns + label] = 1
    return True
