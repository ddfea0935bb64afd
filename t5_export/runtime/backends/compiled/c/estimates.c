#include "estimates.h"

#include <math.h>
#include <string.h>

// With fewer tokens or channels there is little to save. A row of the widest must fit a thread's stack.
enum { FEWEST_TOKENS = 8192, FEWEST_CHANNELS = 128, MOST_CHANNELS = 8192, SAMPLED_TOKENS = 256 };

// About what rounding a token's weights loses of their length. Any value is sound, and a near one is tight.
static const float LOSS_IN_4_BITS = 0.1f, LOSS_IN_8_BITS = 0.012f;

typedef struct Estimating {
    const Table *table;
    Estimates *estimates;
    const Kernels *kernels;
    // Fills in one token's column, and returns its error.
    float (*add_token)(const struct Estimating *job, int token);
    const float *unbalance;  // For 4 bits: one over each factor,
    float center_length;     // and that of the center times those.
} Estimating;

static uint8_t *first_line_of(const Matrix *matrix, int token) {
    return matrix->panels + (size_t)(token / PANEL) * matrix->lines * LINE + token % PANEL * 4;
}

static float length_of(const float *x, int padded_width) {
    float squares[PANEL] = {0}, total = 0;
    for (int i = 0; i < padded_width; i += PANEL)
        for (int j = 0; j < PANEL; j++) squares[j] += x[i + j] * x[i + j];
    for (int j = 0; j < PANEL; j++) total += squares[j];
    return sqrtf(total);
}

static float round_to_4_bits(const Estimating *job, int token) {
    const Table *table = job->table;
    const Matrix *matrix = &job->estimates->matrix;
    int width = round_up(matrix->rows, STRIP);
    Rounded rounded = job->kernels->floats->estimate(table->levels + (size_t)token * width,
                                                     table->scales[token], job->estimates->center,
                                                     job->unbalance, width, first_line_of(matrix, token));
    matrix->scales[token] = rounded.step;
    // The center's part of a score is a sum of rounded floats, too: once in the offset and once in the exact
    // one.
    return fmaxf(rounded.length, rounded.lost / LOSS_IN_4_BITS) +
           width * 0x1p-22f * job->center_length / LOSS_IN_4_BITS;
}

static void put_levels(Matrix *matrix, int token, const int8_t *levels, float scale) {
    int width = round_up(matrix->rows, STRIP), sum = 0;
    uint8_t *line = first_line_of(matrix, token);
    for (int i = 0; i < width; i++) sum += levels[i];
    for (int i = 0; i < width; i += 4) memcpy(line + i / 4 * LINE, levels + i, 4);
    matrix->scales[token] = scale, matrix->sums[token] = sum;
}

static float copy_levels(const Estimating *job, int token) {
    const Table *table = job->table;
    Matrix *matrix = &job->estimates->matrix;
    int width = round_up(matrix->rows, STRIP), too_large = 0, squares = 0;
    const int8_t *levels = table->levels + (size_t)token * width;
    put_levels(matrix, token, levels, table->scales[token]);
    for (int i = 0; i < width; i += 2) too_large |= (uint16_t)(levels[i] + levels[i + 1] + 128) > 256;
    if (too_large) __atomic_store_n(&matrix->may_saturate, true, __ATOMIC_RELAXED);
    for (int i = 0; i < width; i++) squares += levels[i] * levels[i];
    return sqrtf(squares) * fabsf(table->scales[token]);
}

// Neighbours' levels add up to 128 at most, as in an int8 export.
static float step_in_pairs(const float *w, int padded_width) {
    float peaks[PANEL] = {0}, peak = 1e-30f;
    for (int i = 0; i < padded_width; i += 2 * PANEL)
        for (int j = 0; j < PANEL; j++) {
            float first = w[i + 2 * j], second = w[i + 2 * j + 1];
            float larger = (fabsf(first + second) + fabsf(first) + fabsf(second)) / 2;
            peaks[j] = larger > peaks[j] ? larger : peaks[j];
        }
    for (int j = 0; j < PANEL; j++) peak = fmaxf(peak, peaks[j]);
    return peak / 127;
}

static float round_to_8_bits(const Estimating *job, int token) {
    const Table *table = job->table;
    Matrix *matrix = &job->estimates->matrix;
    int width = round_up(matrix->rows, STRIP);
    float w[width];
    int8_t levels[width];
    memset(w, 0, sizeof w);
    read_column(&table->floats, token, w);
    for (int i = 0; i < width; i++) w[i] /= matrix->balance[i];
    float length = length_of(w, width), step = step_in_pairs(w, width);
    if (!isfinite(length)) return matrix->scales[token] = NAN;
    for (int i = 0; i < width; i++) {
        levels[i] = (int)(w[i] / step + 128.5f) - 128;
        w[i] -= levels[i] * step;
    }
    put_levels(matrix, token, levels, step);
    return fmaxf(length, length_of(w, width) / LOSS_IN_8_BITS);
}

static void estimate_strip(const void *context, int strip, int thread) {
    const Estimating *job = context;
    (void)thread;
    Matrix *matrix = &job->estimates->matrix;
    float *errors = job->estimates->errors, largest = 0;
    memset(first_line_of(matrix, strip * STRIP), 0, STRIP / PANEL * matrix->lines * LINE);
    for (int token = strip * STRIP; token < (strip + 1) * STRIP; token++) {
        matrix->scales[token] = errors[token] = 0;
        if (matrix->sums) matrix->sums[token] = 0;
        if (token < job->table->tokens) errors[token] = job->add_token(job, token);
        largest = fmaxf(largest, errors[token]);
    }
    job->estimates->strip_errors[strip] = largest;
    if (matrix->group_sums) job->kernels->measure_strip(matrix, strip);
}

