// Products with INT4 and ESTIMATES matrices. The instruction set defines INT4_TALLEST, INT4_PANELS(height)
// and PARTIAL_BITS.
#pragma once
#include "by_rows.h"

// On a Zen 5, 288 x 3,072 x 768 took 1.3 ms with 3% live and 4.2 with 8%, against 2.5 for every row.
enum { INT4_SPARSE_SIXTEENTHS = 1 };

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

INLINE void int4_tile(const Tile *tile, int height, int panels, int blocks) {
    Blocks b = blocks_of(tile);
    int vectors = panels * PER_PANEL;
    Floats sums[6][PER_STRIP];
    UNROLLED (r, height)
        UNROLLED (v, vectors) sums[r][v] = (Floats)earlier_sum(tile, r, v * LANES);
    for (size_t block = 0; block < (size_t)blocks; block++) {
        Ints partial[6][PER_STRIP];
        UNROLLED (r, height)
            UNROLLED (v, vectors) partial[r][v] = first_partial(&b, r, block);
        UNROLLED (p, panels) prefetch_steps(&b, p, b.lead + block * BLOCK_LINES * b.pace);
        add_block(&b, height, panels, block, partial);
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

// One row, by a matrix that `is_by_rows`. A lane has a byte of each panel, and a level in that byte picks it.
INLINE void live_int4_tile(const Tile *tile, const uint8_t *rows) {
    Blocks b = blocks_of(tile);
    Live live = live_in(tile->product->input, tile->row, tile->line, tile->lines);
    size_t first = 8 * tile->line;
    Floats sums[PER_STRIP];
    UNROLLED (v, PER_STRIP) sums[v] = (Floats)earlier_sum(tile, 0, v * LANES);
    for (size_t i = 0, row; i < live.count;) {
        size_t block = (live.entries[i] - first) / BLOCK;
        Ints partial[PER_STRIP];
        UNROLLED (v, PER_STRIP)
            partial[v] =
                (Ints)((Words)first_partial(&b, 0, block) << (v < PER_STRIP / 2 ? 0 : 32 - PARTIAL_BITS));
        for (; i < live.count && (row = live.entries[i] - first) / BLOCK == block; i++) {
            size_t line = row / 8 * 4 + row % 4;
            prefetch(rows, sparse_lead(b.lead, b.pace, i, line));
            Words level = b.levels[row] + (Words){0};
            UNROLLED (v, PER_STRIP)
                partial[v] = add_nibble_dots(
                    partial[v], nibbles_of(rows + line * LINE + v % PER_PANEL * sizeof level, row / 4 % 2),
                    (Ints)(level << v / PER_PANEL * 8));
        }
        UNROLLED (v, PER_STRIP)
            sums[v] = add_scaled(sums[v], add_partial((Ints){0}, partial[v]), steps_of(&b, block, v),
                                 b.scales[block]);
    }
    Output output = output_of(tile);
    UNROLLED (v, PER_STRIP) put(output, 0, v * LANES, sums[v]);
}

static void multiply_live_int4(const Product *product, Part part) {
    Tile tile = sparse_tile_of(product, part, 4 * part.lines);
    Blocks b = blocks_of(&tile);
    // Nearly every block is live, so all of the next strip's steps are fetched.
    for (int line = 0; line < part.lines; line += BLOCK_LINES << b.has_short_steps)
        UNROLLED (p, STRIP / PANEL) prefetch_steps(&b, STRIP / PANEL + p, line * LINE);
    for (; tile.row < part.row + part.rows; next_sparse_row(&tile))
        live_int4_tile(&tile, first_row_of(product->matrix, part));
}

static void multiply_int4(const Product *product, Part part) {
    if (product->matrix->is_by_rows)
        return multiply_by_rows(product, part, INT4_SPARSE_SIXTEENTHS, multiply_live_int4, multiply_int4);
    COVER_ROWS(int4_tile, INT4_TALLEST, INT4_PANELS, product, part, part.lines / BLOCK_LINES)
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
