// Products of a pass's tokens with a matrix, shared among the team.
#pragma once
#include "model.h"

// A row of floats for each token.
typedef struct {
    float *values;
    size_t stride;
} Activations;

// A few rows are done by the caller alone.
void for_each_row(const Workspace *work, int rows, void (*task)(const void *context, int row),
                  const void *context);
// In place.
void normalize_rows(const Workspace *work, const Norm *norm, Activations x);
// out = norm(x) @ matrix, or out += that. `norm` may be NULL.
void project(const Workspace *work, const Norm *norm, Activations x, const Matrix *matrix, Activations out,
             bool adds);
// Likewise activation(norm(x) @ block->in) @ block->out.
void feed_forward(const Workspace *work, const Norm *norm, Activations x, const Block *block,
                  Activations result, bool adds);
