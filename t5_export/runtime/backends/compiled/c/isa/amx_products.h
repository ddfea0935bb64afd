// Products in tile registers, each of which multiplies 16 rows by 16 lines of a panel at once. An operand has
// room for whole tiles, and the spare rows' sums are ignored.
#pragma once

// Tiles were three times as quick as vectors for int8 on an Emerald Rapids, so they take over from the live
// rows at a third of the vectors' share. Nothing else here has been timed.
enum { FEWEST_TILE_ROWS = 7, TILE_SPARSE_SIXTEENTHS = 1 };
enum { TERMS = 3, INT4_ROWS = 4 * TILE };

// GCC does not know that tiles are loaded from memory and stored to it.
INLINE void touch(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

INLINE int panels_in(Part part) { return min(part.columns / PANEL, 2); }

// Several tiles share the fetching of the next panels.
INLINE Tile tile_at(const Product *product, Part part, int row, int column, int number, int count) {
    part.column = column, part.columns = panels_in(part) * PANEL;
    Tile tile = tile_of(product, part, row, number, count);
    if (count == 1) tile.lead = panels_in(part) * product->matrix->panel_bytes;
    return tile;
}

#define MULTIPLY_TILES(sums, rows, weights)      \
    do {                                         \
        if (precision == INT8)                   \
            _tile_dpbusd(sums, rows, weights);   \
        else                                     \
            _tile_dpbf16ps(sums, rows, weights); \
    } while (0)

// Up to 32 rows by one or two panels. Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
INLINE void tile_dots(const Tile *tile, Precision precision, const uint8_t *rows, size_t stride, int height,
                      int panels, Ints dots[2 * TILE][2]) {
    size_t apart = tile->product->matrix->panel_bytes;
    const uint8_t *weights = first_weights(tile);
    bool is_tall = height > TILE, is_wide = panels > 1;
    rows += tile->line * 4;
    touch(rows);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t line = 0, ahead = 0; line < (size_t)tile->lines; line += TILE) {
        _tile_loadd(4, rows + line * 4, stride);
        _tile_loadd(6, weights + line * LINE, LINE);
        if (is_wide) _tile_loadd(7, weights + apart + line * LINE, LINE);
        if (is_tall) _tile_loadd(5, rows + TILE * stride + line * 4, stride);
        MULTIPLY_TILES(0, 4, 6);
        if (is_wide) MULTIPLY_TILES(1, 4, 7);
        if (is_tall) MULTIPLY_TILES(2, 5, 6);
        if (is_tall && is_wide) MULTIPLY_TILES(3, 5, 7);
        for (size_t end = (line + TILE) * tile->pace; ahead < end; ahead += LINE)
            UNROLLED (p, 2) prefetch(weights, p * apart + tile->lead + ahead);
    }
    _tile_stored(0, &dots[0][0], sizeof *dots);
    if (is_wide) _tile_stored(1, &dots[0][1], sizeof *dots);
    if (is_tall) _tile_stored(2, &dots[TILE][0], sizeof *dots);
    if (is_tall && is_wide) _tile_stored(3, &dots[TILE][1], sizeof *dots);
    touch(dots);
}

static void multiply_int8_in_tiles(const Product *product, Part part) {
    if (part.rows < FEWEST_TILE_ROWS) return multiply_int8(product, part);
    if (product->matrix->is_by_rows)
        return multiply_by_rows(product, part, TILE_SPARSE_SIXTEENTHS, multiply_live_int8,
                                multiply_int8_in_tiles);
    configure_tiles();
    const Operand *input = product->input;
    Ints dots[2 * TILE][2];
    int panels = panels_in(part), count = parts_of(part.rows, 2 * TILE);
    for (int column = part.column; column < part.column + part.columns; column += panels * PANEL)
        for (int number = 0, row = part.row; number < count; number++, row += 2 * TILE) {
            Tile tile = tile_at(product, part, row, column, number, count);
            int height = min(part.row + part.rows - row, 2 * TILE);
            tile_dots(&tile, INT8, input->levels + row * input->stride, input->stride, height, panels, dots);
            for (int p = 0; p < panels; p++, tile.column += PANEL) {
                for (int r = 0; tile.line && r < height; r++) dots[r][p] += earlier_sum(&tile, r, 0);
                put_int8(&tile, height, 1, &dots[0][p], 2, input->zero);
            }
        }
}

// Tiles round their sums differently from vectors, so the choice cannot depend on the number of rows.
// Skipping zeros saves a lone row more than tiles would.
INLINE bool takes_terms(const Matrix *matrix, const Operand *input) {
    return matrix->precision == BFLOAT16 && matrix->lines % TILE == 0 && !input->is_sparse;
}

// A float's 24 bits are exactly the sum of three bfloat16s, each of which goes through the product as a row.
static void split_into_terms(const Matrix *matrix, const Operand *input, int row) {
    typedef uint16_t Bfloat16s __attribute__((vector_size(2 * LANES)));
    const float *x = input->values + row * input->values_stride;
    uint16_t *terms = input->terms + TERMS * row * input->stride;
    size_t stride = input->stride;
    for (int i = 0, width = takes_terms(matrix, input) ? matrix->rows : 0; i < width; i += LANES) {
        Floats rest = load(x + i);
        UNROLLED (t, TERMS) {
            Bfloat16s term = __builtin_convertvector((Words)rest >> 16, Bfloat16s);
            memcpy(terms + t * stride + i, &term, sizeof term);
            rest -= (Floats)((Words)rest & 0xFFFF0000);
        }
    }
}

