// Cuts deep and narrow products among many threads. Each must give the bits of its rows alone and uncut, and
// be near a sum of doubles. Its argument is the cap.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "product.h"

enum { ROWS = 50, DEPTH = 6200, COLUMNS = 70, STRIDE = 2 * STRIP, X_STRIDE = DEPTH + STRIP, THREADS = 8 };
enum { BLOCKS = (DEPTH + BLOCK - 1) / BLOCK };

static float x[ROWS][X_STRIDE], weights[DEPTH][COLUMNS], scales[COLUMNS * BLOCKS];
static float start[ROWS][STRIDE], alone[ROWS][STRIDE], cut[ROWS][STRIDE], carried[ROWS][STRIDE];
static int8_t levels[DEPTH][COLUMNS];
static uint8_t nibbles[COLUMNS][BLOCKS * BLOCK / 2];

static const Kernels *kernels;
static int narrow_parts, deep_parts;

static void count_and_multiply(const Product *product, Part part) {
    __atomic_fetch_add(&narrow_parts, part.columns < STRIP, __ATOMIC_RELAXED);
    __atomic_fetch_add(&deep_parts, part.line > 0, __ATOMIC_RELAXED);
    multiplier(kernels, product->matrix->precision)(product, part);
}

// Eighths from -1 to 7/8, which every precision holds exactly.
static void make_weights(void) {
    for (int k = 0; k < DEPTH; k++)
        for (int n = 0; n < COLUMNS; n++) {
            levels[k][n] = rand() % 16 - 8, weights[k][n] = levels[k][n] / 8.0f;
            nibbles[n][k / 2] |= (levels[k][n] + 8) << k % 2 * 4;
        }
}

static bool is_near(int row, bool adds, double tolerance) {
    for (int n = 0; n < COLUMNS; n++) {
        double sum = adds * start[row][n], squares = 0;
        for (int k = 0; k < DEPTH; k++)
            sum += (double)x[row][k] * weights[k][n], squares += x[row][k] * x[row][k];
        if (!(fabs(alone[row][n] - sum) <= tolerance * sqrt(squares))) return false;
    }
    return true;
}

static bool is_right(Team *team, Precision precision, int live_percent) {
    Arena arena = {0};
    bool adds = live_percent != 3, is_sparse = live_percent < 100, right = true;
    for (int i = 0; i < COUNT_OF(scales); i++) scales[i] = precision == INT8 ? 0.125f / 127 : 0.125f;
    const void *values = precision == INT4 ? (void *)nibbles : precision == INT8 ? (void *)levels : weights;
    Stored stored = {values, scales, false, is_sparse};
    Matrix matrix = new_matrix(&arena, kernels, precision, DEPTH, COLUMNS, &stored);
    for (int strip = 0; strip < 2; strip++) {
        pack_strip(&matrix, &stored, strip);
        if (matrix.group_sums) kernels->measure_strip(&matrix, strip);
    }
    Operand input = operand_for(&matrix, new_operand(&arena, ROWS, DEPTH), *x, X_STRIDE);
    if (is_sparse) input.is_sparse = true, input.zero = 0;
    for (int row = 0; row < ROWS; row++) {
        for (int k = 0; k < DEPTH; k++)
            x[row][k] = rand() % 100 < live_percent ? (float)rand() / RAND_MAX - 0.5f * !is_sparse : 0;
        for (int n = 0; n < STRIDE; n++) alone[row][n] = start[row][n] = rand() % 100;
        round_for(kernels, &matrix, &input, row);
        for (int column = 0; column < COLUMNS; column += STRIP)
            multiplier(kernels, precision)(
                &(Product){&matrix, &input, *alone, STRIDE, adds, *carried, STRIDE},
                (Part){row, 1, column, STRIP, 0, matrix.lines});
    }
    Kernels counting = *kernels;
    counting.multiply_int8 = counting.multiply_int4 = counting.multiply_bfloat16 = count_and_multiply;
    static const int batches[] = {1, 9, ROWS};
    for (int i = 0; i < COUNT_OF(batches); i++) {
        memcpy(cut, start, sizeof cut);
        run_product(&counting, team, (Product){&matrix, &input, *cut, STRIDE, adds, *carried, STRIDE},
                    batches[i]);
        for (int row = 0; row < batches[i]; row++)
            right &= !memcmp(cut[row], alone[row], COLUMNS * sizeof(float));
    }
    arena_free(&arena);
    return right && is_near(ROWS - 1, adds, precision < INT8 ? 1e-4 : 0.02);
}

int main(int count, char **arguments) {
    Note note;
    kernels = choose_kernels(count > 1 ? arguments[1] : "", &note);
    Team *team = team_enter(pool_new(THREADS));
    make_weights();
    static const int live_percents[] = {100, 3, 60};
    for (Precision precision = FLOAT32; precision <= INT4; precision++)
        for (int i = 0; i < COUNT_OF(live_percents); i++)
            if (!is_right(team, precision, live_percents[i]))
                printf("precision %d, %d%% live: wrong\n", precision, live_percents[i]);
    printf("%s by columns, %s by depth\n", narrow_parts ? "cut" : "uncut", deep_parts ? "cut" : "uncut");
}
