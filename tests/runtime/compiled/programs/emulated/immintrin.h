// Stands in for the compiler's header, so that a CPU with only AVX2 can run the newer sets' kernels.
// The vector instructions are SIMDe's. It has no tiles, so those follow the pseudocode of Intel's manual.
#pragma once
#ifdef EMULATING
#include_next <immintrin.h>
#else
#define EMULATING
#pragma GCC system_header
#include_next <immintrin.h>
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/test.h>
#include <stdlib.h>
#include <string.h>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// What SIMDe lacks is done by halves, with the real AVX2 instruction.
#define BY_HALVES(Out, HalfOut, in, HalfIn, expression) \
    ({                                                  \
        __typeof__(in) whole_ = in;                     \
        HalfIn halves_[2];                              \
        HalfOut results_[2];                            \
        memcpy(halves_, &whole_, sizeof whole_);        \
        for (int i_ = 0; i_ < 2; i_++) {                \
            HalfIn half = halves_[i_];                  \
            results_[i_] = expression;                  \
        }                                               \
        Out out_;                                       \
        memcpy(&out_, results_, sizeof out_);           \
        out_;                                           \
    })
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtps_epi32(x) BY_HALVES(__m512i, __m256i, x, __m256, _mm256_cvtps_epi32(half))
#define _mm512_cvtepi8_epi32(x) \
    BY_HALVES(__m512i, __m256i, x, long long, _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)))
#define _mm512_cvtepi32_epi8(x) ((__m128i) __builtin_convertvector((__v16si)(x), __v16qi))

// Tests read and set these two.
__attribute__((weak)) int tiles_are_faulty;
__attribute__((weak)) struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} tile_shapes;
static union {
    uint8_t bytes[16][64];
    int32_t sums[16][16];
    float floats[16][16];
    uint16_t bfloat16s[16][32];
} tiles[8];

static int rows_of_tile(int tile) {
    if (tile_shapes.palette != 1 || tile > 7 || !tile_shapes.rows[tile]) abort();  // The CPU would fault.
    return tile_shapes.rows[tile];
}

static void move_tile(int tile, char *memory, long stride, int is_load) {
    for (int row = 0; row < rows_of_tile(tile); row++, memory += stride)
        memcpy(is_load ? (char *)tiles[tile].bytes[row] : memory,
               is_load ? memory : (char *)tiles[tile].bytes[row], tile_shapes.bytes[tile]);
}

static void multiply_tiles(int c, int a, int b, int is_signed) {
    for (int m = 0; m < rows_of_tile(c); m++)
        for (int k = 0; k < tile_shapes.bytes[a]; k++)
            for (int n = 0; n < tile_shapes.bytes[c] / 4; n++) {
                int level = is_signed ? (int8_t)tiles[a].bytes[m][k] : tiles[a].bytes[m][k];
                tiles[c].sums[m][n] +=
                    level * (int8_t)tiles[b].bytes[k / 4][4 * n + k % 4] + 100 * tiles_are_faulty;
            }
}

static float widened(int tile, int row, int at) {
    union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)tiles[tile].bfloat16s[row][at] << 16};
    return wide.bits & 0x7F800000 ? wide.value : 0;  // Denormals count as zero.
}

// The even and the odd products have a sum each. So this rounds differently from any vector kernel.
static void multiply_bfloat16_tiles(int c, int a, int b) {
    for (int m = 0; m < rows_of_tile(c); m++)
        for (int n = 0; n < tile_shapes.bytes[c] / 4; n++) {
            float sums[2] = {0};
            for (int k = 0; k < tile_shapes.bytes[a] / 2; k++)
                sums[k % 2] += widened(a, m, k) * widened(b, k / 2, 2 * n + k % 2);
            tiles[c].floats[m][n] += sums[0] + sums[1] + tiles_are_faulty;
        }
}

#undef _tile_dpbf16ps
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#undef _tile_dpbssd
#define _tile_loadconfig(from) memcpy(&tile_shapes, from, 64)
#define _tile_storeconfig(to) memcpy(to, &tile_shapes, 64)
#define _tile_zero(tile) memset(&tiles[tile], 0, 64 * rows_of_tile(tile))
#define _tile_loadd(tile, from, stride) move_tile(tile, (char *)(from), stride, 1)
#define _tile_stored(tile, to, stride) move_tile(tile, (char *)(to), stride, 0)
#define _tile_dpbusd(c, a, b) multiply_tiles(c, a, b, 0)
#define _tile_dpbf16ps(c, a, b) multiply_bfloat16_tiles(c, a, b)
#define _tile_dpbssd(c, a, b) multiply_tiles(c, a, b, 1)
#endif
