// x86 with AVX2, FMA and F16C.
#include "../kernels.h"

#ifdef __AVX2__
#include <immintrin.h>

#define LANES 8
#define INT8_TALLEST 4
#define INT8_PANELS(height) ((height) == 1 ? 4 : (height) == 2 ? 2 : 1)
#define INT4_TALLEST 4
#define PARTIAL_BITS 16
#define INT4_PANELS(height) ((height) == 1 ? 2 : 1)
// On a Zen 5, 144 x 3,072 x 768 took 3.3 ms with 22% live and 4.3 with 29%, against 4.4 for every row.
enum { INT8_SPARSE_SIXTEENTHS = 4, INT8_CAN_SATURATE = true, INT8_WEIGHT_OFFSET = 0 };

#include "../kernels/floats.h"
#include "../kernels/int4_product.h"
#include "../kernels/int8_product.h"
#include "avx2_vectors.h"

// Without this the compiler regroups a tile's additions, and runs out of registers.
INLINE Ints in_order(Ints x) {
    __asm__("" : "+x"(x));
    return x;
}

INLINE Ints add_partial(Ints sums, Ints partial) {
    return sums + (Ints)_mm256_madd_epi16((__m256i)partial, _mm256_set1_epi16(1));
}

INLINE Ints add_pairs(Ints sums, Ints levels, Ints weights) {
    return in_order(add_partial(sums, (Ints)_mm256_maddubs_epi16((__m256i)levels, (__m256i)weights)));
}

// The instruction adds each two products in 16 bits. Where they might not fit, it gets one at a time.
INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate) {
    if (!may_saturate) return add_pairs(sums, levels, weights);
    return add_pairs(add_pairs(sums, levels, weights & 0x00FF00FF), levels, weights & ~0x00FF00FF);
}

// A block's 16 products of at most 15 x 127 fit 16 bits.
INLINE Ints add_nibble_dots(Ints partial, Ints nibbles, Ints levels) {
    return in_order(
        (Ints)_mm256_add_epi16((__m256i)partial, _mm256_maddubs_epi16((__m256i)nibbles, (__m256i)levels)));
}

#include "avx2_narrow_sums.h"

const FloatKernels avx2_floats = FLOAT_KERNELS;
const Kernels avx2_kernels = {"avx2",        &avx2_floats,       multiply_int8_narrowly,
                              multiply_int4, multiply_estimates, measure_strip,
                              measure_row};
#else
const Kernels avx2_kernels = {.name = "avx2"};
#endif
