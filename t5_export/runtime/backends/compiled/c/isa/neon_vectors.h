// What the kernels leave to an instruction set, on 64-bit Arm, but for `add_dots` and INT8_WEIGHT_OFFSET.
#pragma once
#include <arm_neon.h>

#define LANES 4
#define INT8_TALLEST 4
#define INT8_PANELS(height) ((height) <= 2 ? 2 : 1)
#define INT4_TALLEST 4
#define PARTIAL_BITS 32
#define INT4_PANELS(height) ((height) == 1 ? 2 : 1)
enum { INT8_SPARSE_SIXTEENTHS = 3, INT8_CAN_SATURATE = false };

#include "../kernels/int4_product.h"
#include "../kernels/int8_product.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Ints nearest(Floats x) { return vcvtnq_s32_f32(x); }
INLINE Ints add_short_dots(Ints sums, Ints a, Ints b) {
    return vmlal_s16(vmlal_s16(sums, vmovn_s32(a), vmovn_s32(b)), vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}
INLINE unsigned nonzero_lanes(Ints x) { return vaddvq_s32((x != 0) & (Ints){1, 2, 4, 8}); }

INLINE Ints load_bytes(const int8_t *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_bytes(from)))));
}

INLINE void store_low_bytes(void *to, Ints x) {
    uint32_t four = ((Words)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)vdupq_n_u32(0x0C080400)))[0];
    memcpy(to, &four, sizeof four);
}

INLINE Ints add_nibble_dots(Ints partial, Ints nibbles, Ints levels) {
    return vdotq_s32(partial, (int8x16_t)nibbles, (int8x16_t)levels);
}

INLINE Ints add_partial(Ints sums, Ints partial) { return sums + partial; }
