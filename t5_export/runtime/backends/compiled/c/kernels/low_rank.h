// An adapter's update of one row of a product.
#pragma once
#include "float_product.h"

// Of `ranks` ranks, whose two factors lie at `packed`. Returns what follows them.
INLINE const uint8_t *add_ranks(const LowRank *update, const uint8_t *packed, const float *x, float *out,
                                int ranks, Precision precision) {
    int depth = precision == FLOAT32 ? 1 : 2, inputs = update->inputs, columns = update->columns;
    Floats sums[MANY_RANKS];
    UNROLLED (r, ranks) sums[r] = splat(0);
    for (int i = 0; i < inputs; i += PANEL, packed += ranks / depth * LINE)
        UNROLLED (v, PER_PANEL) {
            Floats part = load_part(x, i + v * LANES, inputs);
            UNROLLED (r, ranks) {
                Floats down =
                    float_weights(packed + r / depth * LINE + v * sizeof part, precision, r % depth);
                sums[r] = multiply_add(part, down, sums[r]);
            }
        }
    UNROLLED (r, ranks) sums[r] = splat(sum_of(sums[r]));
    for (int i = 0; i < columns; i += PANEL, packed += ranks / depth * LINE)
        UNROLLED (v, PER_PANEL) {
            Floats added = splat(0);
            UNROLLED (r, ranks) {
                Floats up = float_weights(packed + r / depth * LINE + v * sizeof added, precision, r % depth);
                added = multiply_add(sums[r], up, added);
            }
            store(out + i + v * LANES, load(out + i + v * LANES) + added);
        }
    return packed;
}

INLINE void add_low_rank_of(const LowRank *update, const float *x, float *out, Precision precision) {
    const uint8_t *packed = update->packed;
    for (int done = 0; done < update->rank; done += next_ranks(update->rank - done))
        packed = next_ranks(update->rank - done) == MANY_RANKS
                     ? add_ranks(update, packed, x, out, MANY_RANKS, precision)
                     : add_ranks(update, packed, x, out, FEW_RANKS, precision);
}

static void add_low_rank(const LowRank *update, const float *x, float *out) {
    if (update->precision == FLOAT32)
        add_low_rank_of(update, x, out, FLOAT32);
    else
        add_low_rank_of(update, x, out, BFLOAT16);
}
