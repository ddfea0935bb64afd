// 64-bit Arm with dot products: Graviton 2, Ampere, Apple's chips, and later.
#include "../kernels.h"

#ifdef __ARM_FEATURE_DOTPROD
// Both factors of its dot product must be signed or both unsigned, so the weights are made unsigned.
enum { INT8_WEIGHT_OFFSET = 128 };

#include "neon_vectors.h"

#include "../kernels/floats.h"

INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate) {
    (void)may_saturate;
    return (Ints)vdotq_u32((uint32x4_t)sums, (uint8x16_t)levels, (uint8x16_t)weights ^ 0x80);
}

const FloatKernels neon_floats = FLOAT_KERNELS;
const Kernels neon_dot_kernels = {"neon_dot", &neon_floats, multiply_int8, multiply_int4, multiply_estimates};
#else
const Kernels neon_dot_kernels = {.name = "neon_dot"};
#endif
