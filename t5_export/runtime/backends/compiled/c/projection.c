#include "projection.h"

#include "adapters.h"
#include "product.h"

enum {
    ROWS_IN_A_TASK = 4,
    LEVELS_FOR_A_DIP = 24,  // Of the 255, for what GELU and SiLU leave below zero.
};

typedef struct {
    void (*task)(const void *context, int row);
    const void *context;
    int rows;
} RowJob;

static void row_task(const void *context, int index, int thread) {
    const RowJob *job = context;
    (void)thread;
    for (int row = index * ROWS_IN_A_TASK; row < min((index + 1) * ROWS_IN_A_TASK, job->rows); row++)
        job->task(job->context, row);
}

void for_each_row(const Workspace *work, int rows, void (*task)(const void *context, int row),
                  const void *context) {
    team_run(work->team, parts_of(rows, ROWS_IN_A_TASK), row_task, &(RowJob){task, context, rows});
}

// What turns rows into a product's input.
typedef struct {
    const Workspace *work;
    const Norm *norm;
    bool activates;
    Activations x;
    const Matrix *matrix;
    Operand input;
    int first;  // The token of the first row.
} Preparing;

static void normalize_row(const void *context, int row) {
    const Preparing *job = context;
    float *x = job->x.values + row * job->x.stride;
    normalize_token(job->work, row, job->norm, x, x);
}

void normalize_rows(const Workspace *work, const Norm *norm, Activations x) {
    for_each_row(work, work->tokens, normalize_row, &(Preparing){work, norm, .x = x});
}

static void prepare_row(const void *context, int row) {
    const Preparing *job = context;
    const Architecture *a = &job->work->model->architecture;
    const FloatKernels *floats = job->work->model->kernels->floats;
    float *x = job->x.values + row * job->x.stride,
          *values = job->input.values + row * job->input.values_stride;
    int width = job->matrix->rows;
    if (job->activates) floats->activate(a->activation, a->gated, x, width);
    if (job->norm) normalize_token(job->work, job->first + row, job->norm, x, values);
    if (job->matrix->balance) floats->scale(job->norm ? values : x, job->matrix->balance, width, values);
    round_for(job->work->model->kernels, job->matrix, &job->input, row);
}

static void multiply(const Workspace *work, Preparing *preparing, int first, int rows, Activations out,
                     bool adds) {
    const Matrix *matrix = preparing->matrix;
    // Rows without gains go this way too, or a neighbour's adapter could change their last bits.
    Activations sum = {0};
    if (adds && has_gains(matrix)) sum = out, out.values = work->unsummed, adds = false;
    preparing->first = first;
    for_each_row(work, rows, prepare_row, preparing);
    run_product(work->model->kernels, work->team,
                (Product){matrix, &preparing->input, out.values, out.stride, adds, work->carried,
                          row_stride(matrix->columns)},
                rows);
    if (matrix->updates) apply_updates(work, matrix, &preparing->input, first, rows, out, sum);
}

static Preparing plainly(const Workspace *work, const Norm *norm, Activations x, const Matrix *matrix) {
    Activations values = norm || matrix->balance ? (Activations){work->normed, row_stride(matrix->rows)} : x;
    return (Preparing){work, norm,   false,
                       x,    matrix, operand_for(matrix, work->operand, values.values, values.stride)};
}

// An activation's results are hardly ever negative, so nearly all levels go to the positive side.
static Preparing after_activation(const Workspace *work, Activations hidden, const Matrix *matrix) {
    static const float dips[] = {[T5_GELU] = 0.17f, [T5_GELU_TANH] = 0.171f, [T5_SILU] = 0.279f};
    const Architecture *a = &work->model->architecture;
    Operand input = operand_for(matrix, work->operand, hidden.values, hidden.stride);
    if (leaves_zeros(a) && !matrix->balance) {
        input.zero = 0;
        input.is_sparse = true;
    } else if (!a->gated && !matrix->balance) {
        input.zero = LEVELS_FOR_A_DIP;
        input.least_peak = dips[a->activation] * (255 - LEVELS_FOR_A_DIP) / LEVELS_FOR_A_DIP;
    }
    return (Preparing){work, NULL, true, hidden, matrix, input};
}

static Activations from_row(Activations x, int row) {
    return (Activations){x.values + row * x.stride, x.stride};
}

void project(const Workspace *work, const Norm *norm, Activations x, const Matrix *matrix, Activations out,
             bool adds) {
    for (int row = 0, part = even_part(work->tokens, ROWS_AT_ONCE); row < work->tokens; row += part) {
        Preparing preparing = plainly(work, norm, from_row(x, row), matrix);
        multiply(work, &preparing, row, min(work->tokens - row, part), from_row(out, row), adds);
    }
}

void feed_forward(const Workspace *work, const Norm *norm, Activations x, const Block *block,
                  Activations result, bool adds) {
    Activations hidden = {work->hidden, row_stride(block->in.columns)};
    for (int row = 0, part = even_part(work->tokens, ROWS_AT_ONCE); row < work->tokens; row += part) {
        int rows = min(work->tokens - row, part);
        Preparing in = plainly(work, norm, from_row(x, row), &block->in),
                  out = after_activation(work, hidden, &block->out);
        multiply(work, &in, row, rows, hidden, false);
        multiply(work, &out, row, rows, from_row(result, row), adds);
    }
}
