// What the kernels leave to an instruction set, in 512 bits.
#pragma once
#include <immintrin.h>

#define LANES 16
#define INT8_TALLEST 6
#define INT8_PANELS(height) 4
#define INT4_TALLEST 6
#define PARTIAL_BITS 32
#define INT4_PANELS(height) ((height) <= 3 ? 4 : 2)
// On a Zen 5, 288 x 3,072 x 768 took 1.5 ms with 15% live and 3.0 with 30%, against 1.8 for every row.
enum { INT8_SPARSE_SIXTEENTHS = 3, INT8_CAN_SATURATE = false, INT8_WEIGHT_OFFSET = 0 };

#include "../kernels/int4_product.h"
#include "../kernels/int8_product.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(b, a); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Ints add_short_dots(Ints sums, Ints a, Ints b) {
    sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#ifdef __AVX512F__
    __asm__("" : "+v"(sums));  // Or GCC copies each sum to another register and back.
#endif
    return sums;
}
INLINE Ints load_bytes(const int8_t *from) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}
INLINE void store_low_bytes(void *to, Ints x) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE unsigned nonzero_lanes(Ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x); }

INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate) {
    (void)may_saturate;
    sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)levels, (__m512i)weights);
#ifdef __AVX512F__
    __asm__("" : "+v"(sums));  // Or GCC copies each sum to another register and back.
#endif
    return sums;
}

INLINE Ints add_nibble_dots(Ints partial, Ints nibbles, Ints levels) {
    return add_dots(partial, nibbles, levels, false);
}
INLINE Ints add_partial(Ints sums, Ints partial) { return sums + partial; }
