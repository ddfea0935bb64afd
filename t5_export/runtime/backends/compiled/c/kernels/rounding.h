// Rounds a product's input to 8 bits, and notes where it is not zero. No scale is shared among rows.
#pragma once
#include "vectors.h"

// On a Zen 5, listing 288 rows of 3,072 floats with 3% live took 0.13 ms so, and 0.29 one entry at a time.
enum { LISTED_AT_ONCE = 8 };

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

// Appends `first` plus the place of each bit, and may write a few entries more. Branching on each would be
// slower.
INLINE int list_bits(uint64_t bits, int first, int shift, uint16_t *live) {
    int count = __builtin_popcountll(bits);
    for (int i = 0; !i || i < count; i += LISTED_AT_ONCE)
        UNROLLED (j, LISTED_AT_ONCE) {
            live[i + j] = (first + __builtin_ctzll(bits | UINT64_C(1) << 63)) >> shift;
            bits &= bits - 1;
        }
    return count;
}

// Goes through levels, or through floats, of which a BFLOAT16 line has two.
INLINE void find_live(const Matrix *matrix, const Operand *input, int row, const void *values,
                      bool are_bytes) {
    int *before = input->live_before + row * input->live_marks, count = *before = 0;
    bool in_pairs = matrix->precision == BFLOAT16;
    int in_a_line = entries_in_a_line(matrix) << in_pairs, length = matrix->lines * in_a_line;
    uint16_t *live = input->live + row * input->stride;
    for (int first = 0; first < length; *++before = count)
        for (int end = min(first + DEPTH_STEP * in_a_line, length); first < end; first += 64) {
            uint64_t found = 0;
            for (int i = first; i < min(first + 64, end); i += LANES)
                found |= (uint64_t)nonzero_lanes(are_bytes ? load_bytes((const int8_t *)values + i)
                                                           : load_ints((const int32_t *)values + i))
                         << (i - first);
            if (end - first < 64) found &= (UINT64_C(1) << (end - first)) - 1;
            if (in_pairs) found = (found | found >> 1) & UINT64_MAX / 3;
            count += list_bits(found, first, in_pairs, live + count);
        }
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
    if (input->is_sparse && matrix->precision >= INT8)
        find_live(matrix, input, row, levels, true);
    else if (input->is_sparse)
        find_live(matrix, input, row, x, false);
}
