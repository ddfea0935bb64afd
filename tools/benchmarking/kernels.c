// Times products alone. tools/benchmark_kernels.py builds and runs it:
//
//   kernels SET THREADS SECONDS {PRECISION ROWS DEPTH COLUMNS LIVE_PERCENT}...
//
// It prints the set that ran and, for each product, its best microseconds of rounding and of multiplying.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "product.h"

// Copies of the matrix take turns, so that it comes from memory as a large model's would.
enum { COLD_BYTES = 128 << 20, MOST_COPIES = 1024, FEWEST_ROUNDS = 3 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static uint32_t random_bits(void) {
    static uint32_t seed;
    return (seed = seed * 1664525 + 1013904223) >> 8;
}

// Bell-shaped, and exactly a bfloat16.
static float random_value(void) {
    uint32_t bits = random_bits();
    return ((int)(bits & 31) + (int)(bits >> 8 & 31) + (int)(bits >> 16 & 31) - 46) / 64.0f;
}

static Matrix random_matrix(Arena *arena, const Kernels *kernels, Precision precision, Stored stored,
                            int depth, int columns) {
    Matrix matrix = new_matrix(arena, kernels, precision, depth, columns, &stored);
    ASSERT(!arena->has_failed);
    size_t bytes = (size_t)STRIP / PANEL * matrix.lines * LINE;
    Matrix first = matrix;
    first.columns = STRIP;
    pack_strip(&first, &stored, 0);
    for (int strip = 0; strip < strips_of(&matrix); strip++) {
        size_t scales = precision == INT4 ? STRIP * scale_lines(&matrix) : STRIP;
        memmove(matrix.panels + strip * bytes, matrix.panels, bytes);
        if (matrix.scales) memmove(matrix.scales + strip * scales, matrix.scales, scales * sizeof(float));
        if (matrix.sums) memmove(matrix.sums + strip * STRIP, matrix.sums, STRIP * sizeof(int32_t));
        if (matrix.group_sums) kernels->measure_strip(&matrix, strip);
    }
    return matrix;
}

static void time_product(const Kernels *kernels, Team *team, double seconds, Precision precision, int rows,
                         int depth, int columns, int live_percent) {
    Arena arena = {0};
    size_t in_stride = round_up(depth, STRIP) + PANEL, stride = round_up(columns, STRIP) + PANEL;
    float *weights = arena_take(&arena, STRIP * in_stride * sizeof(float)),
          *x = arena_take(&arena, rows * in_stride * sizeof(float)),
          *out = arena_zeros(&arena, 2 * rows * stride * sizeof(float));
    size_t scale_count = (size_t)round_up(columns, STRIP) * parts_of(depth, BLOCK);
    float *scales = arena_take(&arena, scale_count * sizeof(float));
    int8_t *levels = arena_take(&arena, STRIP * in_stride);
    Operand room = new_operand(&arena, rows, depth);
    ASSERT(!arena.has_failed);
    for (size_t i = 0; i < scale_count; i++) scales[i] = random_value();
    for (size_t i = 0; i < STRIP * in_stride; i++) levels[i] = 64 * (weights[i] = random_value());
    for (size_t i = 0; i < rows * in_stride; i++)
        x[i] = live_percent == 100 ? random_value() : (int)(random_bits() % 100) < live_percent;
    Stored stored = {precision < INT8 ? (void *)weights : levels, scales, false, live_percent < 100};
    static Matrix copies[MOST_COPIES];
    int count = 0;
    for (size_t before = arena.size; count < MOST_COPIES && arena.size - before < COLD_BYTES; count++)
        copies[count] = random_matrix(&arena, kernels, precision, stored, depth, columns);
    Operand input = operand_for(copies, room, x, in_stride);
    if (live_percent < 100) input.is_sparse = true, input.zero = 0;
    double rounding = INFINITY, multiplying = INFINITY, end = now() + seconds;
    int in_a_round = max(min(count, 1e9 / rows / depth / columns), 1);
    for (int round = 0, turn = 0; round < FEWEST_ROUNDS || now() < end; round++) {
        double start = now();
        for (int row = 0; row < rows; row++) round_for(kernels, copies, &input, row);
        double rounded = now();
        for (int i = 0; i < in_a_round; i++)
            run_product(
                kernels, team,
                (Product){&copies[turn++ % count], &input, out, stride, true, out + rows * stride, stride},
                rows);
        rounding = fmin(rounding, rounded - start);
        multiplying = fmin(multiplying, (now() - rounded) / in_a_round);
    }
    printf("%g %g\n", 1e6 * rounding, 1e6 * multiplying);
    arena_free(&arena);
}

int main(int count, char **words) {
    Note note;
    const Kernels *kernels = choose_kernels(words[1], &note);
    if (!kernels) return fprintf(stderr, "there is no instruction set %s\n", words[1]), 1;
    kernels = with_tiles(kernels, words[1], true, &note);
    puts(kernels->name);
    Team *team = team_enter(pool_new(atoi(words[2])));
    for (char **word = words + 4; word + 5 <= words + count; word += 5)
        time_product(kernels, team, atof(words[3]), atoi(word[0]), atoi(word[1]), atoi(word[2]),
                     atoi(word[3]), atoi(word[4]));
}
