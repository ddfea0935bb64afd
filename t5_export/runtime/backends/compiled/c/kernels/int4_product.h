// Products with INT4 and ESTIMATES matrices. The instruction set defines INT4_TALLEST, INT4_PANELS(height)
// and PARTIAL_BITS.
#pragma once
#include "tiles.h"

// On a Zen 5, T5-Base took the same time either way with about that many live.
enum { INT4_SPARSE_SIXTEENTHS = 2 };

// Adds the dot products of four nibbles and four signed levels to partial sums, which need hold only one
// block's. A lane is one such sum, or two if PARTIAL_BITS is 16.
INLINE Ints add_nibble_dots(Ints partial, Ints nibbles, Ints levels);
// Adds such sums to whole ones.
INLINE Ints add_partial(Ints sums, Ints partial);

INLINE Ints nibbles_of(const uint8_t *line, int half) { return load_ints(line) >> 4 * half & 0x0F0F0F0F; }

// What a tile reads, from its first block on.
typedef struct {
    const uint8_t *weights, *levels;
    size_t apart, stride, lead, pace;
    size_t blocks;         // Of a whole row or column.
    const float *steps;    // Of the weights.
    const float *scales;   // Of the levels.
    const int32_t *zeros;  // See Operand's `sums`.
    size_t step_lines;
    bool has_short_steps;
} Blocks;

INLINE Blocks blocks_of(const Tile *tile) {
    const Matrix *matrix = tile->product->matrix;
    const Operand *input = tile->product->input;
    Blocks b = {first_weights(tile),
                input->levels + tile->row * input->stride + tile->line * 8,
                matrix->panel_bytes,
                input->stride,
                tile->lead,
                tile->pace,
                matrix->lines / BLOCK_LINES};
    if (matrix->precision == ESTIMATES) return b;
    size_t first = tile->line / BLOCK_LINES;
    b.step_lines = scale_lines(matrix), b.has_short_steps = matrix->has_short_scales;
    b.steps = matrix->scales + tile->column * b.step_lines + (first >> b.has_short_steps) * PANEL;
    b.scales = input->scales + tile->row * b.blocks + first;
    b.zeros = input->sums + tile->row * b.blocks + first;
    return b;
}

INLINE void add_block(const Blocks *b, int height, int panels, size_t block, Ints partial[6][PER_STRIP]) {
    UNROLLED (i, BLOCK_LINES) {
        size_t line = block * BLOCK_LINES + i;
        UNROLLED (p, panels) prefetch(b->weights + p * b->apart, b->lead + line * b->pace);
        UNROLLED (half, 2)
            UNROLLED (p, panels) {
                Ints w[PER_PANEL];
                UNROLLED (v, PER_PANEL)
                    w[v] = nibbles_of(b->weights + p * b->apart + line * LINE + v * sizeof *w, half);
                UNROLLED (r, height)
                    UNROLLED (v, PER_PANEL) {
                        Ints *sum = &partial[r][p * PER_PANEL + v];
                        *sum = add_nibble_dots(*sum, w[v],
                                               splat_bytes(b->levels + r * b->stride + line * 8 + half * 4));
                    }
            }
    }
}

// Starting here takes the nibbles' zero out. A partial sum stays within 32 x 127 x 8, which fits 16 bits.
INLINE Ints first_partial(const Blocks *b, int row, size_t block) {
    return splat_bytes(b->zeros + row * b->blocks + block) & (PARTIAL_BITS == 16 ? 0xFFFF : -1);
}

// A short step of an even block is the low half of its word.
INLINE Floats steps_of(const Blocks *b, size_t block, int v) {
    size_t line = v / PER_PANEL * b->step_lines + (block >> b->has_short_steps);
    Words bits = (Words)load_ints(b->steps + line * PANEL + v % PER_PANEL * LANES);
    return (Floats)(bits << (b->has_short_steps & ~block) * 16 & -1u << b->has_short_steps * 16);
}

// Those of the weights that lie `offset` bytes from the tile's first.
INLINE void prefetch_steps(const Blocks *b, int panel, size_t offset) {
    prefetch(b->steps + panel * b->step_lines * PANEL, offset / BLOCK_LINES >> b->has_short_steps);
}

