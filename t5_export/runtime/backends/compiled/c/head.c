#include "head.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "adapters.h"
#include "estimates.h"

enum {
    STRIPS_IN_A_TASK = 4,
    MOST_COARSE_ROWS = 8,  // More rows wait for arithmetic, of which 4 bits take more than 8.
    COARSE_SHARE = 32,     // 4 bits stop paying if over one token in this many must then be scored exactly.
    COARSE_TRIAL_ROWS = 256,
};

// At most HEAD_ROWS tokens of the pass.
typedef struct {
    const Workspace *work;
    const Head *head;
    const Estimates *estimates;  // Or NULL, for exact scores.
    const Matrix *matrix;        // Theirs, or a float table. NULL scores each token of an int8 table exactly.
    int first, rows, strips;
    Operand input;
    // What rounding took from each state goes through the product too, as a further row: 15 bits in all.
    bool adds_remainders;
    float *reaches, *offsets;  // [row]. An offset is what the center adds to every score.
    // [row]: a score that its best token is known to reach, or NaN if it needs every score. Or NULL.
    _Atomic float *floors;
} Group;

static float *state_of(const Group *group, int row) {
    return group->work->x +
           (group->first + row) * row_stride(group->work->model->architecture.decoder.d_model);
}

static float *scores_of(const Group *group, int row) {
    return group->work->scores + row * row_stride(group->head->table.tokens);
}

static void bound_errors(const Group *group, int row, const float *input) {
    int further = group->rows + row;
    float *remainder = group->input.values + further * group->input.values_stride;
    find_remainder(group->matrix, &group->input, row, remainder);
    if (group->adds_remainders) {
        // In 7 bits it suits AVX2's narrow sums. On a Zen 3 that takes a tenth off a file with beams.
        Operand coarser = group->input;
        coarser.least_peak = fmaxf(coarser.least_peak, coarser.scales[row]);
        round_for(group->work->model->kernels, group->matrix, &coarser, further);
        find_remainder(group->matrix, &group->input, further, remainder);
    }
    group->reaches[row] = reach_of(group->estimates, input, remainder);
    group->offsets[row] = offset_of(group->estimates, state_of(group, row));
}

static void prepare_state(const void *context, int row) {
    const Group *group = context;
    const FloatKernels *floats = group->work->model->kernels->floats;
    int width = group->work->model->architecture.decoder.d_model, padded = round_up(width, STRIP);
    float *state = state_of(group, row), *input = group->input.values + row * group->input.values_stride;
    if (group->head->balance) floats->scale(state, group->head->balance, width, state);
    memset(state + width, 0, (padded - width) * sizeof(float));
    if (!group->matrix) return;
    if (group->matrix->balance)
        floats->scale(state, group->matrix->balance, padded, input);
    else
        memcpy(input, state, padded * sizeof(float));
    round_for(group->work->model->kernels, group->matrix, &group->input, row);
    if (group->estimates) bound_errors(group, row, input);
}

static void score_exactly(const Group *group, int strip) {
    const Model *model = group->work->model;
    for (int row = 0; row < group->rows; row++)
        for (int id = strip * STRIP; id < (strip + 1) * STRIP; id++)
            scores_of(group, row)[id] =
                id < group->head->table.tokens
                    ? exact_score(group->head, model->kernels->floats, state_of(group, row),
                                  model->architecture.decoder.d_model, id)
                    : -INFINITY;
}

static void multiply_strip(const Group *group, int strip) {
    Product product = {group->matrix, &group->input, scores_of(group, 0),
                       row_stride(group->head->table.tokens), false};
    const Kernels *kernels = group->work->model->kernels;
    // A float table keeps to the kernel that refines its estimates.
    Multiply *multiply =
        group->estimates ? multiplier(kernels, group->matrix->precision) : kernels->floats->multiply;
    multiply(&product, whole_strip(group->matrix, group->rows, strip));
    for (int row = 0; group->estimates && group->estimates->center && row < group->rows; row++) {
        float *scores = scores_of(group, row) + strip * STRIP, offset = group->offsets[row];
        for (int i = 0; i < STRIP; i++) scores[i] += offset;
    }
}

