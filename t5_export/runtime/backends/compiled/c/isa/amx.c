// x86 with tile registers: Sapphire Rapids and later.
#include "../kernels.h"

#if defined(__AMX_INT8__) || defined(EMULATED)
#include "avx512_vectors.h"

enum { TILE = 16 };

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

// Each of the eight tiles is 16 rows of 64 bytes.
static void configure_tiles(void) {
    _Alignas(LINE) static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {
        .palette = 1, .bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    restore_tiles((const TileConfig *)&shapes);  // Another library may have used this thread's tiles.
}

#include "amx_products.h"

#include "amx_attention.h"

const Kernels amx_kernels = {"amx",
                             &avx512_floats,
                             multiply_int8_in_tiles,
                             multiply_int4_in_tiles,
                             multiply_estimates,
                             .multiply_bfloat16 = multiply_bfloat16_in_tiles,
                             .split_row = split_into_terms,
                             .save_tiles = save_tiles,
                             .restore_tiles = restore_tiles,
                             .store_for_tiles = store_for_tiles,
                             .attend_in_tiles = attend_in_tiles};
#else
const Kernels amx_kernels = {.name = "amx"};
#endif
