// What ../kernels/vectors.h leaves to an instruction set, in 256 bits.
#pragma once
#include <immintrin.h>

#include "../kernels/vectors.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(b, a); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Ints add_short_dots(Ints sums, Ints a, Ints b) {
    sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums));  // Or GCC regroups a tile's additions, and runs out of registers.
    return sums;
}
INLINE Ints load_bytes(const int8_t *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from));
}
INLINE unsigned nonzero_lanes(Ints x) { return _mm256_movemask_ps((Floats)(x == 0)) ^ 0xFF; }

INLINE void store_low_bytes(void *to, Ints x) {
    __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    _mm_storel_epi64(
        to, _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
}
