// x86 with AVX2 and its 256-bit dot products, such as Alder Lake.
#include "../kernels.h"

#if defined(__AVXVNNI__) || defined(EMULATED)
#define LANES 8
#define INT8_TALLEST 6
#define INT8_PANELS WIDEST
#define INT4_TALLEST 4
#define PARTIAL_BITS 32
#define INT4_PANELS(height) ((height) == 1 ? 4 : (height) == 2 ? 2 : 1)
// On a Zen 5, 144 x 3,072 x 768 took 1.7 ms with 15% live and 2.5 with 22%, against 1.9 to 2.4 for every row.
enum { INT8_SPARSE_SIXTEENTHS = 3, INT8_CAN_SATURATE = false, INT8_WEIGHT_OFFSET = 0 };

#include "../kernels/int4_product.h"
#include "../kernels/int8_product.h"
#include "avx2_vectors.h"

INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate) {
    (void)may_saturate;
    sums = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)levels, (__m256i)weights);
    __asm__("" : "+x"(sums));  // Or GCC copies each sum to another register and back.
    return sums;
}

INLINE Ints add_nibble_dots(Ints partial, Ints nibbles, Ints levels) {
    return add_dots(partial, nibbles, levels, false);
}
INLINE Ints add_partial(Ints sums, Ints partial) { return sums + partial; }

const Kernels avx_vnni_kernels = {"avx_vnni", &avx2_floats, multiply_int8, multiply_int4, multiply_estimates};
#else
const Kernels avx_vnni_kernels = {.name = "avx_vnni"};
#endif
