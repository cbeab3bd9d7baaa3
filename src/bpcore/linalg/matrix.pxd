# A matrix, and the order in which its rows are read.
#
# A matrix that is not in the L1 cache is read as a few long, ascending streams that lie far
# apart: rows i, i + gap, i + 2 gap, … together, and then the rows after those. Reading
# neighbouring rows together, or a panel of columns, gets half the L2 cache's bandwidth.

from bpcore.simd.vector cimport REGISTERS, intp, real


cdef struct Matrix:
    real* values
    intp rows, columns, stride


cdef enum:
    # Each stream keeps two values in registers.
    STREAMS = REGISTERS // 4
    # Independent sums that hide the latency of a multiply-add.
    CHAINS = 8


cdef inline intp stream_gap(intp rows, intp streams) noexcept nogil:
    """The rows between streams. A round number would put them all in the same cache sets."""
    cdef intp gap = (rows + streams - 1) // streams
    return gap + 1 if gap % 16 == 0 else gap
