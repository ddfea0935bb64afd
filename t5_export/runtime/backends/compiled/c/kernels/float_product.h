// Products with FLOAT32 and BFLOAT16 matrices.
#pragma once
#include "tiles.h"

enum { FLOAT_SPARSE_SIXTEENTHS = 6 };

// Row `half` of a line.
INLINE Floats float_weights(const uint8_t *from, Precision precision, int half) {
    Words bits = (Words)load_ints(from);
    return (Floats)(precision == FLOAT32 ? bits : half ? bits & 0xFFFF0000 : bits << 16);
}

INLINE void float_tile(const Tile *tile, int height, int panels, Precision precision, bool is_sparse) {
    const Operand *input = tile->product->input;
    int depth = precision == FLOAT32 ? 1 : 2;
    size_t apart = tile->product->matrix->panel_bytes, stride = input->values_stride, first = tile->line;
    const float *x = input->values + tile->row * stride + first * depth;
    const uint8_t *weights = first_weights(tile);
    Live live = is_sparse ? live_in(input, tile->row, tile->line, tile->lines) : (Live){NULL, tile->lines};
    size_t lead = tile->lead, pace = tile->pace;
    Floats sums[6][PER_STRIP];
    UNROLLED (r, height)
        UNROLLED (v, panels * PER_PANEL) sums[r][v] = (Floats)earlier_sum(tile, r, v * LANES);
    for (size_t i = 0; i < live.count; i++) {
        size_t line = is_sparse ? live.entries[i] - first : i;
        UNROLLED (p, panels)
            prefetch(weights + p * apart, is_sparse ? sparse_lead(lead, pace, i, line) : lead + i * pace);
        const uint8_t *from = weights + line * LINE;
        UNROLLED (half, depth) {
            // Or GCC keeps the line for its second row, and spills a tall tile's sums.
            if (half && height > 1) __asm__("" : "+r"(from));
            UNROLLED (p, panels) {
                Floats w[PER_PANEL];
                UNROLLED (v, PER_PANEL)
                    w[v] = float_weights(from + p * apart + v * sizeof *w, precision, half);
                UNROLLED (r, height)
                    UNROLLED (v, PER_PANEL) {
                        Floats *sum = &sums[r][p * PER_PANEL + v];
                        *sum = multiply_add(splat(x[r * stride + line * depth + half]), w[v], *sum);
                    }
            }
        }
    }
    Output output = output_of(tile);
    UNROLLED (r, height)
        UNROLLED (v, panels * PER_PANEL) put(output, r, v * LANES, sums[r][v]);
}

INLINE void multiply_floats_of(const Product *product, Part part, Precision precision) {
    if (is_sparse_enough(product, part, part.rows == 1 ? 12 : part.rows * FLOAT_SPARSE_SIXTEENTHS)) {
        for (Tile tile = sparse_tile_of(product, part, part.lines); tile.row < part.row + part.rows;
             next_sparse_row(&tile)) {
            Tile row = tile;
            ACROSS_PART(float_tile, row, part, 1, 4, precision, true);
        }
    } else {
        COVER_ROWS(float_tile, 6, WIDEST, product, part, precision, false)
    }
}

static void multiply_floats(const Product *product, Part part) {
    if (product->matrix->precision == FLOAT32)
        multiply_floats_of(product, part, FLOAT32);
    else
        multiply_floats_of(product, part, BFLOAT16);
}
