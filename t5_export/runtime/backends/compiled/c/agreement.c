// Runs every kernel of an instruction set beside plain C's. No set is used before it has passed on the CPU at
// hand. Its products must also give a row the same bits in any batch, however they are cut.
#include <math.h>
#include <string.h>

#include "matrix.h"

// None is a whole number of vectors, tiles or pages.
enum {
    ROWS = 41,
    WIDTH = 138,
    DEPTH = 522,  // Of a quantized matrix, which can then be cut by depth.
    COLUMNS = 70,
    STRIDE = 9 * STRIP + PANEL,
    HEAD = 72,
    KEYS = 83,
    TOKENS = 19,
    REACH = 9
};
enum { MOST_RESULTS = 1 << 17 };

// Both sets are given the same seeded inputs, and append their results.
typedef struct {
    const Kernels *kernels;
    Arena *arena;
    uint32_t seed;
    float *results;
    int count;
    bool depends_on_parts;
} Trial;

static uint32_t random_bits(Trial *trial) { return (trial->seed = trial->seed * 1664525 + 1013904223) >> 8; }

// Multiples of 1/64 below 2, which are exact in bfloat16.
static float *random_floats(Trial *trial, float *values, int count) {
    for (int i = 0; i < count; i++) values[i] = (int8_t)random_bits(trial) / 64.0f;
    return values;
}

static void record(Trial *trial, const float *values, int count) {
    memcpy(trial->results + trial->count, values, count * sizeof *values);
    trial->count += count;
}

// Room for any one trial.
typedef struct {
    float x[ROWS][STRIDE], out[ROWS][STRIDE], in_parts[ROWS][STRIDE], weights[DEPTH * COLUMNS],
        vectors[3][4 * STRIDE];
    int8_t levels[DEPTH * 2 * STRIP];
} Buffers;

static Matrix random_matrix(Trial *trial, Buffers *b, Precision precision, int depth, bool may_saturate,
                            bool is_sparse) {
    Stored stored = {b->levels, random_floats(trial, b->vectors[0], COUNT_OF(b->vectors[0])), false,
                     is_sparse};
    // Eighths are bfloat16s, and tenths are not.
    for (int i = 0; i < COUNT_OF(b->vectors[0]); i++)
        b->vectors[0][i] /= precision == INT8 ? 16384 : depth == DEPTH ? 8 : 10;
    Matrix matrix = new_matrix(trial->arena, trial->kernels, precision, depth, COLUMNS, &stored);
    if (trial->arena->has_failed) return matrix;
    for (int i = 0; i < COUNT_OF(b->levels); i++)
        b->levels[i] = (int8_t)random_bits(trial) / (may_saturate ? 1 : 2);
    if (precision < INT8) stored.values = random_floats(trial, b->weights, COUNT_OF(b->weights));
    if (precision == ESTIMATES) {
        memcpy(matrix.panels, b->levels, 2 * STRIP / PANEL * matrix.lines * LINE);
        memcpy(matrix.scales, stored.scales, 2 * STRIP * sizeof(float));
    }
    for (int strip = 0; precision != ESTIMATES && strip < 2; strip++)
        matrix.may_saturate |= pack_strip(&matrix, &stored, strip);
    for (int strip = 0; matrix.group_sums && strip < 2; strip++)
        trial->kernels->measure_strip(&matrix, strip);
    matrix.bias = random_floats(trial, b->vectors[1], 2 * STRIP);
    return matrix;
}

// In tiles of every height and width, and in two parts by depth.
static void multiply_in_parts(Multiply *multiply, const Product *product) {
    static const int heights[] = {1, 2, 3, 4, 6, 25};  // They add up to ROWS.
    int lines = product->matrix->lines,
        first_lines = product->matrix->precision == ESTIMATES ? lines : min(DEPTH_STEP, lines);
    for (int i = 0, row = 0; i < COUNT_OF(heights); row += heights[i++])
        for (int column = 0; column < COLUMNS; column += STRIP) {
            Part part = {row, heights[i], column, column && !product->matrix->is_by_rows ? PANEL : STRIP,
                         0,   first_lines};
            multiply(product, part);
            part.line = first_lines, part.lines = lines - first_lines;
            if (part.lines) multiply(product, part);
        }
}

