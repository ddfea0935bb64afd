// Products with INT8 matrices. The instruction set defines INT8_TALLEST, INT8_PANELS(height),
// INT8_SPARSE_SIXTEENTHS, INT8_CAN_SATURATE and INT8_WEIGHT_OFFSET.
#pragma once
#include "by_rows.h"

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

INLINE void int8_tile(const Tile *tile, int height, int panels, bool may_saturate) {
    const Operand *input = tile->product->input;
    size_t apart = tile->product->matrix->panel_bytes, stride = input->stride, first = tile->line;
    const uint8_t *levels = input->levels + tile->row * stride + first * 4, *weights = first_weights(tile);
    size_t ahead = tile->lead, pace = tile->pace;
    Ints sums[6 * PER_STRIP];
    UNROLLED (r, height)
        UNROLLED (v, panels * PER_PANEL) sums[r * PER_STRIP + v] = earlier_sum(tile, r, v * LANES);
    for (size_t line = 0, lines = tile->lines; line < lines; line++, ahead += pace) {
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

// Adds two rows of a matrix that `is_by_rows`. No two products are neighbours, so none can saturate.
INLINE void add_two_rows(const uint8_t *first, const uint8_t *second, uint32_t levels, Ints sums[PER_STRIP]) {
    Words even = levels + (Words){0}, w[2];
    UNROLLED (v, PER_PANEL) {
        interleave_halves((Words)load_ints(first + v * sizeof *w), (Words)load_ints(second + v * sizeof *w),
                          w);
        UNROLLED (p, STRIP / PANEL)
            sums[p * PER_PANEL + v] =
                add_dots(sums[p * PER_PANEL + v], (Ints)(even << p % 2 * 8), (Ints)w[p / 2], false);
    }
}

static void multiply_live_int8(const Product *product, Part part) {
    const Operand *input = product->input;
    const uint8_t *from = first_row_of(product->matrix, part), *weights = from - (size_t)part.line * 4 * LINE;
    for (Tile tile = sparse_tile_of(product, part, 4 * part.lines); tile.row < part.row + part.rows;
         next_sparse_row(&tile)) {
        const uint8_t *levels = input->levels + tile.row * input->stride;
        Live live = live_in(input, tile.row, part.line, part.lines);
        Ints sums[PER_STRIP];
        UNROLLED (v, PER_STRIP) sums[v] = earlier_sum(&tile, 0, v * LANES);
        for (size_t i = 0; i + 1 < live.count; i += 2) {
            size_t first = live.entries[i], second = live.entries[i + 1];
            UNROLLED (j, 2)
                prefetch(from, sparse_lead(tile.lead, tile.pace, i + j, live.entries[i + j] - 4 * part.line));
            add_two_rows(weights + first * LINE, weights + second * LINE,
                         levels[first] | levels[second] << 16, sums);
        }
        if (live.count % 2) {
            size_t last = live.entries[live.count - 1];
            add_two_rows(weights + last * LINE, weights + last * LINE, levels[last], sums);
        }
        put_int8(&tile, 1, PER_STRIP, sums, 0, 0);
    }
}

static void multiply_int8(const Product *product, Part part) {
    if (product->matrix->is_by_rows) {
        multiply_by_rows(product, part, INT8_SPARSE_SIXTEENTHS, multiply_live_int8, multiply_int8);
    } else if (INT8_CAN_SATURATE && product->matrix->may_saturate) {
        COVER_ROWS(int8_tile, 4, INT8_PANELS, product, part, true)
    } else {
        COVER_ROWS(int8_tile, INT8_TALLEST, INT8_PANELS, product, part, false)
    }
}
