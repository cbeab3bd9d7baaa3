# Dropout. Each mask value is a hash of where and when it is, so no mask is stored, and
# neither threads nor the kernel in use can change it.

from libc.stdint cimport uint32_t

from bpcore.simd.vector cimport intp, outlined, real


cdef struct Dropout:
    uint32_t key  # of the seed and the step
    uint32_t below  # hashes under this are dropped; 0 for no dropout
    real scale


cdef inline uint32_t hash_counter(uint32_t key, uint32_t counter) noexcept nogil:
    """MurmurHash3's finaliser over a Weyl sequence."""
    cdef uint32_t bits = key + counter * <uint32_t>0x9E3779B9U
    bits = (bits ^ (bits >> 16)) * <uint32_t>0x85EBCA6BU
    bits = (bits ^ (bits >> 13)) * <uint32_t>0xC2B2AE35U
    return bits ^ (bits >> 16)


cdef inline Dropout dropout_at(double probability, uint32_t seed, uint32_t step) noexcept nogil:
    cdef uint32_t below = <uint32_t>(probability * 4294967296.0)
    return Dropout(hash_counter(seed, step), below, <real>(1 / (1 - probability)))


cdef inline outlined apply_dropout(
    Dropout dropout, intp layer, intp first_row, intp rows, intp columns, intp stride,
    const real* source, real* target,
) noexcept nogil:
    """Mask some rows of a batch: outputs on the way forward, and their errors on the way back."""
    cdef uint32_t key, layer_key = hash_counter(dropout.key, <uint32_t>layer)
    cdef intp row, column
    cdef real factor
    for row in range(rows):
        key = hash_counter(layer_key, <uint32_t>(first_row + row))
        for column in range(columns):
            factor = dropout.scale if hash_counter(key, <uint32_t>column) >= dropout.below else 0
            target[row * stride + column] = factor * source[row * stride + column]
