# A lane can hold a pair of bfloat16 values in place of one float32. These may be called only
# if the build HAS_BFLOAT16 and the CPU has the instructions.

from bpcore.simd.vector cimport real, vec


cdef extern from "simd/bfloat16.h" nogil:
    enum:
        HAS_BFLOAT16

    vec pair_neighbours(vec first, vec following)
    vec pair_lanes(vec a, vec b)
    vec splat_pair(const real* pair)
    vec madd_pairs(vec a, vec b, vec c)  # c + both products of each lane, in float32
