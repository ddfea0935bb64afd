// Vectors of LANES numbers. An instruction set defines LANES, includes this, and defines what is declared
// here.
#pragma once
#include <math.h>
#include <string.h>

#include "../kernels.h"

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

enum { PER_PANEL = PANEL / LANES, PER_STRIP = STRIP / LANES };

// A loop whose bound is known once it is inlined, so that the arrays that it indexes become registers.
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)

INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats larger(Floats a, Floats b);
INLINE Ints nearest(Floats x);
INLINE Ints add_short_dots(Ints sums, Ints a, Ints b);  // Each lane of both is two signed numbers of 16 bits.
INLINE Ints load_bytes(const int8_t *from);
INLINE void store_low_bytes(void *to, Ints x);
INLINE unsigned nonzero_lanes(Ints x);  // A bit for each.

INLINE Ints load_ints(const void *from) {
    Ints x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }
INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// Four bytes, in every lane.
INLINE Ints splat_bytes(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return four + (Ints){0};
}

INLINE Ints first_lanes(int count) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(numbers) < count;
}

INLINE Floats keep_first(Floats x, int count) {
    return count >= LANES ? x : (Floats)((Ints)x & first_lanes(count));
}

// Zeros stand in for whatever lies past the row's end.
INLINE Floats load_part(const float *row, int at, int width) {
    return keep_first(load(row + at), width - at);
}

typedef float Four __attribute__((vector_size(16)));

INLINE Four quarter_of(Floats x, int at) { return (Four){x[at], x[at + 1], x[at + 2], x[at + 3]}; }

INLINE float sum_of(Floats x) {
    Four sums = quarter_of(x, 0);
    UNROLLED (i, LANES / 4 - 1) sums += quarter_of(x, 4 * i + 4);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

INLINE Floats rotated(Floats x, int by) {
    Floats moved;
    UNROLLED (i, LANES) moved[i] = x[(i + by) % LANES];
    return moved;
}

INLINE int32_t sum_of_ints(Ints x) {
    if (LANES > 8) x += (Ints)rotated((Floats)x, 8);
    if (LANES > 4) x += (Ints)rotated((Floats)x, 4);
    x += (Ints)rotated((Floats)x, 2);
    return x[0] + x[1];
}

INLINE float largest_of(Floats x) {
    if (LANES > 8) x = larger(x, rotated(x, 8));
    if (LANES > 4) x = larger(x, rotated(x, 4));
    x = larger(x, rotated(x, 2));
    return larger(x, rotated(x, 1))[0];
}

// e^x = 2^n e^r with |r| at most ln(2) / 2, where Taylor's series to the 7th power is within a float's
// rounding.
INLINE Floats exponential(Floats x) {
    Ints is_tiny = x < -87.0f;
    x = where(is_tiny, splat(0), where(x > 88.0f, splat(88), x));
    Ints n = nearest(x * 1.44269504f);
    Floats r = multiply_add(to_floats(n), splat(-0.693145752f), x);
    r = multiply_add(to_floats(n), splat(-1.42860677e-6f), r);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    Floats series = splat(1.0f / 5040);
    UNROLLED (i, COUNT_OF(terms)) series = multiply_add(series, r, splat(terms[i]));
    return (Floats)((Ints)(series * (Floats)(((Words)n + 127) << 23)) & ~is_tiny);
}
