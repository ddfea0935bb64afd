// Rounds a product's input to 8 bits, and notes where it is not zero. No scale is shared among rows.
#pragma once
#include "vectors.h"

// NaN if any value is not finite, which then reaches every result through the scale.
INLINE float peak_magnitude(const float *x, int width, float least) {
    Floats peaks[2] = {splat(least), splat(least)};
    Ints is_broken = {0};
    for (int i = 0; i < width; i += 2 * LANES)
        UNROLLED (j, 2) {
            Floats size = magnitude(load_part(x, i + j * LANES, width));
            peaks[j] = larger(peaks[j], size);
            is_broken |= (Ints)size > 0x7F7FFFFF;
        }
    return nonzero_lanes(is_broken) ? NAN : largest_of(larger(peaks[0], peaks[1]));
}

// The largest magnitude becomes `steps` levels above `zero`. Returns the size of a step.
INLINE float round_values(const float *x, int width, int padded, float least_peak, int steps, int zero,
                          uint8_t *levels, int32_t *sum) {
    float peak = peak_magnitude(x, width, least_peak), per_unit = steps / peak;
    if (isnan(peak)) width = 0;
    Ints sums = {0};
    for (int i = 0; i < padded; i += LANES) {
        Ints rounded = zero + (i < width ? nearest(load_part(x, i, width) * per_unit) : (Ints){0});
        store_low_bytes(levels + i, rounded);
        sums += rounded;
    }
    *sum = sum_of_ints(sums);
    return peak / steps;
}

// A scale for each BLOCK. A block that is not finite gets a level of 1, so that it counts as live.
INLINE void round_blocks(const float *x, int width, uint8_t *levels, float *scales, int32_t *sums) {
    for (int block = 0, i = 0; i < width; block++, i += BLOCK) {
        int32_t sum;
        scales[block] = width - i >= BLOCK
                            ? round_values(x + i, BLOCK, BLOCK, 1e-20f, 127, 0, levels + i, &sum)
                            : round_values(x + i, width - i, BLOCK, 1e-20f, 127, 0, levels + i, &sum);
        sums[block] = -NIBBLE_ZERO * sum;
        if (isnan(scales[block])) levels[i] = 1;
    }
}

// Lists the words from `first` to `end` that are not zero, or with `in_pairs` the pairs of them.
INLINE int list_live(const int32_t *words, int first, int end, bool in_pairs, uint16_t *live) {
    int count = 0;
    for (int i = first; i < end; i += 32) {
        uint32_t found = 0;
        UNROLLED (v, 32 / LANES) found |= nonzero_lanes(load_ints(words + i + v * LANES)) << v * LANES;
        if (end - i < 32) found &= (1u << (end - i)) - 1;
        if (in_pairs) found = (found | found >> 1) & 0x55555555;
        for (; found; found &= found - 1) live[count++] = (i + __builtin_ctz(found)) >> in_pairs;
    }
    return count;
}

INLINE void find_live(const Matrix *matrix, const Operand *input, int row, const void *words) {
    int *before = input->live_before + row * input->live_marks;
    int words_in_a_line = matrix->precision == BFLOAT16 || matrix->precision == INT4 ? 2 : 1;
    *before = 0;
    for (int line = 0; line < matrix->lines; line += DEPTH_STEP, before++)
        before[1] =
            *before + list_live(words, line * words_in_a_line,
                                min(line + DEPTH_STEP, matrix->lines) * words_in_a_line,
                                matrix->precision == BFLOAT16, input->live + row * input->stride + *before);
}

static void round_row(const Matrix *matrix, const Operand *input, int row) {
    const float *x = input->values + row * input->values_stride;
    uint8_t *levels = input->levels + row * input->stride;
    int width = matrix->rows, zero = input->zero;
    size_t first_block = (size_t)row * parts_of(width, BLOCK);
    if (matrix->precision == INT8)
        input->scales[row] = round_values(x, width, matrix->lines * 4, input->least_peak, 255 - zero, zero,
                                          levels, &input->sums[row]);
    if (matrix->precision == ESTIMATES)
        input->scales[row] =
            round_values(x, width, matrix->lines * 8, 1e-20f, 127, 0, levels, &input->sums[row]);
    if (matrix->precision == INT4)
        round_blocks(x, width, levels, input->scales + first_block, input->sums + first_block);
    if (input->is_sparse) find_live(matrix, input, row, matrix->precision >= INT8 ? (const void *)levels : x);
}
