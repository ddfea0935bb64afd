// What the products share. A tile is a few rows by a few panels, whose sums stay in registers.
#pragma once
#include "vectors.h"

enum { NEAR_LEAD = 8 * LINE };

typedef struct {
    const Product *product;
    int row, column, line, lines;
    // The tile's line i prefetches the byte at lead + i x pace from where the tile starts in each panel.
    size_t lead, pace;
} Tile;

INLINE const uint8_t *first_weights(const Tile *tile) {
    const Matrix *matrix = tile->product->matrix;
    return (uint8_t *)((uintptr_t)matrix->panels + tile->column / PANEL * matrix->panel_bytes +
                       (size_t)tile->line * LINE);
}

// A lone tile waits for memory, and fetches just ahead of itself. Several share the fetching of the next
// part, so that it overlaps all of their arithmetic. INT4 has enough of that in one tile: on a Zen 5, 4 x 768
// x 3,072 took 58 us so, against 88.
INLINE Tile tile_of(const Product *product, Part part, int row, int number, int count) {
    Tile tile = {product, row, part.column, part.line, part.lines, NEAR_LEAD, LINE};
    if (count > 1 || product->matrix->precision == INT4) {
        tile.lead = part.columns / PANEL * product->matrix->panel_bytes + number * part.lines / count * LINE;
        tile.pace = parts_of(LINE, count);
    }
    return tile;
}

// Only an address is made, since it may lie past the end of the matrix.
INLINE void prefetch(const void *start, size_t offset) {
    __builtin_prefetch((void *)((uintptr_t)start + offset), 0, 2);
}

// The bits of a sum over the lines before the tile's. Its row and column count from the tile's.
INLINE Ints earlier_sum(const Tile *tile, int row, int column) {
    const Product *product = tile->product;
    if (!tile->line) return (Ints){0};
    return load_ints(product->carried + (tile->row + row) * product->carried_stride + tile->column + column);
}

// Where a tile's sums go. It is a copy, or the compiler would read the product again after each store.
typedef struct {
    bool is_final, adds;
    float *out;
    size_t stride;
    const float *bias;
} Output;

INLINE Output output_of(const Tile *tile) {
    const Product *product = tile->product;
    const float *bias = product->matrix->bias;
    Output output = {true, product->adds, product->out, product->stride, bias ? bias + tile->column : NULL};
    if (tile->line + tile->lines < product->matrix->lines)
        output = (Output){.out = product->carried, .stride = product->carried_stride};
    output.out += tile->row * output.stride + tile->column;
    return output;
}

INLINE void put(Output output, int row, int column, Floats result) {
    float *out = output.out + row * output.stride + column;
    if (output.bias) result += load(output.bias + column);
    store(out, output.adds ? result + load(out) : result);
}

// The entries of a row's `live` that lie in some lines.
typedef struct {
    const uint16_t *entries;
    size_t count;
} Live;

INLINE Live live_in(const Operand *input, int row, int line, int lines) {
    const int *before = input->live_before + row * input->live_marks;
    int first = before[line / DEPTH_STEP];
    return (Live){input->live + row * input->stride + first,
                  before[parts_of(line + lines, DEPTH_STEP)] - first};
}

INLINE size_t live_count(const Product *product, Part part) {
    size_t live = 0;
    for (int row = part.row; row < part.row + part.rows; row++)
        live += live_in(product->input, row, part.line, part.lines).count;
    return live;
}

// Whether the part's rows together have at most that many sixteenths of one row's entries live.
INLINE bool is_sparse_enough(const Product *product, Part part, int sixteenths) {
    size_t entries = (size_t)part.lines * entries_in_a_line(product->matrix);
    return product->input->is_sparse && 16 * live_count(product, part) <= entries * sixteenths;
}

// Rows that meet most of the `lines` between them share the fetching of the next part. On a Zen 5 that
// took a quarter off their time. Fewer have no pace.
INLINE Tile sparse_tile_of(const Product *product, Part part, size_t lines) {
    size_t live = live_count(product, part);
    return (Tile){product,
                  part.row,
                  part.column,
                  part.line,
                  part.lines,
                  part.columns / PANEL * product->matrix->panel_bytes,
                  live > lines ? lines * LINE / live + 1 : 0};
}

// What to prefetch while entry i reads `line`. Without a pace, it is the same line of the next part.
INLINE size_t sparse_lead(size_t lead, size_t pace, size_t i, size_t line) {
    return lead + (pace ? i * pace : line * LINE);
}

INLINE void next_sparse_row(Tile *tile) {
    tile->lead += tile->pace * live_in(tile->product->input, tile->row++, tile->line, tile->lines).count;
}

// Runs `tile_kernel(&tile, height, panels, ...)` across a part, with both sizes as constants.
#define ACROSS_PART(tile_kernel, tile, part, height, panels, ...)                           \
    do {                                                                                    \
        bool is_narrow_ = (panels) > 1 && (part).columns < STRIP;                           \
        for ((tile).column = (part).column; (tile).column < (part).column + (part).columns; \
             (tile).column += (is_narrow_ ? 1 : (panels)) * PANEL)                          \
            is_narrow_ ? tile_kernel(&(tile), height, 1, __VA_ARGS__)                       \
                       : tile_kernel(&(tile), height, panels, __VA_ARGS__);                 \
        (tile).row += height;                                                               \
    } while (0)

// Covers a part with tiles that are 6 (if `tallest` allows), 4, 3, 2 or 1 high, and `panels_for(height)`
// wide.
#define COVER_ROWS(tile_kernel, tallest, panels_for, product, part, ...)                          \
    for (int row_ = (part).row, number_ = 0, end_ = row_ + (part).rows; row_ < end_; number_++) { \
        Tile tile_ = tile_of(product, part, row_, number_, parts_of((part).rows, tallest));       \
        int left_ = end_ - row_;                                                                  \
        if ((tallest) == 6 && left_ >= 6 && left_ != 7 && left_ != 8)                             \
            ACROSS_PART(tile_kernel, tile_, part, tallest, panels_for(tallest), __VA_ARGS__);     \
        else if (left_ >= 4 && left_ != 5)                                                        \
            ACROSS_PART(tile_kernel, tile_, part, 4, panels_for(4), __VA_ARGS__);                 \
        else if (left_ >= 3)                                                                      \
            ACROSS_PART(tile_kernel, tile_, part, 3, panels_for(3), __VA_ARGS__);                 \
        else if (left_ == 2)                                                                      \
            ACROSS_PART(tile_kernel, tile_, part, 2, panels_for(2), __VA_ARGS__);                 \
        else                                                                                      \
            ACROSS_PART(tile_kernel, tile_, part, 1, panels_for(1), __VA_ARGS__);                 \
        row_ = tile_.row;                                                                         \
    }

// As wide as leaves the sums in registers: 24 of AVX-512's and Arm's 32, and 12 of AVX2's 16.
#define WIDEST(height) (LANES == 16 || (height) == 1 ? 4 : (height) <= 3 ? 2 : 1)
