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

enum {
    SQUARES_SHIFT = 4,
    FEWEST_NARROW_ROWS = 3,
    // A lone tile reads one panel at a time. On a Zen 3, 4 x 512 x 2,048 ran at 68, 81, 84 and 77 G
    // multiply-adds a second with leads of 0.5, 2, 4 and 8 KB.
    LEAST_LEAD = 64 * LINE,
};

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

// What a tile, one panel wide, reads from its first group on.
typedef struct {
    const uint8_t *levels[4], *weights;
    const __m256i *weight_sums;
    const uint16_t *squares, *limits;
    size_t squares_stride, lead, pace;
    __m256i minus_zero;
} Groups;

INLINE Groups groups_of(const Tile *tile, int height) {
    const Operand *input = tile->product->input;
    const Matrix *matrix = tile->product->matrix;
    size_t first = (size_t)tile->line / GROUP_LINES, stride = input->stride,
           of_panel = (size_t)tile->column / PANEL * ((size_t)matrix->lines / GROUP_LINES) + first;
    Groups g = {.weights = first_weights(tile),
                .weight_sums = (const __m256i *)matrix->group_sums + 2 * of_panel,
                .squares = input->group_squares + tile->row * (stride / 16) + 2 * first,
                .limits = matrix->group_limits + 2 * of_panel,
                .squares_stride = stride / 16,
                .lead = tile->lead > LEAST_LEAD ? tile->lead : LEAST_LEAD,
                .pace = tile->pace * GROUP_LINES,
                .minus_zero = _mm256_set1_epi16(-input->zero)};
    UNROLLED (r, height) g.levels[r] = input->levels + (tile->row + r) * stride + tile->line * 4;
    return g;
}

// A bit for each of `count` groups, up to 64, whose sums might not fit.
INLINE uint64_t risky_groups(const Groups *g, int height, size_t first, int count) {
    uint64_t risky = 0;
    for (int i = 0; i < count; i += LANES) {
        __m256i most = _mm256_setzero_si256(), limits = (__m256i)load_ints(g->limits + 2 * (first + i));
        UNROLLED (r, height)
            most = _mm256_max_epu16(most,
                                    (__m256i)load_ints(g->squares + r * g->squares_stride + 2 * (first + i)));
        risky |= (uint64_t)nonzero_lanes((Ints)_mm256_subs_epu16(most, limits)) << i;
    }
    return risky;
}

INLINE void add_group(const Groups *g, int height, size_t group, bool is_narrow, Ints sums[4][2]) {
    size_t offset = group * GROUP_LINES * 4;
    const uint8_t *weights = g->weights + group * GROUP_LINES * LINE;
    __asm__("" : "+r"(offset), "+r"(weights));  // Or GCC works out every address beforehand, and spills them.
    const __m256i *own = g->weight_sums + 2 * group;
    prefetch(own, g->lead / GROUP_LINES);
    size_t ahead = g->lead + group * g->pace;
    prefetch(g->weights, ahead);
    for (size_t more = LINE; more < g->pace; more += LINE) prefetch(g->weights, ahead + more);
    Ints group_sums[4][2];
    UNROLLED (v, 2) {  // Starting here takes the levels' zero out.
        Ints start = (Ints)(is_narrow ? _mm256_mullo_epi16(own[v], g->minus_zero)
                                      : _mm256_madd_epi16(own[v], g->minus_zero));
        UNROLLED (r, height) group_sums[r][v] = start;
    }
    UNROLLED (line, GROUP_LINES) {
        Ints w[] = {in_order(load_ints(weights + line * LINE)),
                    in_order(load_ints(weights + line * LINE + 32))};
        UNROLLED (r, height)
            UNROLLED (v, 2)
                group_sums[r][v] = (is_narrow ? add_nibble_dots : add_pairs)(
                    group_sums[r][v], splat_bytes(g->levels[r] + offset + line * 4), w[v]);
    }
    UNROLLED (r, height)
        UNROLLED (v, 2)
            sums[r][v] =
                is_narrow ? add_partial(sums[r][v], group_sums[r][v]) : sums[r][v] + group_sums[r][v];
}

INLINE void narrow_tile(const Tile *tile, int height) {
    Groups g = groups_of(tile, height);
    Ints sums[4][2];
    UNROLLED (r, height)
        UNROLLED (v, 2) sums[r][v] = earlier_sum(tile, r, v * LANES);
    for (size_t first = 0, end = (size_t)tile->lines / GROUP_LINES; first < end; first += 64) {
        int count = min(end - first, 64);
        uint64_t risky = risky_groups(&g, height, first, count);
        // The CPU begins before `risky` is known. With a loop for each kind, a Zen 3 was 5% slower.
        for (size_t group = first; group < first + count; group++, risky >>= 1)
            risky & 1 ? add_group(&g, height, group, false, sums) : add_group(&g, height, group, true, sums);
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
