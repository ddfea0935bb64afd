#include "product.h"

enum {
    MOST_ROWS = 144,  // Of a part, whose input then stays in a core's own cache.
    // On a Zen 5, 288 x 16,384 x 1,024 in int8 with 4% live took 6.4, 5.6 and 6.8 ms in parts of 256, 768 and
    // 2,048 lines. Uncut, a depth of 65,536 took four times as long.
    MOST_LINES = 768,
    FEW_ROWS = 6,  // One tile, which reads each weight once: it gains nothing from parts by depth.
    // These three are estimates, which no machine with more than two cores has timed.
    PARTS_FOR_A_THREAD = 2,
    FEWEST_ROWS = 24,         // Of a part that is cut only to give more threads a share.
    FEWEST_BYTES = 16 << 10,  // Likewise, of its weights: about a microsecond's reading.
};

typedef struct {
    Multiply *multiply;
    Product product;
    int rows;
    Part first;
} Job;

static int parts_across(const Job *job) { return parts_of(job->product.matrix->columns, job->first.columns); }
static int part_count(const Job *job) { return parts_across(job) * parts_of(job->rows, job->first.rows); }

static void multiply_part(const void *context, int index, int thread) {
    const Job *job = context;
    (void)thread;
    Part part = job->first;
    part.column = index % parts_across(job) * part.columns;
    part.row = index / parts_across(job) * part.rows;
    part.rows = min(job->rows - part.row, part.rows);
    job->multiply(&job->product, part);
}

// Halves the parts while there are too few for the threads: by rows if there are many, and else by columns.
static void cut_for(Job *job, int threads) {
    Part *part = &job->first;
    while (threads > 1 && part_count(job) < PARTS_FOR_A_THREAD * threads) {
        if (part->rows >= 2 * FEWEST_ROWS)
            part->rows = round_up(part->rows / 2, FEWEST_ROWS);
        else if (part_count(job) < threads && part->columns > PANEL && !job->product.matrix->is_by_rows &&
                 part->columns / PANEL * part->lines * LINE >= 2 * FEWEST_BYTES)
            part->columns /= 2;
        else
            return;
    }
}

void run_product(const Kernels *kernels, Team *team, Product product, int rows) {
    int lines = product.matrix->lines, depth = lines;
    if (rows > FEW_ROWS)
        depth = min(round_up(parts_of(lines, parts_of(lines, MOST_LINES)), DEPTH_STEP), lines);
    if (!product.adds) product.carried = product.out, product.carried_stride = product.stride;
    Job job = {multiplier(kernels, product.matrix->precision),
               product,
               rows,
               {.rows = even_part(rows, MOST_ROWS), .columns = STRIP, .lines = depth}};
    cut_for(&job, team_size(team));
    for (; job.first.line < lines; job.first.line += depth) {
        job.first.lines = min(lines - job.first.line, depth);
        team_run(team, part_count(&job), multiply_part, &job);
    }
}
