// One query's softmax, taken a stretch of keys at a time, so that memory does not grow with length.
#pragma once
#include <float.h>

#include "vectors.h"

typedef struct {
    int position, head;
    float peak, total;  // Of the scores so far, and of their weights.
    float fading;       // What the last stretch's peak leaves of the earlier weights.
    const float *values;
    float *out;
} Query;

INLINE Query query_of(const Attention *a, int number) {
    int token = number / a->heads, head = number % a->heads, channel = head * a->keys->cache.size;
    return (Query){a->position + token, head, .peak = -FLT_MAX,
                   .values = a->queries + token * a->query_stride + channel,
                   .out = a->out + token * a->out_stride + channel};
}

INLINE int place_among(const Keys *keys, const Query *query) {
    return keys->block ? min(query->position / keys->block, keys->count - 1) : query->position;
}

// What any of the queries from `first` to `last` sees.
INLINE Range seen_by(const Keys *keys, const Query *first, const Query *last) {
    return (Range){max(place_among(keys, first) - keys->before, 0),
                   min(place_among(keys, last) + keys->after + 1, keys->count)};
}

// Within 4e-6 of e^x, for x up to 0. That is less than a weight loses when it is rounded to 16 bits.
INLINE Floats rough_exponential(Floats x) {
    static const float terms[] = {0.0559175f, 0.240247f, 0.693122f, 0.999999f};
    x = larger(x * 1.44269504f, splat(-127));
    Ints n = nearest(x);
    Floats r = x - to_floats(n), series = splat(0.00957010f);
    UNROLLED (i, COUNT_OF(terms)) series = multiply_add(series, r, splat(terms[i]));
    return series * (Floats)(((Words)n + 127) << 23);
}

// cap x tanh(x / cap)
INLINE Floats capped(Floats x, float cap) {
    Floats e = exponential(magnitude(x) * (-2 / cap));
    return (Floats)((Ints)(cap * (1 - e) / (1 + e)) | ((Ints)x & INT32_MIN));
}

// Makes a stretch's products into scores, and moves the query's peak. Products of levels come with the
// `key_steps` and the `step` that undo their rounding.
INLINE void finish_scores(const Attention *a, const Keys *keys, Query *query, Range stretch, float *scores,
                          bool are_levels, const float *key_steps, float step) {
    Range seen = seen_by(keys, query, query);
    int first = seen.start - stretch.start, end = seen.end - stretch.start, reach = a->reach,
        offset = stretch.start - place_among(keys, query);
    const float *bias = keys->bias ? keys->bias + query->head * bias_stride(reach) + PAGE + reach : NULL;
    float cap = a->cap, before = query->peak;
    Floats peaks = splat(before);
    for (int i = 0; i < stretch.end - stretch.start; i += LANES) {
        Floats x =
            are_levels ? to_floats(load_ints(scores + i)) * (load(key_steps + i) * step) : load(scores + i);
        if (cap) x = capped(x, cap);
        if (bias) x += load(bias + min(max(offset + i, -reach - PAGE), reach));
        if (i < first || i + LANES > end)
            x = where(first_lanes(end - i) & ~first_lanes(first - i), x, splat(-INFINITY));
        store(scores + i, x);
        peaks = larger(peaks, x);
    }
    query->peak = largest_of(peaks);
    query->fading = query->total ? exponential(splat(before - query->peak))[0] : 1;
}

// Whole vectors would spill into the next head's channels.
INLINE void finish_query(const Query *query, const float *restrict mixed, int size) {
    float *restrict out = query->out, share = 1 / query->total;
    for (int d = 0; d < size; d += 8)
        UNROLLED (e, 8) out[d + e] = mixed[d + e] * share;
}
