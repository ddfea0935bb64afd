// Plain C, for any CPU. Every other instruction set is held to its results.
#include "../kernels.h"

#define LANES 4
#define INT8_TALLEST 4
#define INT8_PANELS(height) 1
#define INT4_TALLEST 4
#define PARTIAL_BITS 16
#define INT4_PANELS(height) 1
enum { INT8_SPARSE_SIXTEENTHS = 7, INT8_CAN_SATURATE = false, INT8_WEIGHT_OFFSET = 0 };

#include "../kernels/floats.h"
#include "../kernels/int4_product.h"
#include "../kernels/int8_product.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats larger(Floats a, Floats b) { return where(b > a, b, a); }

// Adding 1.5 x 2^23 leaves a float no bits for a fraction.
INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + 0x1.8p23f) - 0x4B400000); }

INLINE Ints low_shorts(Ints x) { return (Ints)((Words)x << 16) >> 16; }
INLINE Ints add_short_dots(Ints sums, Ints a, Ints b) {
    return (Ints)((Words)sums + (Words)(low_shorts(a) * low_shorts(b)) + (Words)((a >> 16) * (b >> 16)));
}

INLINE Ints load_bytes(const int8_t *from) { return (Ints){from[0], from[1], from[2], from[3]}; }
INLINE void store_low_bytes(void *to, Ints x) {
    UNROLLED (i, LANES) ((uint8_t *)to)[i] = x[i];
}

INLINE unsigned nonzero_lanes(Ints x) {
    return (x[0] != 0) | (x[1] != 0) << 1 | (x[2] != 0) << 2 | (x[3] != 0) << 3;
}

// The even or the odd bytes of a vector, each in 16 bits.
INLINE Shorts unsigned_bytes(Ints x, bool odd) {
    return (Shorts)(odd ? (UnsignedShorts)x >> 8 : (UnsignedShorts)x & 255);
}
INLINE Shorts signed_bytes(Ints x, bool odd) {
    return (Shorts)(odd ? (UnsignedShorts)x : (UnsignedShorts)x << 8) >> 8;
}
INLINE Ints add_partial(Ints sums, Ints partial) { return sums + low_shorts(partial) + (partial >> 16); }

INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate) {
    (void)may_saturate;
    UNROLLED (odd, 2)
        sums = add_partial(sums, (Ints)(unsigned_bytes(levels, odd) * signed_bytes(weights, odd)));
    return sums;
}

INLINE Ints add_nibble_dots(Ints partial, Ints nibbles, Ints levels) {
    UNROLLED (odd, 2)
        partial = (Ints)((Shorts)partial + unsigned_bytes(nibbles, odd) * signed_bytes(levels, odd));
    return partial;
}

static const FloatKernels floats = FLOAT_KERNELS;
const Kernels generic_kernels = {"generic", &floats, multiply_int8, multiply_int4, multiply_estimates};
