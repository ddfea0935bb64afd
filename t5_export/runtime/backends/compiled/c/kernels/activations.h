// The feed-forward layer's activation functions. Each keeps a NaN.
#pragma once
#include "vectors.h"

INLINE Floats times_sigmoid(Floats x, Floats of) { return x / (1 + exponential(-of)); }

// By Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
INLINE Floats gelu(Floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    Floats z = magnitude(x) * 0.707106781f, t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
    Floats series = splat(1.061405429f);
    UNROLLED (i, COUNT_OF(terms)) series = multiply_add(series, t, splat(terms[i]));
    Floats tail = 0.5f * series * exponential(-z * z);
    return x * where(x < 0, tail, 1 - tail);
}

INLINE Floats activated(Activation activation, Floats x) {
    if (activation == T5_RELU) return where(x < 0, splat(0), x);
    if (activation == T5_GELU) return gelu(x);
    if (activation == T5_SILU) return times_sigmoid(x, x);
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    return times_sigmoid(x, 1.59576912f * multiply_add(0.044715f * x * x, x, x));
}

// A gated row is the gate's inputs and then the other factors. The result takes the place of the first.
static void activate(Activation activation, bool is_gated, float *x, int width) {
    for (int i = 0; i < width; i += LANES) {
        Floats y = activated(activation, load(x + i));
        store(x + i, is_gated ? y * load(x + width + i) : y);
    }
}
