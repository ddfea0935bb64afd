// Attention over pages, in floats or in levels of 16 bits. Either way keys and values are lines of 4-byte
// words, and a word of levels holds two that one instruction multiplies and adds.
//
// Stretches start at multiples of STRETCH, and a key that a query does not see adds an exact zero. So a
// query's result does not depend on those that go with it.
#pragma once
#include "softmax.h"
#include "tiles.h"

// On a Zen 5 core, heads of 64 and 512 keys: 16 scores take 15 ns in levels, and 25 to 29 in floats. A
// stretch of 512 is no faster, and leaves each weight fewer levels.
enum { STRETCH = 16 * PAGE, MOST_QUERIES = 6, STORED_AHEAD = 4 };

// In levels: the length of a query, a key or a value, and the sum of a stretch's weights. No sum of products
// can then pass 31 bits.
static const float FULL_LEVEL = 32000;

typedef int16_t Levels __attribute__((vector_size(2 * LANES)));

typedef struct {
    const Attention *attention;
    const Keys *keys;
    Range stretch;
    bool is_first;
    Query queries[MOST_QUERIES];
    float query_steps[MOST_QUERIES], weight_steps[MOST_QUERIES];
    const char *heads[STRETCH / PAGE];
    const char *next[STRETCH / PAGE];  // What is fetched meanwhile.
    _Alignas(LINE) float key_steps[STRETCH], value_steps[STRETCH];
    _Alignas(LINE) float words[MOST_QUERIES][MAX_HEAD], weights[MOST_QUERIES][STRETCH + PANEL];
    _Alignas(LINE) float added[MOST_QUERIES][MAX_HEAD], mixed[MOST_QUERIES][MAX_HEAD];
} Progress;

INLINE void store_levels(void *to, Floats x) {
    Levels levels = __builtin_convertvector(nearest(x), Levels);
    memcpy(to, &levels, sizeof levels);
}

// From one level to the next. It is not finite if any of the channels is not.
INLINE float step_for(const float *x, int size) {
    Floats squares = splat(0);
    for (int d = 0; d < size; d += LANES)
        squares = multiply_add(load_part(x, d, size), load_part(x, d, size), squares);
    return sqrtf(sum_of(squares) + 1e-30f) * (1 / FULL_LEVEL);
}

INLINE float round_head(const float *x, int size, void *levels) {
    float step = step_for(x, size), per_unit = 1 / step;
    for (int d = 0; d < size; d += LANES) store_levels((int16_t *)levels + d, load(x + d) * per_unit);
    return step;
}

INLINE void store_token(const HeadCache *cache, int position, const float *key, const float *value,
                        bool is_rounded) {
    int size = cache->size, padded = round_up(size, PANEL), place = position % PAGE;
    float *head = (float *)head_in(cache, position), *keys = head + keys_offset(is_rounded) / 4,
          *values = head + values_offset(size, is_rounded) / 4 + (place >> is_rounded) * padded;
    float levels[MAX_HEAD / 2];
    if (is_rounded) head[place] = round_head(key, size, levels), key = levels;
    for (int d = 0; d < size >> is_rounded; d += 4)
        UNROLLED (e, 4) memcpy(keys + (d + e) * PAGE + place, key + d + e, 4);
    float per_unit = is_rounded ? 1 / (head[PAGE + place] = step_for(value, size)) : 1;
    for (int d = 0; d < padded; d += LANES) {
        Floats words = load_part(value, d, size);
        if (is_rounded) words = (Floats)nearest(words * per_unit);
        if (is_rounded && place % 2)
            words = (Floats)((Words)words << 16 | ((Words)load(values + d) & 0xFFFF));
        store(values + d, words);
    }
}

static void store_tokens(const HeadCache *cache, int position, int count, const float *keys,
                         const float *values, size_t stride) {
    size_t bytes = head_bytes(cache->size, cache->is_rounded), share = round_up(bytes / PAGE, LINE);
    for (int i = 0; i < count; i++) {
        // The next page and the next rows are rarely in the cache. On a Zen 5, this takes a head from 60 ns
        // to 46.
        for (size_t at = 0; at < share && i + PAGE - (position + i) % PAGE < count; at += LINE)
            prefetch(head_in(cache, position + i + PAGE), (position + i) % PAGE * share + at);
        for (int d = 0; d < cache->size && i + STORED_AHEAD < count; d += PANEL) {
            __builtin_prefetch(keys + (i + STORED_AHEAD) * stride + d);
            __builtin_prefetch(values + (i + STORED_AHEAD) * stride + d);
        }
        if (cache->is_rounded)
            store_token(cache, position + i, keys + i * stride, values + i * stride, true);
        else
            store_token(cache, position + i, keys + i * stride, values + i * stride, false);
    }
}

INLINE Floats add_products(Floats sums, const float *word, Floats words, bool is_rounded) {
    return is_rounded ? (Floats)add_short_dots((Ints)sums, splat_bytes(word), (Ints)words)
                      : multiply_add(splat(*word), words, sums);
}