// Multiplying the states by these, and dividing the table, evens out what rounding loses of both.
static void find_factors(const Table *table, const Norm *norm, int width, float *factors) {
    float w[width], columns[width], mean_column = 0, mean_state = 0;
    memset(columns, 0, sizeof columns);
    for (int i = 0; i < SAMPLED_TOKENS; i++) {
        read_column(&table->floats, i * (table->tokens / SAMPLED_TOKENS), w);
        for (int j = 0; j < width; j++) columns[j] += fabsf(w[j]) / SAMPLED_TOKENS;
    }
    for (int j = 0; j < width; j++)
        mean_column += columns[j] / width, mean_state += fabsf(norm->weight[j]) / width;
    for (int j = 0; j < round_up(width, STRIP); j++) {
        float factor =
            j < width
                ? sqrtf((columns[j] / mean_column + 1e-3f) / (fabsf(norm->weight[j]) / mean_state + 0.1f))
                : 1;
        factors[j] = isfinite(factor) ? factor : 1;
    }
}

// The mean of an int8 table's tokens, and factors that even out how far each channel strays from it.
static void find_center(const Table *table, int width, float *center, float *factors) {
    float mean_deviation = 0;
    for (int j = 0; j < width; j++) {
        float sum = 0, squares = 0;
        for (int i = 0; i < SAMPLED_TOKENS; i++) {
            size_t token = i * (table->tokens / SAMPLED_TOKENS);
            float weight = table->levels[token * width + j] * table->scales[token];
            sum += weight, squares += weight * weight;
        }
        center[j] = sum / SAMPLED_TOKENS;
        factors[j] = sqrtf(fmaxf(squares / SAMPLED_TOKENS - center[j] * center[j], 0));
        mean_deviation += factors[j] / width;
    }
    for (int j = 0; j < width; j++) {
        float factor = sqrtf(factors[j] / mean_deviation + 0.1f);
        factors[j] = isfinite(factor) ? factor : 1;
    }
}

static Estimates new_estimates(const Head *head, Precision precision, float loss, int width, Arena *arena,
                               const Kernels *kernels) {
    Estimates made = {new_matrix(arena, kernels, precision, width, head->table.tokens, &(Stored){0}),
                      .loss = loss};
    made.matrix.bias = head->bias;
    made.errors = arena_take(arena, (size_t)strips_of(&made.matrix) * STRIP * sizeof(float));
    made.strip_errors = arena_take(arena, strips_of(&made.matrix) * sizeof(float));
    return made;
}

static void add_coarse(Head *head, int width, Arena *arena, const Kernels *kernels, Team *team) {
    Estimates *coarse = &head->coarse;
    int padded = round_up(width, STRIP);
    *coarse = new_estimates(head, ESTIMATES, LOSS_IN_4_BITS, width, arena, kernels);
    coarse->center = arena_take(arena, padded * sizeof(float));
    coarse->matrix.balance = arena_take(arena, padded * sizeof(float));
    if (arena->has_failed) return;
    find_center(&head->table, padded, coarse->center, coarse->matrix.balance);
    float unbalance[padded], center[padded];
    for (int j = 0; j < padded; j++)
        unbalance[j] = 1 / coarse->matrix.balance[j], center[j] = coarse->center[j] * unbalance[j];
    team_run(
        team, strips_of(&coarse->matrix), estimate_strip,
        &(Estimating){&head->table, coarse, kernels, round_to_4_bits, unbalance, length_of(center, padded)});
}

void add_estimates(Head *head, const Norm *norm, int width, Arena *arena, const Kernels *kernels,
                   Team *team) {
    const Table *table = &head->table;
    if (table->tokens < FEWEST_TOKENS || width < FEWEST_CHANNELS || width > MOST_CHANNELS) return;
    int strips = parts_of(table->tokens, STRIP);
    head->fine = new_estimates(head, INT8, table->levels ? 0 : LOSS_IN_8_BITS, width, arena, kernels);
    if (table->levels) {
        if (arena->has_failed) return;
        team_run(team, strips, estimate_strip, &(Estimating){table, &head->fine, kernels, copy_levels});
        add_coarse(head, width, arena, kernels, team);
    } else {
        head->fine.matrix.balance = arena_take(arena, round_up(width, STRIP) * sizeof(float));
        if (arena->has_failed) return;
        find_factors(table, norm, width, head->fine.matrix.balance);
        team_run(team, strips, estimate_strip, &(Estimating){table, &head->fine, kernels, round_to_8_bits});
    }
}

void find_remainder(const Matrix *matrix, const Operand *rounded, int row, float *remainder) {
    const float *x = rounded->values + row * rounded->values_stride;
    const uint8_t *levels = rounded->levels + row * rounded->stride;
    // Flipping the top bit of a signed level puts its zero at 128, where an unsigned one has it.
    int width = round_up(matrix->rows, STRIP), flip = matrix->precision == INT8 ? 0 : 128;
    float step = rounded->scales[row];
    for (int i = 0; i < width; i++) remainder[i] = x[i] - ((levels[i] ^ flip) - 128) * step;
}

float offset_of(const Estimates *estimates, const float *state) {
    float offset = 0;
    for (int i = 0; estimates->center && i < estimates->matrix.rows; i++)
        offset += state[i] * estimates->center[i];
    return offset;
}

float reach_of(const Estimates *estimates, const float *state, const float *remainder) {
    int width = round_up(estimates->matrix.rows, STRIP);
    float length = length_of(state, width), lost = length_of(remainder, width);
    // The lengths, and the exact score itself, are sums of that many rounded floats.
    return 1.01f * ((length + lost) * estimates->loss + lost) + width * 0x1p-23f * length;
}