// Only whole sums leave the tiles, so it takes the whole depth in a product's last part.
static void multiply_bfloat16_in_tiles(const Product *product, Part part) {
    enum { MOST = 2 * TILE / TERMS };
    const Operand *input = product->input;
    if (!takes_terms(product->matrix, input)) return avx512_floats.multiply(product, part);
    if (part.line + part.lines < product->matrix->lines) return;
    part.line = 0, part.lines = product->matrix->lines;
    configure_tiles();
    Ints dots[2 * TILE][2];
    int panels = panels_in(part), count = parts_of(part.rows, MOST);
    for (int column = part.column; column < part.column + part.columns; column += panels * PANEL)
        for (int number = 0, row = part.row; number < count; number++, row += MOST) {
            Tile tile = tile_at(product, part, row, column, number, count);
            int height = min(part.row + part.rows - row, MOST);
            tile_dots(&tile, BFLOAT16, (const uint8_t *)(input->terms + TERMS * row * input->stride),
                      input->stride * sizeof *input->terms, TERMS * height, panels, dots);
            Output output = output_of(&tile);
            for (int r = 0; r < height; r++)
                for (int p = 0; p < panels; p++)
                    put(output, r, p * PANEL,
                        (Floats)dots[TERMS * r][p] +
                            ((Floats)dots[TERMS * r + 1][p] + (Floats)dots[TERMS * r + 2][p]));
        }
}

// Each block has scales of its own, but a tile is two blocks deep. So the weights of each get a tile whose
// other half is zeros: lines 0 to 15, and 8 to 23, of `bytes`.
INLINE void unpack_blocks(const uint8_t *weights, int blocks, Ints bytes[3 * TILE / 2]) {
    typedef int8_t Bytes __attribute__((vector_size(4 * LANES)));
    for (int block = 0; block < blocks; block++)
        UNROLLED (i, 2 * BLOCK_LINES)
            bytes[block * TILE + i] =
                (Ints)((Bytes)nibbles_of(weights + (block * BLOCK_LINES + i / 2) * LINE, i % 2) -
                       NIBBLE_ZERO);
}

// Up to INT4_ROWS rows by one panel. Tiles 0 and 1 hold the two blocks' sums, 4 rows, and 6 and 7 weights.
INLINE void int4_in_tiles(const Tile *tile, int height) {
    Blocks b = blocks_of(tile);
    Ints bytes[3 * TILE / 2] = {0}, dots[2][TILE];
    Floats sums[INT4_ROWS];
    for (int r = 0; r < height; r++) sums[r] = (Floats)earlier_sum(tile, r, 0);
    for (int block = 0, end = tile->lines / BLOCK_LINES; block < end; block += 2) {
        bool has_second = block + 1 < end;
        Floats steps[] = {steps_of(&b, block, 0), steps_of(&b, block + has_second, 0)};
        UNROLLED (i, 2 * BLOCK_LINES) prefetch(b.weights, b.apart + (block * BLOCK_LINES + i) * LINE);
        UNROLLED (i, 2) prefetch_steps(&b, 1, (block + i) * BLOCK_LINES * LINE);
        unpack_blocks(b.weights + block * BLOCK_LINES * LINE, 1 + has_second, bytes);
        touch(bytes);
        _tile_loadd(6, bytes, LINE);
        _tile_loadd(7, bytes + TILE / 2, LINE);
        for (int row = 0; row < height; row += TILE) {
            _tile_zero(0);
            _tile_zero(1);
            _tile_loadd(4, b.levels + row * b.stride + block * BLOCK, b.stride);
            _tile_dpbssd(0, 4, 6);
            _tile_dpbssd(1, 4, 7);
            _tile_stored(0, dots[0], LINE);
            _tile_stored(1, dots[1], LINE);
            touch(dots);
            for (int r = row; r < min(row + TILE, height); r++) {
                const float *scales = b.scales + r * b.blocks + block;
                Floats sum = add_scaled(sums[r], dots[0][r - row], steps[0], scales[0]);
                sums[r] = has_second ? add_scaled(sum, dots[1][r - row], steps[1], scales[1]) : sum;
            }
        }
    }
    Output output = output_of(tile);
    for (int r = 0; r < height; r++) put(output, r, 0, sums[r]);
}

static void multiply_int4_in_tiles(const Product *product, Part part) {
    if (part.rows < FEWEST_TILE_ROWS) return multiply_int4(product, part);
    if (product->matrix->is_by_rows)
        return multiply_by_rows(product, part, TILE_SPARSE_SIXTEENTHS, multiply_live_int4,
                                multiply_int4_in_tiles);
    configure_tiles();
    for (int column = part.column; column < part.column + part.columns; column += PANEL)
        for (int row = part.row, end = row + part.rows; row < end; row += INT4_ROWS)
            int4_in_tiles(&(Tile){product, row, column, part.line, part.lines}, min(end - row, INT4_ROWS));
}
