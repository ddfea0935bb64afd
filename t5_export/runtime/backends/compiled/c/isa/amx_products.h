// Products in tile registers, each of which multiplies 16 rows by 16 lines of a panel at once. An operand has
// room for whole tiles, and the spare rows' sums are ignored.
#pragma once

// Tiles were three times as quick as vectors for int8 on an Emerald Rapids, so they take over from the live
// rows at a third of the vectors' share. Nothing else here has been timed.
enum { FEWEST_TILE_ROWS = 7, TILE_SPARSE_SIXTEENTHS = 1 };
enum { TERMS = 3, INT4_ROWS = 4 * TILE };

// GCC does not know that tiles are loaded from memory and stored to it.
INLINE void touch(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

// These are macros, since a tile's number must be written out.
#define START_SUMS(sums)                                                       \
    do {                                                                       \
        if (tile->line)                                                        \
            _tile_loadd(sums, &dots[sums / 2 * TILE][sums % 2], sizeof *dots); \
        else                                                                   \
            _tile_zero(sums);                                                  \
    } while (0)
#define MULTIPLY_TILES(sums, rows, weights)      \
    do {                                         \
        if (precision == INT8)                   \
            _tile_dpbusd(sums, rows, weights);   \
        else                                     \
            _tile_dpbf16ps(sums, rows, weights); \
    } while (0)

// Up to 32 rows by one or two panels. Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights.
INLINE void tile_dots(const Tile *tile, Precision precision, int height, int panels, Ints dots[2 * TILE][2]) {
    const Operand *input = tile->product->input;
    int terms = precision == INT8 ? 1 : TERMS;
    size_t term_bytes = input->stride * (precision == INT8 ? 1 : sizeof *input->terms),
           stride = terms * term_bytes;
    const uint8_t *rows =
        (precision == INT8 ? input->levels : (uint8_t *)input->terms) + tile->row * stride + tile->line * 4;
    const uint8_t *weights = first_weights(tile);
    size_t apart = tile->product->matrix->panel_bytes;
    bool is_tall = height > TILE, is_wide = panels > 1;
    for (int r = 0; tile->line && r < height; r++)
        for (int p = 0; p < panels; p++) dots[r][p] = earlier_sum(tile, r, p * PANEL);
    touch(dots);
    START_SUMS(0);
    START_SUMS(1);
    START_SUMS(2);
    START_SUMS(3);
    for (size_t line = 0, ahead = 0; line < (size_t)tile->lines; line += TILE) {
        _tile_loadd(6, weights + line * LINE, LINE);
        if (is_wide) _tile_loadd(7, weights + apart + line * LINE, LINE);
        UNROLLED (t, terms) {
            _tile_loadd(4, rows + t * term_bytes + line * 4, stride);
            if (is_tall) _tile_loadd(5, rows + TILE * stride + t * term_bytes + line * 4, stride);
            MULTIPLY_TILES(0, 4, 6);
            if (is_wide) MULTIPLY_TILES(1, 4, 7);
            if (is_tall) MULTIPLY_TILES(2, 5, 6);
            if (is_tall && is_wide) MULTIPLY_TILES(3, 5, 7);
        }
        for (size_t end = (line + TILE) * tile->pace; ahead < end; ahead += LINE)
            UNROLLED (p, 2) prefetch(weights, p * apart + tile->lead + ahead);
    }
    _tile_stored(0, &dots[0][0], sizeof *dots);
    if (is_wide) _tile_stored(1, &dots[0][1], sizeof *dots);
    if (is_tall) _tile_stored(2, &dots[TILE][0], sizeof *dots);
    if (is_tall && is_wide) _tile_stored(3, &dots[TILE][1], sizeof *dots);
    touch(dots);
}

INLINE void multiply_in_tiles(const Product *product, Part part, Precision precision) {
    configure_tiles();
    Ints dots[2 * TILE][2];
    int panels = min(part.columns / PANEL, 2), count = parts_of(part.rows, 2 * TILE),
        end = part.column + part.columns;
    for (part.columns = panels * PANEL; part.column < end; part.column += part.columns)
        for (int number = 0, row = part.row; number < count; number++, row += 2 * TILE) {
            Tile tile = tile_of(product, part, row, number, count);
            if (count == 1) tile.lead = panels * product->matrix->panel_bytes;
            int height = min(part.row + part.rows - row, 2 * TILE);
            tile_dots(&tile, precision, height, panels, dots);
            for (int p = 0; p < panels; p++, tile.column += PANEL) {
                Output output = output_of(&tile);
                if (precision == INT8) put_int8(&tile, height, 1, &dots[0][p], 2, product->input->zero);
                for (int r = 0; precision != INT8 && r < height; r++) put(output, r, 0, (Floats)dots[r][p]);
            }
        }
}

static void multiply_int8_in_tiles(const Product *product, Part part) {
    if (part.rows < FEWEST_TILE_ROWS)
        multiply_int8(product, part);
    else if (product->matrix->is_by_rows)
        multiply_by_rows(product, part, TILE_SPARSE_SIXTEENTHS, multiply_live_int8, multiply_int8_in_tiles);
    else
        multiply_in_tiles(product, part, INT8);
}

// Tiles round their sums differently from vectors, so the choice cannot depend on the number of rows.
// Skipping zeros saves a lone row more than tiles would.
INLINE bool takes_terms(const Matrix *matrix, const Operand *input) {
    return matrix->precision == BFLOAT16 && matrix->lines % TILE == 0 && !input->is_sparse;
}

// A float's 24 bits are exactly the sum of three bfloat16s, whose products with a bfloat16 are exact too.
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

static void multiply_bfloat16_in_tiles(const Product *product, Part part) {
    if (takes_terms(product->matrix, product->input))
        multiply_in_tiles(product, part, BFLOAT16);
    else
        avx512_floats.multiply(product, part);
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
