// The encoder's attention in tiles of bfloat16: 32 queries by 32 keys, and then by 32 channels.
//
// A tile is 32 keys deep, so two pages go together. The first has their keys, [2][size / 2][16][2], and the
// second their values, [size / 16][16 pairs of keys][16][2].
#pragma once
#include "../kernels/softmax.h"

enum { TILE_STRETCH = 8 * TILE_KEYS };  // Its scores and weights are about a core's first cache. Not timed.

typedef uint16_t Bfloats __attribute__((vector_size(2 * LANES)));

typedef struct {
    Query queries[TILE_KEYS];
    int count;
    _Alignas(LINE) uint16_t channels[TILE_KEYS][MAX_HEAD + TILE_KEYS],
        weights[TILE_KEYS][TILE_STRETCH + TILE_KEYS];
    _Alignas(LINE) float scores[TILE_KEYS][TILE_STRETCH + PANEL], mixed[TILE_KEYS][MAX_HEAD + PANEL];
} TileProgress;

// In the high halves.
INLINE Words nearest_bfloats(Floats x) { return ((Words)x + 0x8000) & 0xFFFF0000; }

INLINE void store_bfloats(uint16_t *to, Floats x) {
    Bfloats halves = __builtin_convertvector(nearest_bfloats(x) >> 16, Bfloats);
    memcpy(to, &halves, sizeof halves);
}

static void store_for_tiles(const HeadCache *cache, int position, int count, const float *keys,
                            const float *values, size_t stride) {
    int size = cache->size;
    for (int end = position + count; position < end; position++, keys += stride, values += stride) {
        int place = position % TILE_KEYS;
        char *key_lines = head_in(cache, position - place) + place / PAGE * size / 2 * LINE,
             *value_lines = head_in(cache, position - place + PAGE);
        uint16_t key[MAX_HEAD];
        if (!place) memset(value_lines, 0, size * LINE);  // Even a weight of zero would keep a stray NaN.
        for (int d = 0; d < size; d += LANES) {
            char *pairs = value_lines + (d + place / 2) * LINE;
            store(pairs,
                  (Floats)((Words)load(pairs) | nearest_bfloats(load(values + d)) >> (place % 2 ? 0 : 16)));
            store_bfloats(key + d, load(keys + d));
        }
        for (int d = 0; d < size; d += 2) memcpy(key_lines + d / 2 * LINE + place % PAGE * 4, key + d, 4);
    }
}

// Adds 32 rows of 32 numbers, times two tiles that lie `apart`, to the four tiles of sums.
INLINE void add_tile_products(const uint16_t *rows, size_t stride, const char *lines, size_t apart) {
    _tile_loadd(4, rows, stride);
    _tile_loadd(6, lines, LINE);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, lines + apart, LINE);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, (const char *)rows + TILE * stride, stride);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}

#define MOVE_SUMS(move, rows, column)                             \
    do {                                                          \
        move(0, &(rows)[0][column], sizeof *(rows));              \
        move(1, &(rows)[0][(column) + PANEL], sizeof *(rows));    \
        move(2, &(rows)[TILE][column], sizeof *(rows));           \
        move(3, &(rows)[TILE][(column) + PANEL], sizeof *(rows)); \
    } while (0)

// The compiler does not know that tiles are loaded from memory and stored there.
INLINE void share_with_tiles(TileProgress *progress) { __asm__ volatile("" : : "r"(progress) : "memory"); }

static void score_in_tiles(TileProgress *progress, const HeadCache *cache, Range stretch) {
    share_with_tiles(progress);
    for (int key = stretch.start; key < stretch.end; key += TILE_KEYS) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        for (int d = 0; d < cache->size; d += TILE_KEYS)
            add_tile_products(&progress->channels[0][d], sizeof *progress->channels,
                              head_in(cache, key) + d / 2 * LINE, cache->size / 2 * LINE);
        MOVE_SUMS(_tile_stored, progress->scores, key - stretch.start);
    }
    share_with_tiles(progress);
}

static void soften_for_tiles(TileProgress *progress, const Attention *a, const Keys *keys, Range stretch) {
    for (int r = 0; r < progress->count; r++)
        finish_scores(a, keys, &progress->queries[r], stretch, progress->scores[r], false, NULL, 1);
    for (int r = 0; r < progress->count; r++) {
        Query *query = &progress->queries[r];
        Floats sums = splat(0), peak = splat(query->peak);
        for (int i = 0; i < stretch.end - stretch.start; i += LANES) {
            Floats weights = rough_exponential(load(&progress->scores[r][i]) - peak);
            store_bfloats(&progress->weights[r][i], weights);
            sums += weights;
        }
        query->total = query->total * query->fading + sum_of(sums);
        for (int d = 0; d < keys->cache.size; d += LANES)
            store(&progress->mixed[r][d], load(&progress->mixed[r][d]) * query->fading);
    }
}

static void mix_in_tiles(TileProgress *progress, const HeadCache *cache, Range stretch) {
    share_with_tiles(progress);
    for (int d = 0; d < cache->size; d += 2 * PANEL) {
        MOVE_SUMS(_tile_loadd, progress->mixed, d);
        for (int key = stretch.start; key < stretch.end; key += TILE_KEYS)
            add_tile_products(&progress->weights[0][key - stretch.start], sizeof *progress->weights,
                              head_in(cache, key + PAGE) + d * LINE, TILE * LINE);
        MOVE_SUMS(_tile_stored, progress->mixed, d);
    }
    share_with_tiles(progress);
}

// The rows past the last query are multiplied too, whatever they hold, and ignored.
static void attend_in_tiles(const Attention *a) {
    TileProgress progress;
    int size = a->keys->cache.size;
    configure_tiles();
    for (int first = 0; first < a->tokens * a->heads; first += TILE_KEYS) {
        progress.count = min(a->tokens * a->heads - first, TILE_KEYS);
        for (int r = 0; r < progress.count; r++) {
            const float *values = (progress.queries[r] = query_of(a, first + r)).values;
            for (int d = 0; d < size; d += LANES) {
                store_bfloats(&progress.channels[r][d], load(values + d));
                store(&progress.mixed[r][d], splat(0));
            }
        }
        for (const Keys *keys = a->keys; keys < a->keys + COUNT_OF(a->keys) && keys->count; keys++) {
            Range seen = seen_by(keys, &progress.queries[0], &progress.queries[progress.count - 1]);
            for (int start = seen.start / TILE_KEYS * TILE_KEYS; start < seen.end; start += TILE_STRETCH) {
                Range stretch = {start, min(start + TILE_STRETCH, round_up(seen.end, TILE_KEYS))};
                score_in_tiles(&progress, &keys->cache, stretch);
                soften_for_tiles(&progress, a, keys, stretch);
                mix_in_tiles(&progress, &keys->cache, stretch);
            }
        }
        for (int r = 0; r < progress.count; r++) finish_query(&progress.queries[r], progress.mixed[r], size);
    }
}
