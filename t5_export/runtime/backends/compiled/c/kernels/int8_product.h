// Products with INT8 matrices. The instruction set defines INT8_TALLEST, INT8_PANELS(height),
// INT8_SPARSE_SIXTEENTHS, INT8_CAN_SATURATE and INT8_WEIGHT_OFFSET.
#pragma once
#include "tiles.h"

// Adds to each lane the dot product of its four unsigned levels and its four weights, each plus the offset.
INLINE Ints add_dots(Ints sums, Ints levels, Ints weights, bool may_saturate);

// Scales a tile's sums and puts them out, or carries them on as they are. `dots` has rows of `stride`
// vectors. `zero` is what the levels' zero has not yet been taken out of them for.
INLINE void put_int8(const Tile *tile, int height, int vectors, const Ints *dots, int stride, uint32_t zero) {
    const Matrix *matrix = tile->product->matrix;
    const float *steps = matrix->scales + tile->column, *scales = tile->product->input->scales + tile->row;
    const int32_t *column_sums = matrix->sums + tile->column,
                  *row_sums = tile->product->input->sums + tile->row;
    Output output = output_of(tile);
    UNROLLED (v, vectors) {
        Words excess = (Words)load_ints(column_sums + v * LANES) * zero;
        Floats step = load(steps + v * LANES);
        UNROLLED (r, height) {
            Words sums = (Words)dots[r * stride + v],
                  whole = sums - excess - (uint32_t)row_sums[r] * INT8_WEIGHT_OFFSET;
            put(output, r, v * LANES,
                output.is_final ? to_floats((Ints)whole) * (step * scales[r]) : (Floats)sums);
        }
    }
}

INLINE void int8_tile(const Tile *tile, int height, int panels, bool may_saturate, bool is_sparse) {
    const Operand *input = tile->product->input;
    size_t apart = panel_bytes(tile->product->matrix), stride = input->stride, first = tile->line;
    const uint8_t *levels = input->levels + tile->row * stride + first * 4, *weights = first_weights(tile);
    Live live = is_sparse ? live_in(input, tile->row, tile->line, tile->lines) : (Live){NULL, tile->lines};
    size_t ahead = tile->lead, pace = tile->pace;
    Ints sums[6 * PER_STRIP];
    UNROLLED (r, height)
        UNROLLED (v, panels * PER_PANEL) sums[r * PER_STRIP + v] = earlier_sum(tile, r, v * LANES);
    for (size_t i = 0; i < live.count; i++, ahead += pace) {
        size_t line = is_sparse ? live.entries[i] - first : i;
        UNROLLED (p, panels) {
            prefetch(weights + p * apart, ahead);
            Ints w[PER_PANEL];
            UNROLLED (v, PER_PANEL) w[v] = load_ints(weights + p * apart + line * LINE + v * sizeof *w);
            UNROLLED (r, height)
                UNROLLED (v, PER_PANEL) {
                    Ints *sum = &sums[r * PER_STRIP + p * PER_PANEL + v];
                    *sum = add_dots(*sum, splat_bytes(levels + r * stride + line * 4), w[v], may_saturate);
                }
        }
    }
    put_int8(tile, height, panels * PER_PANEL, sums, PER_STRIP, input->zero);
}

static void multiply_int8(const Product *product, Part part) {
    if (INT8_CAN_SATURATE && product->matrix->may_saturate) {
        COVER_ROWS(int8_tile, 4, INT8_PANELS, product, part, true, false)
    } else if (is_sparse_enough(product, part, INT8_SPARSE_SIXTEENTHS)) {
        COVER_SPARSELY(int8_tile, 4, product, part, false, true)
    } else {
        COVER_ROWS(int8_tile, INT8_TALLEST, INT8_PANELS, product, part, false, false)
    }
}