// Every INT4 kernel adds a block to a sum in this way, and the blocks in order, so all give the same bits.
INLINE Floats add_scaled(Floats sums, Ints dots, Floats steps, float scale) {
    return multiply_add(to_floats(dots), steps * scale, sums);
}

INLINE void int4_tile(const Tile *tile, int height, int panels, bool is_sparse) {
    Blocks b = blocks_of(tile);
    int vectors = panels * PER_PANEL;
    // An entry is half a line.
    Live live = is_sparse ? live_in(tile->product->input, tile->row, tile->line, tile->lines)
                          : (Live){NULL, tile->lines / BLOCK_LINES};
    size_t first = 2 * tile->line;
    Floats sums[6][PER_STRIP];
    UNROLLED (r, height)
        UNROLLED (v, vectors) sums[r][v] = (Floats)earlier_sum(tile, r, v * LANES);
    for (size_t i = 0; i < live.count;) {
        size_t block = is_sparse ? (live.entries[i] - first) / (2 * BLOCK_LINES) : i;
        Ints partial[6][PER_STRIP];
        UNROLLED (r, height)
            UNROLLED (v, vectors) partial[r][v] = first_partial(&b, r, block);
        UNROLLED (p, panels)
            prefetch_steps(&b, p,
                           is_sparse ? sparse_lead(b.lead, b.pace, i, block * BLOCK_LINES)
                                     : b.lead + i * BLOCK_LINES * b.pace);
        if (!is_sparse) add_block(&b, height, panels, i++, partial);
        for (size_t entry;
             is_sparse && i < live.count && (entry = live.entries[i] - first) / (2 * BLOCK_LINES) == block;
             i++) {
            UNROLLED (p, panels) prefetch(b.weights + p * b.apart, sparse_lead(b.lead, b.pace, i, entry / 2));
            UNROLLED (v, vectors) {
                const uint8_t *line = b.weights + v / PER_PANEL * b.apart + entry / 2 * LINE;
                Ints w = nibbles_of(line + v % PER_PANEL * sizeof w, entry % 2);
                partial[0][v] = add_nibble_dots(partial[0][v], w, splat_bytes(b.levels + entry * 4));
            }
        }
        UNROLLED (v, vectors) {
            Floats steps = steps_of(&b, block, v);
            UNROLLED (r, height)
                sums[r][v] = add_scaled(sums[r][v], add_partial((Ints){0}, partial[r][v]), steps,
                                        b.scales[r * b.blocks + block]);
        }
    }
    Output output = output_of(tile);
    UNROLLED (r, height)
        UNROLLED (v, vectors) put(output, r, v * LANES, sums[r][v]);
}

static void multiply_int4(const Product *product, Part part) {
    if (is_sparse_enough(product, part, INT4_SPARSE_SIXTEENTHS)) {
        COVER_SPARSELY(int4_tile, INT4_PANELS(1), product, part, true)
    } else {
        COVER_ROWS(int4_tile, INT4_TALLEST, INT4_PANELS, product, part, false)
    }
}

// It takes a matrix's whole depth.
INLINE void estimates_tile(const Tile *tile, int height, int panels, const Operand *input) {
    Blocks b = blocks_of(tile);
    int vectors = panels * PER_PANEL;
    Ints sums[6][PER_STRIP];
    UNROLLED (r, height)
        UNROLLED (v, vectors) sums[r][v] = -NIBBLE_ZERO * input->sums[tile->row + r] + (Ints){0};
    for (size_t block = 0; block < b.blocks; block++) {
        Ints partial[6][PER_STRIP];
        UNROLLED (r, height)
            UNROLLED (v, vectors) partial[r][v] = (Ints){0};
        add_block(&b, height, panels, block, partial);
        UNROLLED (r, height)
            UNROLLED (v, vectors) sums[r][v] = add_partial(sums[r][v], partial[r][v]);
    }
    Output output = output_of(tile);
    const float *steps = tile->product->matrix->scales + tile->column, *scales = input->scales + tile->row;
    UNROLLED (r, height)
        UNROLLED (v, vectors)
            put(output, r, v * LANES, to_floats(sums[r][v]) * (load(steps + v * LANES) * scales[r]));
}

static void multiply_estimates(const Product *product, Part part) {
    COVER_ROWS(estimates_tile, 4, INT4_PANELS, product, part, product->input)
}
