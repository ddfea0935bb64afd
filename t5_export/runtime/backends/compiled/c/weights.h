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
    float cap;       // Of the scores, or 0.
    // In 8 bits and, of an int8 table, in 4. For a small table they have no panels.
    Estimates fine, coarse;
    const Updates *updates;  // The adapters', or NULL.
} Head;

// The matrices into and out of attention or a feed-forward layer. A norm that a model lacks has no weight.
typedef struct {
    Norm norm, output_norm;
    Matrix in, out;
} Block;

typedef struct {
    AttentionSpec spec;
    Block self_attention, cross_attention, feed_forward;
    Matrix memory;                           // Makes the keys and values of the encoder's states.
    Norm query_norm, key_norm, memory_norm;  // Of each head.
    Norm global_norm;
    float *position_bias, *global_bias;  // [head][bias_stride], or NULL.
    int rotation;                        // Which of the stack's it turns by, if it does.
    size_t cache_offset;                 // In a page.
} Layer;

typedef struct {
    StackSpec spec;
    Table table;
    float *positions;  // [position][d_model], or NULL.
    float *own_vector;
    float *frequencies;  // [rotation][d_kv / 2]
    int rotation_count;
    Norm embedding_norm, final_norm;
    float *unbalance;  // Of the final states, or NULL.
    Layer *layers;
    bool is_rounded;  // Its keys and values are.
} Stack;

typedef struct Copies Copies;  // See adapters.h.

typedef struct {
    Arena arena;
    Arena adapters;  // Apart, so that the base's matrices still follow each other.
    const Copies *copies;
    Stack encoder, decoder;
    Head head;
    bool is_quantized, suits_tiles;
} Weights;

INLINE int head_size(const StackSpec *spec) { return round_up(spec->d_kv, 8); }
INLINE int inner_size(const StackSpec *spec) { return spec->num_heads * head_size(spec); }
INLINE int kv_size(const StackSpec *spec) { return spec->kv_heads * head_size(spec); }
INLINE int qkv_size(const StackSpec *spec) { return inner_size(spec) + 2 * kv_size(spec); }
INLINE bool leaves_zeros(const Architecture *a) { return a->activation == T5_RELU && !a->gated; }

// It trusts nothing of the architecture or of the tensors' shapes. Free the arena even if it fails.
Status load_weights(Weights *weights, const Architecture *architecture, const Tensor *tensors,
                    int tensor_count, const Kernels *kernels, Team *team);
