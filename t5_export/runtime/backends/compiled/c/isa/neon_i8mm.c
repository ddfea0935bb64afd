// 64-bit Arm with int8 matrix products: Graviton 3, Grace, Axion, and later.
#include "../kernels.h"

#ifdef __ARM_FEATURE_MATMUL_INT8
enum { INT8_WEIGHT_OFFSET = 0 };

#include "neon_vectors.h"

// With fewer, regrouping the weights takes as many instructions as the matrix product saves.
enum { FEWEST_PAIRED_ROWS = 4 };

INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate) {
    (void)may_saturate;
    return vusdotq_s32(sums, (uint8x16_t)levels, (int8x16_t)weights);
}

// One panel wide, and of even height. An instruction multiplies two rows by two columns, two lines deep.
INLINE void paired_tile(const Tile *tile, int height) {
    const Operand *input = tile->product->input;
    size_t stride = input->stride, lead = tile->lead, pace = tile->pace;
    const uint8_t *levels = input->levels + tile->row * stride + tile->line * 4,
                  *weights = first_weights(tile);
    Ints squares[3][PER_PANEL][2], sums[6 * PER_PANEL];
    UNROLLED (pair, height / 2)
        UNROLLED (v, PER_PANEL) squares[pair][v][0] = squares[pair][v][1] = (Ints){0};
    for (size_t line = 0, lines = tile->lines; line < lines; line += 2) {
        uint8x16_t rows[3];
        UNROLLED (i, 2) prefetch(weights, lead + (line + i) * pace);
        UNROLLED (pair, height / 2) {
            const uint8_t *upper = levels + 2 * pair * stride + line * 4;
            rows[pair] = vcombine_u8(vld1_u8(upper), vld1_u8(upper + stride));
        }
        UNROLLED (v, PER_PANEL) {
            const uint8_t *from = weights + line * LINE + v * sizeof(Ints);
            Ints first = load_ints(from), second = load_ints(from + LINE);
            Ints columns[] = {vzip1q_s32(first, second), vzip2q_s32(first, second)};
            UNROLLED (i, 2)
                UNROLLED (pair, height / 2)
                    squares[pair][v][i] =
                        vusmmlaq_s32(squares[pair][v][i], rows[pair], (int8x16_t)columns[i]);
        }
    }
    UNROLLED (r, height)
        UNROLLED (v, PER_PANEL) {
            int64x2_t left = (int64x2_t)squares[r / 2][v][0], right = (int64x2_t)squares[r / 2][v][1];
            sums[r * PER_PANEL + v] = earlier_sum(tile, r, v * LANES) +
                                      (Ints)(r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
        }
    put_int8(tile, height, PER_PANEL, sums, PER_PANEL, input->zero);
}

INLINE void quickest_tile(const Tile *tile, int height, int panels, bool may_saturate) {
    if (height >= FEWEST_PAIRED_ROWS)
        paired_tile(tile, height);
    else
        int8_tile(tile, height, panels, may_saturate);
}

static void multiply_int8_in_pairs(const Product *product, Part part) {
    if (part.rows < FEWEST_PAIRED_ROWS) return multiply_int8(product, part);
    if (product->matrix->is_by_rows)
        return multiply_by_rows(product, part, INT8_SPARSE_SIXTEENTHS, multiply_live_int8,
                                multiply_int8_in_pairs);
    COVER_ROWS(quickest_tile, 6, INT8_PANELS, product, part, false)
}

const Kernels neon_i8mm_kernels = {"neon_i8mm", &neon_floats, multiply_int8_in_pairs, multiply_int4,
                                   multiply_estimates};
#else
const Kernels neon_i8mm_kernels = {.name = "neon_i8mm"};
#endif
