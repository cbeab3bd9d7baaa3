# The values of some samples on their way through one layer, and what activations and losses
# may assume about them. An error is minus the loss's derivative by a value.

from bpcore.simd.vector cimport LANES, inlined, intp, real, store, store_first, vec

cdef enum:
    # How many vectors of parameters an activation may have, such as PReLU's slopes.
    MOST_OWN_VECTORS = 3


cdef struct Signals:
    intp rows
    real* sums
    real* deltas  # the sums' errors
    intp sums_stride
    # These all have a value for each neuron, and rows that are `stride` apart.
    real* outputs
    real* errors  # the outputs' errors
    real* vector_errors[MOST_OWN_VECTORS]  # of the activation's own parameters
    real* scratch  # may be the outputs, if there is only one row
    intp stride
    # A backward pass follows, and nothing else reads the sums, so slopes may take their place.
    bint keeps_slopes


cdef inline inlined store_within(real* buffer, intp at, intp end, vec value) noexcept nogil:
    """Store part of a row. It may run into the next row, which is still to be written, but
    not past `end`, where another thread's rows begin."""
    if at + LANES <= end:
        store(buffer + at, value)
    else:
        store_first(buffer + at, value, end - at)
