// A quicker int8 product for AVX2, with the same results.
//
// Half of the usual kernel's multiplications only widen 16-bit sums to 32 bits. This one widens once for a
// group of lines. Its sums may wrap around meanwhile, and come out right if the true sum fits 16 bits. By the
// Cauchy-Schwarz inequality it does if the levels' length times the weights' length does, which is checked
// for each group.
//
// A column has two such sums, for the first and the second pair of each line's four rows.
#pragma once
#include <immintrin.h>

#include "../kernels/int8_product.h"

enum { SQUARES_SHIFT = 4, FEWEST_NARROW_ROWS = 3 };

// Of the squares of the 32 bytes' magnitudes: those of first pairs in even lanes, and of second pairs in odd
// lanes.
INLINE __m256i squares_of_pairs(__m256i magnitudes, bool high) {
    __m256i zero = _mm256_setzero_si256();
    __m256i wide = high ? _mm256_unpackhi_epi8(magnitudes, zero) : _mm256_unpacklo_epi8(magnitudes, zero);
    return _mm256_madd_epi16(wide, wide);
}

static void measure_panel(const Matrix *matrix, size_t panel) {
    size_t groups = matrix->lines / GROUP_LINES;
    for (size_t group = 0; group < groups; group++) {
        const __m256i *weights =
            (const __m256i *)(matrix->panels + (panel * groups + group) * GROUP_LINES * LINE);
        __m256i most = _mm256_set1_epi32(1);
        UNROLLED (v, 2) {
            __m256i sums = _mm256_setzero_si256(), squares[2] = {sums, sums};
            UNROLLED (line, GROUP_LINES) {
                __m256i w = weights[2 * line + v];
                sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(_mm256_set1_epi8(1), w));
                UNROLLED (high, 2)
                    squares[high] =
                        _mm256_add_epi32(squares[high], squares_of_pairs(_mm256_abs_epi8(w), high));
            }
            ((__m256i *)matrix->group_sums)[(panel * groups + group) * 2 + v] = sums;
            most = _mm256_max_epi32(most, _mm256_max_epi32(squares[0], squares[1]));
        }
        UNROLLED (pair, 2) {
            Ints m = (Ints)most;
            int largest = max(max(m[pair], m[pair + 2]), max(m[pair + 4], m[pair + 6]));
            matrix->group_limits[(panel * groups + group) * 2 + pair] =
                min(INT16_MAX * INT16_MAX / largest >> SQUARES_SHIFT, UINT16_MAX);
        }
    }
}

static void measure_strip(const Matrix *matrix, int strip) {
    UNROLLED (p, STRIP / PANEL) measure_panel(matrix, (size_t)strip * (STRIP / PANEL) + p);
}

static void measure_row(const Matrix *matrix, const Operand *input, int row) {
    const __m256i *levels = (const __m256i *)(input->levels + row * input->stride),
                  zero = _mm256_set1_epi8(input->zero);
    uint16_t *squares = input->group_squares + row * (input->stride / 16);
    for (int group = 0; group < matrix->lines / GROUP_LINES; group++) {
        __m256i sizes = _mm256_subs_epu8(levels[group], zero) | _mm256_subs_epu8(zero, levels[group]);
        Ints sums = (Ints)squares_of_pairs(sizes, false) + (Ints)squares_of_pairs(sizes, true);
        sums += (Ints)_mm256_permute2x128_si256((__m256i)sums, (__m256i)sums, 1);
        sums = (sums + (Ints)_mm256_shuffle_epi32((__m256i)sums, 0x4E) + (1 << SQUARES_SHIFT) - 1) >>
               SQUARES_SHIFT;
        UNROLLED (pair, 2) squares[2 * group + pair] = sums[pair];
    }
}

// A bit for each of `count` groups, up to 64, whose sums might not fit.
INLINE uint64_t risky_groups(const Tile *tile, int height, size_t first, int count) {
    const Operand *input = tile->product->input;
    const Matrix *matrix = tile->product->matrix;
    const uint16_t *limits =
        matrix->group_limits + 2 * ((size_t)tile->column / PANEL * (matrix->lines / GROUP_LINES) + first);
    const uint16_t *squares = input->group_squares + tile->row * (input->stride / 16) + 2 * first;
    uint64_t risky = 0;
    for (int i = 0; i < count; i += LANES) {
        __m256i most = _mm256_setzero_si256();
        UNROLLED (r, height)
            most = _mm256_max_epu16(most, (__m256i)load_ints(squares + r * (input->stride / 16) + 2 * i));
        risky |= (uint64_t)nonzero_lanes((Ints)_mm256_subs_epu16(most, (__m256i)load_ints(limits + 2 * i)))
                 << i;
    }
    return risky;
}