static void multiply_with_remainders(const Group *group, int strip) {
    _Alignas(LINE) float parts[2 * HEAD_ROWS][STRIP];
    Matrix unbiased = *group->matrix;
    unbiased.bias = NULL;
    float *column_0 = (float *)((uintptr_t)parts - strip * sizeof *parts);  // Only this strip is written.
    group->work->model->kernels->multiply_int8(&(Product){&unbiased, &group->input, column_0, STRIP, false},
                                               whole_strip(&unbiased, 2 * group->rows, strip));
    for (int row = 0; row < group->rows; row++) {
        Summary summary = group->work->model->kernels->floats->add_up(parts[row], parts[group->rows + row],
                                                                      group->head->bias + strip * STRIP,
                                                                      scores_of(group, row) + strip * STRIP);
        group->work->peaks[row * group->strips + strip] = summary.peak;
        group->work->sums[row * group->strips + strip] = summary.sum;
    }
}

// Stores only the strips that might hold a row's best token, and the first, where the search for it starts.
// The others get a peak of minus infinity, so nothing reads them. On a Zen 5 that took 15% off T5-Small's
// projection.
static void keep_contenders(const Group *group, int strip) {
    const Kernels *kernels = group->work->model->kernels;
    _Alignas(LINE) float found[HEAD_ROWS][STRIP];
    float *column_0 = (float *)((uintptr_t)found - strip * sizeof *found);  // Only this strip is written.
    kernels->multiply_int8(&(Product){group->matrix, &group->input, column_0, STRIP, false},
                           whole_strip(group->matrix, group->rows, strip));
    for (int row = 0; row < group->rows; row++) {
        if (group->head->cap) kernels->floats->cap(found[row], STRIP, group->head->cap);
        float peak = kernels->floats->peak(found[row]),
              floor = atomic_load_explicit(&group->floors[row], memory_order_relaxed);
        float doubt = group->reaches[row] * group->estimates->strip_errors[strip] +
                      (fabsf(peak) + group->head->cap) * 1e-6f;
        bool is_dropped = strip && peak + doubt < floor;
        group->work->peaks[row * group->strips + strip] = is_dropped ? -INFINITY : peak;
        if (!is_dropped) memcpy(scores_of(group, row) + strip * STRIP, found[row], sizeof *found);
        // Another thread's higher floor may be lost, which only keeps more strips.
        if (peak - doubt > floor)
            atomic_store_explicit(&group->floors[row], peak - doubt, memory_order_relaxed);
    }
}

static bool has_summaries(const Group *group) { return group->adds_remainders && !group->head->cap; }

// Each strip's peak is taken while its scores are at hand, so that most of them are never read again.
static void score_task(const void *context, int index, int thread) {
    const Group *group = context;
    (void)thread;
    const Kernels *kernels = group->work->model->kernels;
    for (int strip = index * STRIPS_IN_A_TASK; strip < min((index + 1) * STRIPS_IN_A_TASK, group->strips);
         strip++) {
        if (group->floors) {
            keep_contenders(group, strip);
            continue;
        }
        if (group->adds_remainders)
            multiply_with_remainders(group, strip);
        else if (group->matrix)
            multiply_strip(group, strip);
        else
            score_exactly(group, strip);
        for (int row = 0; group->head->cap && !group->head->updates && row < group->rows; row++)
            kernels->floats->cap(scores_of(group, row) + strip * STRIP, STRIP, group->head->cap);
        for (int row = 0; !has_summaries(group) && row < group->rows; row++)
            group->work->peaks[row * group->strips + strip] =
                kernels->floats->peak(scores_of(group, row) + strip * STRIP);
    }
}

static void add_to(int64_t *count, int added) { __atomic_fetch_add(count, added, __ATOMIC_RELAXED); }

