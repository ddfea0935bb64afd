// A model's weights, in the kernels' layout.
#pragma once
#include "matrix.h"
#include "pool.h"

// A token table. If it is float, its tokens are the columns of `floats`; otherwise they are rows of `levels`.
typedef struct {
    int tokens;
    Matrix floats;
    int8_t *levels;  // [token][d_model, padded to whole strips]
    float *scales;
    float *unbalance;  // Or NULL.
} Table;

// See estimates.h.
typedef struct {
    Matrix matrix;
    float *center;                 // Taken from every token's weights before they were rounded. Or NULL.
    float loss;                    // A token's error is the larger of |w| and |w - w'| / loss.
    float *errors, *strip_errors;  // For each token, and the largest of each strip.
} Estimates;

// The output projection.
typedef struct {
    Table table;
    float *bias;     // Minus infinity for the ids that pad the last strip.
    float *balance;  // Or NULL.
    // In 8 bits and, of an int8 table, in 4. For a small table they have no panels.
    Estimates fine, coarse;
} Head;

// A norm, and the matrices into and out of attention or a feed-forward layer.
typedef struct {
    Norm norm;
    Matrix in, out;
} Block;

typedef struct {
    Block self_attention, cross_attention, feed_forward;
    Matrix memory;         // Makes the keys and values of the encoder's states.
    float *position_bias;  // [head][bias_stride], or NULL.
} Layer;

typedef struct {
    Table table;
    float *positions;  // [position][d_model], or NULL.
    Norm embedding_norm, final_norm;
    float *unbalance;  // Of the final states, or NULL.
    Layer *layers;
    int depth;
} Stack;

typedef struct {
    Arena arena;
    Stack encoder, decoder;
    Head head;
    bool is_quantized, suits_tiles;
} Weights;

INLINE int inner_size(const Architecture *a) { return a->num_heads * a->head_size; }
INLINE bool leaves_zeros(const Architecture *a) { return a->activation == T5_RELU && !a->gated; }
INLINE size_t bias_stride(const Architecture *a) { return 2 * (a->position_reach + PAGE) + 1; }

// It trusts nothing of the architecture or of the tensors' shapes. Free the arena even if it fails.
Status load_weights(Weights *weights, const Architecture *architecture, const Tensor *tensors,
                    int tensor_count, const Kernels *kernels, Team *team);