// A tile is one panel wide.
INLINE void add_group(const Tile *tile, int height, size_t group, bool is_narrow, Ints sums[4][2]) {
    const Operand *input = tile->product->input;
    const Matrix *matrix = tile->product->matrix;
    size_t stride = input->stride, pace = tile->pace, done = group * GROUP_LINES - tile->line;
    const uint8_t *levels[4];
    UNROLLED (r, height) {
        levels[r] = input->levels + (tile->row + r) * stride + group * GROUP_LINES * 4;
        __asm__("" : "+r"(levels[r]));  // Or GCC works out all 32 addresses beforehand, and spills them.
    }
    const uint8_t *weights = first_weights(tile) + done * LINE;
    const __m256i *own = (const __m256i *)matrix->group_sums +
                         2 * ((size_t)tile->column / PANEL * (matrix->lines / GROUP_LINES) + group);
    uintptr_t ahead = (uintptr_t)first_weights(tile) + tile->lead + done * pace;
    prefetch(own, tile->lead / GROUP_LINES);
    Ints group_sums[4][2];
    UNROLLED (v, 2) {  // Starting here takes the levels' zero out.
        __m256i minus_zero = _mm256_set1_epi16(-input->zero);
        Ints start = (Ints)(is_narrow ? _mm256_mullo_epi16(own[v], minus_zero)
                                      : _mm256_madd_epi16(own[v], minus_zero));
        UNROLLED (r, height) group_sums[r][v] = start;
    }
    UNROLLED (line, GROUP_LINES) {
        Ints w[] = {in_order(load_ints(weights + line * LINE)),
                    in_order(load_ints(weights + line * LINE + 32))};
        prefetch((const void *)ahead, 0), ahead += pace;
        __asm__("" : "+r"(ahead));
        UNROLLED (r, height)
            UNROLLED (v, 2)
                group_sums[r][v] = (is_narrow ? add_nibble_dots : add_pairs)(
                    group_sums[r][v], splat_bytes(levels[r] + line * 4), w[v]);
    }
    UNROLLED (r, height)
        UNROLLED (v, 2)
            sums[r][v] =
                is_narrow ? add_partial(sums[r][v], group_sums[r][v]) : sums[r][v] + group_sums[r][v];
}

INLINE void narrow_tile(const Tile *tile, int height) {
    Ints sums[4][2];
    UNROLLED (r, height)
        UNROLLED (v, 2) sums[r][v] = earlier_sum(tile, r, v * LANES);
    int end = (tile->line + tile->lines) / GROUP_LINES;
    for (int first = tile->line / GROUP_LINES; first < end; first += 64) {
        int count = min(end - first, 64);
        uint64_t all = UINT64_MAX >> (64 - count), risky = all & risky_groups(tile, height, first, count);
        for (uint64_t left = all & ~risky; left; left &= left - 1)
            add_group(tile, height, first + __builtin_ctzll(left), true, sums);
        for (; risky; risky &= risky - 1)
            add_group(tile, height, first + __builtin_ctzll(risky), false, sums);
    }
    put_int8(tile, height, 2, (const Ints *)sums, 2, 0);
}

INLINE void quickest_tile(const Tile *tile, int height, int panels, bool may_saturate) {
    if (height >= FEWEST_NARROW_ROWS)
        narrow_tile(tile, height);
    else
        int8_tile(tile, height, panels, may_saturate);
}

static void multiply_int8_narrowly(const Product *product, Part part) {
    const Matrix *matrix = product->matrix;
    if (part.rows < FEWEST_NARROW_ROWS || !matrix->group_sums || matrix->may_saturate) {
        multiply_int8(product, part);
        return;
    }
    COVER_ROWS(quickest_tile, 4, INT8_PANELS, product, part, false)
}
