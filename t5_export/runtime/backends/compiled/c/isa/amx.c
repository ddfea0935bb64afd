// x86 with tile registers: Sapphire Rapids and later. They multiply 16 rows by 16 lines of a panel at once.
#include "../kernels.h"

#if defined(__AMX_INT8__) || defined(EMULATED)
#include "avx512_vectors.h"

enum { TILE = 16, FEWEST_ROWS = 7, TILE_SPARSE_SIXTEENTHS = 1 };

static void save_tiles(TileConfig *config) {
    _tile_storeconfig(config);
    __asm__ volatile("" : : "r"(config) : "memory");  // GCC does not know that it writes all 64 bytes.
}

// Loading is slow, so it is done only if the shapes differ. A configuration of zeros releases the tiles.
static void restore_tiles(const TileConfig *config) {
    TileConfig present;
    save_tiles(&present);
    if (memcmp(&present, config, sizeof present)) _tile_loadconfig(config);
}

// Tiles 0 to 3 hold sums, 4 and 5 levels, and 6 and 7 weights. Each is 16 rows of 64 bytes.
static void configure_tiles(void) {
    _Alignas(LINE) static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {
        .palette = 1, .bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    restore_tiles((const TileConfig *)&shapes);  // Another library may have used this thread's tiles.
}

// Up to 32 rows by two panels. An operand has room for whole tiles, and the spare rows' sums are ignored.
INLINE void tile_dots(const Tile *tile, int height, const uint8_t *weights, size_t lines,
                      int32_t dots[2 * TILE][2 * PANEL]) {
    size_t stride = tile->product->input->stride, apart = panel_bytes(tile->product->matrix);
    const uint8_t *levels = tile->product->input->levels + tile->row * stride;
    __asm__ volatile("" : : "r"(levels), "r"(weights) : "memory");  // Nor that tiles are loaded from memory.
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (size_t line = 0, ahead = 0; line < lines; line += TILE) {
        _tile_loadd(4, levels + line * 4, stride);
        _tile_loadd(6, weights + line * LINE, LINE);
        _tile_loadd(7, weights + (lines + line) * LINE, LINE);
        if (height > TILE) _tile_loadd(5, levels + TILE * stride + line * 4, stride);
        _tile_dpbusd(0, 4, 6);
        _tile_dpbusd(1, 4, 7);
        if (height > TILE) _tile_dpbusd(2, 5, 6);
        if (height > TILE) _tile_dpbusd(3, 5, 7);
        for (size_t end = (line + TILE) * tile->pace; ahead < end; ahead += LINE)
            UNROLLED (p, 2) prefetch(first_panel(tile) + p * apart, tile->lead + ahead);
    }
    _tile_stored(0, &dots[0][0], sizeof *dots);
    _tile_stored(1, &dots[0][PANEL], sizeof *dots);
    if (height > TILE) _tile_stored(2, &dots[TILE][0], sizeof *dots);
    if (height > TILE) _tile_stored(3, &dots[TILE][PANEL], sizeof *dots);
    __asm__ volatile("" : : "r"(dots) : "memory");
}

// `weights` are two panels of bytes, each of `lines` lines.
INLINE void multiply_panels(const Product *product, int first_row, int rows, int column,
                            const uint8_t *weights, size_t lines) {
    _Alignas(LINE) int32_t dots[2 * TILE][2 * PANEL];
    int count = parts_of(rows, 2 * TILE);
    for (int number = 0; number < count; number++) {
        int row = first_row + number * 2 * TILE, height = min(first_row + rows - row, 2 * TILE);
        size_t bytes = panel_bytes(product->matrix);
        Tile tile = {product, row, column, 2 * bytes + number * bytes / count, bytes / lines / count + 1};
        tile_dots(&tile, height, weights, lines, dots);
        for (int r = 0; r < height; r++)
            UNROLLED (p, 2) finish_int8(product, row + r, column + p * PANEL, load_ints(&dots[r][p * PANEL]));
    }
}

static void multiply_int8_in_tiles(const Product *product, int first_row, int rows, int strip) {
    const Matrix *matrix = product->matrix;
    if (rows < FEWEST_ROWS || is_sparse_enough(product, first_row, rows, TILE_SPARSE_SIXTEENTHS)) {
        multiply_int8(product, first_row, rows, strip);
        return;
    }
    configure_tiles();
    for (int column = strip * STRIP; column < (strip + 1) * STRIP; column += 2 * PANEL) {
        const uint8_t *weights = matrix->panels + column / PANEL * panel_bytes(matrix);
        multiply_panels(product, first_row, rows, column, weights, matrix->lines);
    }
}

const Kernels amx_kernels = {"amx",
                             &avx512_floats,
                             multiply_int8_in_tiles,
                             multiply_int4,
                             multiply_estimates,
                             .save_tiles = save_tiles,
                             .restore_tiles = restore_tiles};
#else
const Kernels amx_kernels = {.name = "amx"};
#endif