static void try_product(Trial *trial, Buffers *b, Precision precision, int depth, bool may_saturate,
                        bool is_sparse) {
    Matrix matrix = random_matrix(trial, b, precision, depth, may_saturate, is_sparse);
    Operand input = operand_for(&matrix, new_operand(trial->arena, ROWS, depth), *b->x, STRIDE);
    if (trial->arena->has_failed) return;
    if (is_sparse) input.is_sparse = true, input.zero = 0;
    for (int row = 0; row < ROWS; row++) {
        float *x = random_floats(trial, b->x[row], depth + PANEL);
        for (int i = 0; i < depth; i++) {
            if (precision < INT8) x[i] /= 3;  // So that all 24 bits count, and the order of a sum shows.
            if (is_sparse) x[i] = row < 20 && random_bits(trial) % 24 ? 0 : fabsf(x[i]);
        }
        if (!is_sparse && row % 16 < 12) x[row] *= 4;  // An outlier makes the other levels small.
        round_for(trial->kernels, &matrix, &input, row);
        memcpy(b->in_parts[row], random_floats(trial, b->out[row], 2 * STRIP), 2 * STRIP * sizeof(float));
    }
    Multiply *multiply = multiplier(trial->kernels, precision);
    Product product = {&matrix, &input, *b->out, STRIDE, is_sparse, *b->in_parts + 2 * STRIP, STRIDE};
    for (int strip = 0; strip < 2; strip++) multiply(&product, whole_strip(&matrix, ROWS, strip));
    for (int row = 0; row < ROWS; row++) record(trial, b->out[row], COLUMNS);
    product.out = *b->in_parts;
    multiply_in_parts(multiply, &product);
    for (int row = 0; row < ROWS; row++)
        trial->depends_on_parts |= memcmp(b->out[row], b->in_parts[row], COLUMNS * sizeof(float)) != 0;
}

// The last TOKENS of KEYS attend, with two heads each. Variants add a cap, a window, and further keys by
// blocks.
static void try_attention(Trial *trial, Buffers *b, bool is_rounded, bool in_tiles, int variant) {
    const Kernels *kernels = trial->kernels;
    int size = in_tiles ? 2 * TILE_KEYS : HEAD;
    Page *pages[KEYS / PAGE + 2];
    for (int i = 0; i < COUNT_OF(pages); i++)
        pages[i] = arena_zeros(trial->arena, sizeof(Page) + head_bytes(size, is_rounded));
    if (trial->arena->has_failed) return;
    bool has_tiles = in_tiles && kernels->attend_in_tiles;
    HeadCache cache = {pages, 0, size, is_rounded};
    for (int position = 0; position < KEYS; position++) {
        float *pair = random_floats(trial, b->vectors[0], 2 * size);
        for (int i = 0; i < size; i++) pair[i] /= 4;
        (has_tiles ? kernels->store_for_tiles : kernels->floats->store)(&cache, position, 1, pair,
                                                                        pair + size, 0);
    }
    float *bias = random_floats(trial, b->vectors[1], 2 * bias_stride(REACH));
    Attention attention = {{{cache, KEYS, KEYS, KEYS}},
                           random_floats(trial, *b->x, TOKENS * STRIDE),
                           *b->out,
                           STRIDE,
                           STRIDE,
                           TOKENS,
                           2,
                           KEYS - TOKENS,
                           variant == 1 ? 5 : 0,
                           REACH};
    for (float *middle = bias + PAGE + REACH; middle < bias + 2 * bias_stride(REACH);
         middle += bias_stride(REACH))
        for (int i = REACH; i <= REACH + PAGE; i++) middle[i] = middle[REACH], middle[-i] = middle[-REACH];
    if (variant) attention.keys[0] = (Keys){cache, KEYS, 20, variant == 1 ? 0 : 3, 0, bias};
    if (variant == 2) attention.keys[1] = (Keys){cache, 19, KEYS, KEYS, 4, bias};
    if (variant == 1) attention.heads = 1;
    (has_tiles ? kernels->attend_in_tiles : kernels->floats->attend)(&attention);
    // A weight may be rounded to another level, and in tiles it has only 8 bits.
    float leeway = in_tiles ? 128 : is_rounded ? 8 : 1;
    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < attention.heads * size; i++)
            record(trial, &(float){b->out[token][i] / leeway}, 1);
}