// Few queries wait for memory: on a Zen 5, one with 35 keys takes 0.8 us with this, and 0.93 without.
INLINE bool fetches_ahead(int queries) { return queries <= 4; }

INLINE void score_tile(Progress *progress, int queries, int pages, int first_page, bool is_rounded) {
    const char *const *heads = progress->heads + first_page, *const *next = progress->next + first_page;
    Floats sums[MOST_QUERIES][PER_STRIP];
    UNROLLED (r, queries)
        UNROLLED (v, pages * PER_PANEL) sums[r][v] = splat(0);
    for (size_t d = 0, lines = progress->keys->cache.size >> is_rounded; d < lines; d++)
        UNROLLED (p, pages) {
            size_t offset = keys_offset(is_rounded) + d * LINE;
            if (fetches_ahead(queries)) prefetch(next[p], offset);
            Floats k[PER_PANEL];
            UNROLLED (v, PER_PANEL) k[v] = load(heads[p] + offset + v * sizeof *k);
            UNROLLED (r, queries)
                UNROLLED (v, PER_PANEL) {
                    Floats *sum = &sums[r][p * PER_PANEL + v];
                    *sum = add_products(*sum, &progress->words[r][d], k[v], is_rounded);
                }
        }
    UNROLLED (r, queries)
        UNROLLED (v, pages * PER_PANEL)
            store(&progress->weights[r][first_page * PAGE + v * LANES], sums[r][v]);
}

// Turns the queries' products into weights. Weights that meet levels take in each value's step, and are
// rounded.
INLINE void soften(Progress *progress, int queries, bool is_rounded) {
    int count = progress->stretch.end - progress->stretch.start;
    for (int r = 0; r < queries; r++)
        finish_scores(progress->attention, progress->keys, &progress->queries[r], progress->stretch,
                      progress->weights[r], is_rounded, progress->key_steps,
                      is_rounded ? progress->query_steps[r] : 1);
    for (int r = 0; r < queries; r++) {
        Query *query = &progress->queries[r];
        Floats sums = splat(0), scaled_sums = splat(0), peak = splat(query->peak);
        for (int i = 0; i < count; i += LANES) {
            Floats x = load(&progress->weights[r][i]) - peak,
                   weights = is_rounded ? rough_exponential(x) : exponential(x);
            sums += weights;
            if (is_rounded) weights *= load(progress->value_steps + i), scaled_sums += weights;
            store(&progress->weights[r][i], weights);
        }
        query->total = query->total * query->fading + sum_of(sums);
        if (is_rounded) progress->weight_steps[r] = sum_of(scaled_sums) * (1 / FULL_LEVEL) + 1e-30f;
    }
    for (int r = 0; is_rounded && r < queries; r++) {
        float *weights = progress->weights[r], per_unit = 1 / progress->weight_steps[r];
        for (int i = 0; i < count; i += LANES) store_levels(weights + i / 2, load(weights + i) * per_unit);
    }
}

static void soften_floats(Progress *progress, int queries) { soften(progress, queries, false); }
static void soften_levels(Progress *progress, int queries) { soften(progress, queries, true); }

// Adds the weighted values of the stretch, for `panels` x 16 channels from `channel` on.
INLINE void mix_tile(Progress *progress, int queries, int panels, int channel, bool is_rounded) {
    size_t size = progress->keys->cache.size, line_bytes = round_up(size, PANEL) * 4,
           lines = (progress->stretch.end - progress->stretch.start + is_rounded) >> is_rounded;
    Floats sums[MOST_QUERIES][PER_STRIP];
    UNROLLED (r, queries)
        UNROLLED (v, panels * PER_PANEL) sums[r][v] = splat(0);
    for (size_t line = 0, per_page = PAGE >> is_rounded; line < lines; line++) {
        size_t offset = values_offset(size, is_rounded) + channel * 4 + line % per_page * line_bytes;
        const char *values = progress->heads[line / per_page] + offset;
        UNROLLED (p, panels) {
            if (fetches_ahead(queries)) prefetch(progress->next[line / per_page], offset + p * LINE);
            Floats value[PER_PANEL];
            UNROLLED (v, PER_PANEL) value[v] = load(values + p * LINE + v * sizeof *value);
            UNROLLED (r, queries)
                UNROLLED (v, PER_PANEL) {
                    Floats *sum = &sums[r][p * PER_PANEL + v];
                    *sum = add_products(*sum, &progress->weights[r][line], value[v], is_rounded);
                }
        }
    }
    UNROLLED (r, queries)
        UNROLLED (v, panels * PER_PANEL) store(&progress->added[r][channel + v * LANES], sums[r][v]);
}

