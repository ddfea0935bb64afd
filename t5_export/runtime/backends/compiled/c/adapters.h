// LoRA adapters, kept apart from the base's weights. Each token of a pass has one, or 0 for the base.
//
// A matrix's product is the base's for all rows, and then each row adds its adapter's update. A small tensor,
// such as a norm's weight, is replaced by the adapter's copy. description/weights.py has the file's layout.
#pragma once
#include "projection.h"
#include "scores.h"

// A tensor's NAME.owners and NAME.adapted. Both are NULL if no adapter changes it.
typedef struct {
    const Tensor *owners, *values;
} Adapted;

// Writes a stored tensor as the kernels read it.
typedef void LayOut(const float *values, int rows, int columns, float *out);

// What updates must fit.
typedef struct {
    int inputs, columns;
    int least_columns;  // Of one update.
    bool is_quantized;
} Adaptable;

// Neither trusts the tensors.
Status load_updates(Weights *weights, Adapted adapted, Adaptable matrix, const Updates **updates);
// Of `base`, which has that many floats and was made from `stored`. Without `lay_out`, zeros pad each copy.
Status load_copies(Weights *weights, Adapted adapted, const Tensor *stored, const float *base, size_t floats,
                   LayOut *lay_out);

// Gives the pass's last `count` tokens that adapter.
void use_adapter(Workspace *work, int count, int adapter);

const float *find_copy(const Copies *copies, int adapter, const float *base);

// The copy that a token's adapter has of a small tensor, or else `base`.
INLINE const float *own_copy(const Workspace *work, int token, const float *base) {
    const Copies *copies = work->model->weights.copies;
    return copies && work->adapters[token] ? find_copy(copies, work->adapters[token], base) : base;
}

INLINE void normalize_token(const Workspace *work, int token, const Norm *norm, const float *x, float *out) {
    Norm own = *norm;
    own.weight = own_copy(work, token, own.weight), own.bias = own_copy(work, token, own.bias);
    work->model->kernels->floats->normalize(&own, x, norm->width, out);
}

// Whether a product must be whole before it is added to anything, since an adapter may scale it.
bool has_gains(const Matrix *matrix);
// Follows a product, whose rows are the tokens from `first` on. If there is a `sum`, adds the result to it.
void apply_updates(const Workspace *work, const Matrix *matrix, const Operand *input, int first, int rows,
                   Activations out, Activations sum);
// For an output projection that has updates: applies the token's, and then the cap. `added` is room for a
// row.
void adapt_scores(const Workspace *work, int token, Scores *scores, float *added);
