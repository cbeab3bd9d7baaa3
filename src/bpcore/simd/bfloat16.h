/* Pairs of bfloat16 values, two to a lane of `vec`. Only the AVX-512 float32 build has them. */
#ifndef BP_BFLOAT16_H
#define BP_BFLOAT16_H

#include "vector.h"

#if defined(__AVX512BF16__) && VECTOR_BYTES == 64 && REAL_BYTES == 4
#define HAS_BFLOAT16 1

/* Both round to nearest even. The first pairs neighbouring lanes, and the second the two
 * vectors' lanes with each other. */
PRIMITIVE vec pair_neighbours(vec first, vec next) { return (vec)_mm512_cvtne2ps_pbh(next, first); }
PRIMITIVE vec pair_lanes(vec a, vec b) {
    const vec_bits lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vec_bits halves = lane | (lane + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)halves, (__m512i)pair_neighbours(a, b));
}

/* Unlike `splat`, this does no arithmetic on bits that are not a real. */
PRIMITIVE vec splat_pair(const real *pair) { return _mm512_set1_ps(*pair); }
PRIMITIVE vec madd_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
#else
#define HAS_BFLOAT16 0
#define pair_neighbours(first, next) (__builtin_trap(), (void)(next), first)
#define pair_lanes(a, b) (__builtin_trap(), (void)(b), a)
#define splat_pair(pair) (__builtin_trap(), splat(*(pair)))
#define madd_pairs(a, b, c) (__builtin_trap(), madd(a, b, c))
#endif

#endif