static void add_stretch(Progress *progress, int queries) {
    bool is_rounded = progress->keys->cache.is_rounded, is_first = progress->is_first;
    for (int r = 0, size = progress->keys->cache.size; r < queries; r++) {
        Floats step = splat(is_rounded ? progress->weight_steps[r] : 1),
               fading = splat(progress->queries[r].fading);
        for (int d = 0; d < size; d += LANES) {
            Floats added = load(&progress->added[r][d]);
            if (is_rounded) added = to_floats((Ints)added) * step;
            store(&progress->mixed[r][d],
                  is_first ? added : multiply_add(load(&progress->mixed[r][d]), fading, added));
        }
    }
}

INLINE void attend_to_stretch(Progress *progress, int queries, bool is_rounded) {
    int wide = WIDEST(queries), size = progress->keys->cache.size, page = 0, channel = 0,
        pages = parts_of(progress->stretch.end - progress->stretch.start, PAGE);
    for (; page + wide <= pages; page += wide) score_tile(progress, queries, wide, page, is_rounded);
    for (; wide > 2 && page + 2 <= pages; page += 2) score_tile(progress, queries, 2, page, is_rounded);
    for (; wide > 1 && page < pages; page++) score_tile(progress, queries, 1, page, is_rounded);
    (is_rounded ? soften_levels : soften_floats)(progress, queries);
    for (; channel + (wide - 1) * PANEL < size; channel += wide * PANEL)
        mix_tile(progress, queries, wide, channel, is_rounded);
    for (; wide > 1 && channel < size; channel += PANEL) mix_tile(progress, queries, 1, channel, is_rounded);
}

INLINE void attend_to_stretch_of(Progress *progress, int queries, bool is_rounded) {
    if (queries == 6)
        attend_to_stretch(progress, 6, is_rounded);
    else if (queries == 4)
        attend_to_stretch(progress, 4, is_rounded);
    else if (queries == 2)
        attend_to_stretch(progress, 2, is_rounded);
    else
        attend_to_stretch(progress, 1, is_rounded);
}

// Finds the stretch that starts at `start`, of the keys that are `seen`, and the one after it.
static void open_stretch(Progress *progress, Range seen, int start) {
    const Attention *a = progress->attention;
    const HeadCache *cache = &progress->keys->cache, *next = &a->next;
    int end = min(seen.end, (start / STRETCH + 1) * STRETCH);
    Range ahead = a->next_keys;
    if (end < seen.end)
        next = cache, ahead = (Range){end, seen.end};
    else if (progress->keys == a->keys && a->keys[1].count)
        next = &a->keys[1].cache, ahead = (Range){0, a->keys[1].count};
    progress->stretch = (Range){start, end};
    for (int i = 0; i < end - start; i += PAGE) {
        const char *head = progress->heads[i / PAGE] = head_in(cache, start + i);
        progress->next[i / PAGE] = ahead.start + i < ahead.end ? head_in(next, ahead.start + i) : head;
        if (!cache->is_rounded) continue;
        UNROLLED (line, 2) prefetch(progress->next[i / PAGE], line * LINE);
        UNROLLED (v, PER_PANEL) {
            int key = i + v * LANES;
            store(progress->key_steps + key, load(head + v * sizeof(Floats)));
            store(progress->value_steps + key,
                  keep_first(load(head + LINE + v * sizeof(Floats)), end - start - key));
        }
    }
}

static void attend_together(Progress *progress, int first, int queries) {
    const Attention *a = progress->attention;
    int size = a->keys->cache.size;
    bool is_rounded = a->keys->cache.is_rounded;
    for (int r = 0; r < queries; r++) {
        const float *values = (progress->queries[r] = query_of(a, first + r)).values;
        if (is_rounded)
            progress->query_steps[r] = round_head(values, size, progress->words[r]);
        else
            for (int d = 0; d < size; d += LANES) store(&progress->words[r][d], load(values + d));
    }
    progress->is_first = true;
    for (progress->keys = a->keys; progress->keys < a->keys + COUNT_OF(a->keys) && progress->keys->count;
         progress->keys++) {
        Range seen = seen_by(progress->keys, &progress->queries[0], &progress->queries[queries - 1]);
        for (int start = seen.start / PAGE * PAGE; start < seen.end; start = progress->stretch.end) {
            open_stretch(progress, seen, start);
            if (is_rounded)
                attend_to_stretch_of(progress, queries, true);
            else
                attend_to_stretch_of(progress, queries, false);
            add_stretch(progress, queries);
            progress->is_first = false;
        }
    }
    for (int r = 0; r < queries; r++) finish_query(&progress->queries[r], progress->mixed[r], size);
}

static void attend(const Attention *a) {
    Progress progress;
    progress.attention = a;
    for (int first = 0, count = a->tokens * a->heads, queries; first < count; first += queries) {
        int left = count - first;
        queries = left >= 6 && left != 8 ? 6 : left >= 4 ? 4 : min(left, 2);
        attend_together(&progress, first, queries);
    }
}
