// Work on the scores of the whole vocabulary, and on single tokens of an int8 output projection.
#pragma once
#include "softmax.h"

static void cap_scores(float *scores, int count, float cap) {
    for (int i = 0; i < count; i += LANES) {
        Floats x = load(scores + i);
        store(scores + i, where(magnitude(x) < INFINITY, capped(x, cap), x));
    }
}

static float strip_peak(const float *strip) {
    Floats peaks = splat(-INFINITY);
    Ints is_nan = {0};
    UNROLLED (v, PER_STRIP) {
        Floats scores = load(strip + v * LANES);
        peaks = larger(peaks, scores);
        is_nan |= scores != scores;
    }
    return nonzero_lanes(is_nan) ? NAN : largest_of(peaks);
}

static float strip_sum_exp(const float *strip, float peak) {
    Floats sums = splat(0);
    for (int i = 0; i < STRIP; i += LANES) sums += exponential(load(strip + i) - peak);
    return sum_of(sums);
}

static Summary add_up(const float *first, const float *second, const float *bias, float *strip) {
    Floats scores[PER_STRIP], peaks = splat(-INFINITY), sums = splat(0);
    Ints is_nan = {0};
    UNROLLED (v, PER_STRIP) {
        __builtin_prefetch(strip + STRIP + v * LANES, 1, 2);
        scores[v] = load(first + v * LANES) + (load(second + v * LANES) + load(bias + v * LANES));
        store(strip + v * LANES, scores[v]);
        peaks = larger(peaks, scores[v]);
        is_nan |= scores[v] != scores[v];
    }
    float peak = largest_of(peaks);
    UNROLLED (v, PER_STRIP) sums += rough_exponential(scores[v] - peak);
    return (Summary){nonzero_lanes(is_nan) ? NAN : peak, sum_of(sums)};
}

static uint64_t strip_reaching(const float *strip, const float *errors, float reach, float floor) {
    uint64_t found = 0;
    UNROLLED (v, PER_STRIP)
        found |= (uint64_t)nonzero_lanes(load(strip + v * LANES) + load(errors + v * LANES) * reach >= floor)
                 << v * LANES;
    return found;
}

// If a score s is off by at most b, e^s is off by at most b e^(s + b). The float whose bits are (y + 127)
// 2^23 is from 2^y to 1.07 times that, which will do for a bound.
static float doubt(const float *scores, const float *errors, int count, float reach, float floor,
                   float peak) {
    Floats sums[4] = {0};
    for (int i = 0; i < count; i += 4 * LANES)
        UNROLLED (v, 4) {
            Floats bound = load(errors + i + v * LANES) * reach, most = load(scores + i + v * LANES) + bound;
            Floats bits = multiply_add(larger(splat(-60), most - peak), splat(1.44269504f * 0x1p23f),
                                       splat(127 * 0x1p23f));
            Ints weights = __builtin_convertvector(where(most < floor, bits, splat(0)), Ints);
            sums[v] = multiply_add(bound, (Floats)weights, sums[v]);
        }
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void weigh(const float *scores, int count, float peak, float temperature, float *weights) {
    for (int i = 0; i < count; i += LANES)
        store(weights + i, exponential((load(scores + i) - peak) / temperature));
}

// Zeros pad both rows to whole strips.
static float dot_levels(const float *x, const int8_t *levels, int width) {
    Floats sums[4] = {0};
    for (int i = 0; i < width; i += 4 * LANES)
        UNROLLED (v, 4)
            sums[v] =
                multiply_add(load(x + i + v * LANES), to_floats(load_bytes(levels + i + v * LANES)), sums[v]);
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Of Gaussian values, 16 levels lose least when they are a third of the deviation apart. A token with
// outliers gets wider steps, since what is clipped off is lost whole.
static Rounded estimate(const int8_t *levels, float scale, const float *center, const float *factors,
                        int width, uint8_t *first_line) {
    Floats squares = splat(0), peaks = splat(0), errors = splat(0), w[width / LANES];
    for (int i = 0; i < width; i += LANES) {
        Floats x = w[i / LANES] =
            (to_floats(load_bytes(levels + i)) * scale - load(center + i)) * load(factors + i);
        squares = multiply_add(x, x, squares);
        peaks = larger(peaks, magnitude(x));
    }
    float length = sqrtf(sum_of(squares)),
          step = fmaxf(0.36f * length / sqrtf(width), largest_of(peaks) / 10) + 1e-30f;
    for (int i = 0; i < width; i += BLOCK) {
        uint32_t nibbles[BLOCK / 4];
        UNROLLED (v, BLOCK / LANES) {
            Floats x = w[i / LANES + v] * (1 / step);
            Ints rounded = nearest(-larger(-larger(x, splat(-8)), splat(-7)));
            errors = multiply_add(x - to_floats(rounded), x - to_floats(rounded), errors);
            store_low_bytes((uint8_t *)nibbles + v * LANES, rounded + 8);
        }
        UNROLLED (line, BLOCK / 8) {
            uint32_t packed = nibbles[2 * line] | nibbles[2 * line + 1] << 4;
            memcpy(first_line + (i / 8 + line) * LINE, &packed, sizeof packed);
        }
    }
    return (Rounded){isnan(length) ? NAN : step, length, sqrtf(sum_of(errors)) * step};
}