static void try_rows(Trial *trial, Buffers *b) {
    const FloatKernels *floats = trial->kernels->floats;
    float *x = b->vectors[0], *weight = random_floats(trial, b->vectors[1], STRIDE),
          *bias = random_floats(trial, b->vectors[2], STRIDE);
    for (int variant = 0; variant < 8; variant++) {
        floats->normalize(&(Norm){weight, variant % 2 ? bias : NULL, 1e-6f},
                          random_floats(trial, x, 2 * STRIDE), WIDTH, x);
        floats->scale(x, bias, WIDTH, x);
        floats->activate(variant / 2, variant % 2, x, WIDTH / 2);
        record(trial, x, WIDTH / 2);
    }
    floats->cap(random_floats(trial, x, STRIP), STRIP, 0.7f);
    record(trial, x, STRIP);
    random_floats(trial, x, STRIDE);
    uint32_t lines[2 * STRIP / 8][PANEL];
    Rounded rounded = floats->estimate(b->levels, 0.25f, x, weight, 2 * STRIP, (uint8_t *)lines);
    float found[] = {rounded.step,
                     rounded.length,
                     rounded.lost,
                     floats->dot_levels(x, b->levels, 2 * STRIP),
                     floats->peak(x),
                     floats->sum_exp(x, 2),
                     floats->doubt(x, weight, 2 * STRIP, 0.5f, 0.1f, 2)};
    record(trial, found, COUNT_OF(found));
    float added[STRIP];
    Summary summary = floats->add_up(x, x + STRIP, weight, added);
    record(trial, added, STRIP), record(trial, (float[]){summary.peak, summary.sum}, 2);
    uint64_t reaching = floats->reaching(x, weight, 0.5f, 0.1f);
    for (int i = 0; i < STRIP; i++) record(trial, &(float){reaching >> i & 1}, 1);
    for (int i = 0; i < 2 * STRIP; i++) record(trial, &(float){lines[i / 8][0] >> i % 8 * 4 & 15}, 1);
    floats->weigh(x, WIDTH, 2, 0.3f, weight);
    record(trial, weight, WIDTH);
}

// Two groups of ranks. Read as bfloat16s, the same words are two weights each, of which one is zero.
static void try_low_rank(Trial *trial, Buffers *b, Precision precision) {
    const float *factors = random_floats(trial, b->weights, COUNT_OF(b->weights) / 8);
    float *x = random_floats(trial, b->vectors[0], STRIDE),
          *out = random_floats(trial, b->vectors[1], STRIDE);
    trial->kernels->floats->add_low_rank(
        &(LowRank){precision, WIDTH, COLUMNS, MANY_RANKS + 1, (const uint8_t *)factors}, x, out);
    record(trial, out, COLUMNS);
}

static Trial try_all(const Kernels *kernels, Arena *arena, unsigned seed) {
    Trial trial = {kernels, arena, seed, arena_take(arena, MOST_RESULTS * sizeof(float)), 0};
    Buffers *b = arena_zeros(arena, sizeof *b);
    if (arena->has_failed) return trial;
    for (Precision precision = FLOAT32; precision <= ESTIMATES; precision++)
        for (int is_sparse = 0; is_sparse <= (precision != ESTIMATES); is_sparse++)
            try_product(&trial, b, precision, precision < INT8 ? WIDTH : DEPTH, false, is_sparse);
    try_product(&trial, b, INT8, WIDTH, true, false);
    try_product(&trial, b, INT4, WIDTH, false, false);
    try_product(&trial, b, BFLOAT16, 2 * DEPTH_STEP + 32, false,
                false);  // Tiles take only whole tiles of these.
    for (int variant = 0; variant < 9; variant++)
        try_attention(&trial, b, variant >= 3, variant >= 6, variant % 3);
    try_rows(&trial, b);
    try_low_rank(&trial, b, FLOAT32), try_low_rank(&trial, b, BFLOAT16);
    return trial;
}

bool agrees_with_plain_c(const Kernels *kernels, unsigned seed) {
    Arena arena = {0};
    TileConfig callers_tiles;
    if (kernels->save_tiles) kernels->save_tiles(&callers_tiles);
    Trial ours = try_all(kernels, &arena, seed), plain = try_all(&generic_kernels, &arena, seed);
    if (kernels->restore_tiles) kernels->restore_tiles(&callers_tiles);
    bool agrees = !arena.has_failed && !ours.depends_on_parts;
    for (int i = 0; agrees && i < plain.count; i++)
        agrees = fabsf(ours.results[i] - plain.results[i]) <= 1e-4f * (1 + fabsf(plain.results[i]));
    arena_free(&arena);
    return agrees;
}