static void choose_task(const void *context, int row, int thread) {
    const Group *group = context;
    Model *model = group->work->model;
    Scores scores = {
        .values = scores_of(group, row),
        .peaks = group->work->peaks + row * group->strips,
        .sums = has_summaries(group) ? group->work->sums + row * group->strips : NULL,
        .count = group->head->table.tokens,
        .head = group->head,
        .estimates = group->estimates,
        .floats = model->kernels->floats,
        .state = state_of(group, row),
    };
    if (group->estimates) {
        scores.estimated =
            memset(group->work->estimated + row * group->strips, 0xFF, group->strips * sizeof(uint64_t));
        scores.estimated[group->strips - 1] >>= group->strips * STRIP - scores.count;
        scores.reach = group->reaches[row];
    }
    if (group->head->updates)
        adapt_scores(group->work, group->first + row, &scores,
                     group->work->added + row * row_stride(scores.count));
    choose(&group->work->choices[group->first + row], &scores,
           model->scratch + thread * model->scratch_bytes);
    add_to(&model->tally.exact_scores, group->estimates ? scores.refined : scores.count);
    if (group->estimates == &group->head->coarse) add_to(&model->tally.coarse_exact_scores, scores.refined);
}

static bool needs_only_the_best(const Group *group, int row) {
    const Choice *choice = &group->work->choices[group->first + row];
    // A float table is refined by whole strips, which is too slow for every token that was written.
    bool refines_many = !group->head->table.levels && penalizes(choice);
    return !choice->candidates && !choice->is_scored && !samples(choice) && !refines_many;
}

// Every row adds to the allowance, so a model whose bound is too wide for 4 bits tries them now and then.
static bool coarse_pays(const Group *group) {
    const Tally *tally = &group->work->model->tally;
    int64_t rows = __atomic_load_n(&tally->rows, __ATOMIC_RELAXED) + COARSE_TRIAL_ROWS;
    return group->head->table.levels && group->rows <= MOST_COARSE_ROWS &&
           __atomic_load_n(&tally->coarse_exact_scores, __ATOMIC_RELAXED) <
               rows * (group->head->table.tokens / COARSE_SHARE);
}

// Any estimates give the same best token, so rows that need no more take whichever suit the group.
// Probabilities are always made in the same way, so that they do not depend on a row's neighbours.
static void choose_estimates(Group *group) {
    const Head *head = group->head;
    if (!head->fine.matrix.panels) return;
    bool only_the_best = true;
    for (int row = 0; row < group->rows; row++) only_the_best &= needs_only_the_best(group, row);
    if (only_the_best)
        group->estimates = coarse_pays(group) ? &head->coarse : &head->fine;
    else if (head->table.levels)
        group->estimates = &head->fine, group->adds_remainders = true;
}

static void start_floors(Group *group, _Atomic float *floors) {
    const Model *model = group->work->model;
    char *scratch = model->scratch + team_number(group->work->team) * model->scratch_bytes;
    for (int row = 0; row < group->rows; row++)
        atomic_init(&floors[row],
                    is_edited(&group->work->choices[group->first + row], group->head->table.tokens, scratch)
                        ? NAN
                        : -INFINITY);
    group->floors = floors;
}

static void run_group(Group *group) {
    const Workspace *work = group->work;
    const Head *head = group->head;
    _Atomic float floors[HEAD_ROWS];
    choose_estimates(group);
    // An adapter's update can lift a token of any strip.
    if (group->estimates == &head->fine && !group->adds_remainders && !head->updates)
        start_floors(group, floors);
    group->matrix = head->table.levels ? NULL : &head->table.floats;
    if (group->estimates) group->matrix = &group->estimates->matrix;
    group->input = operand_for(group->matrix ? group->matrix : &head->table.floats, work->operand,
                               work->normed, row_stride(work->model->architecture.decoder.d_model));
    for_each_row(work, group->rows, prepare_state, group);
    team_run(work->team, parts_of(group->strips, STRIPS_IN_A_TASK), score_task, group);
    team_run(work->team, group->rows, choose_task, group);
    if (group->estimates == &head->coarse) add_to(&work->model->tally.coarse_rows, group->rows);
}

void run_head(Workspace *work) {
    const Head *head = &work->model->weights.head;
    int part = round_up(parts_of(work->tokens, parts_of(work->tokens, HEAD_ROWS)), 4);
    float reaches[HEAD_ROWS], offsets[HEAD_ROWS];
    for (int first = 0; first < work->tokens; first += part)
        run_group(&(Group){work, head, .first = first, .rows = min(work->tokens - first, part),
                           .strips = parts_of(head->table.tokens, STRIP), .reaches = reaches,
                           .offsets = offsets});
    add_to(&work->model->tally.passes, 1);
    add_to(&work->model->tally.rows, work->tokens);
}

Tally t5_tally(const Model *model) { return model->tally; }
