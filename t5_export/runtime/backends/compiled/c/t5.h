// The library's whole interface. ../../seam.py says what each call means, and tools/declare_c.py parses
// this file, so it holds only plain declarations: no #if, and no macro but T5_API.
#pragma once
#include <stdint.h>

#define T5_API __attribute__((visibility("default")))

typedef struct Model Model;

typedef enum { T5_OK, T5_INVALID, T5_CACHE_FULL, T5_NO_MEMORY } Status;
typedef enum { T5_FLOAT32, T5_INT8, T5_UINT8, T5_INT32 } ElementType;
typedef enum { T5_RELU, T5_GELU, T5_GELU_TANH, T5_SILU } Activation;
typedef enum { T5_GOING, T5_ENDED, T5_FAILED } Outcome;
enum { T5_NO_HANDLE = -1 };

// These three are as in description/architecture.py. What that has as None is 0 here, or -1 for an id.
typedef struct {
    int32_t before, after;  // The window. Without one, they are no less than any sequence's length.
    int32_t head_norms, merged;
    float cap, rotary_factor;
    double rotary_base;
} AttentionSpec;

typedef struct {
    int32_t d_model, d_ff, depth, num_heads, kv_heads, d_kv, position_table;
    int32_t has_buckets, position_bias_per_layer, position_reach, global_block;
    float embedding_scale;
    const AttentionSpec *layers;  // [depth]. They are read only during t5_open.
} StackSpec;

typedef struct {
    StackSpec encoder, decoder;
    int32_t vocab_size, source_vocab_size, activation, gated, tied, subtracts_mean, norm_first, output_norms;
    int32_t max_positions, biases, embedding_norm, positionless_id, own_vector_id;
    float norm_epsilon, logit_cap;
} Architecture;

// A tensor of weights.bin, seen as a matrix. It is read only during t5_open.
typedef struct {
    const char *name;
    const void *values;
    int64_t rows, columns;
    int32_t type;
} Tensor;

typedef struct {
    const int32_t *starts, *ids;  // starts is [rows + 1].
    int64_t size;                 // Of ids.
} Ragged;

typedef struct {
    Ragged biased, penalized;
    const float *biases, *penalties;
    const int32_t *mask_of;
    const uint32_t *masks;
    int64_t mask_count;
} Edits;

typedef struct {
    const float *temperatures;
    const float *cuts;  // [rows][cut_count], in the order in which they apply
    int64_t cut_count;
    const double *uniforms;  // [rows][uniform_count]
    int64_t uniform_count;
} Sampling;

typedef struct {
    const int32_t *handles, *slots, *candidates, *scored, *stops;
    int32_t *parents, *lengths, *tokens;  // Only t5_decode writes them.
    int32_t count, stop_count, renormalizes;
    const Edits *edits;        // Or NULL.
    const Sampling *sampling;  // Or NULL.
} Rows;

typedef struct {
    int32_t *ids;  // [rows][width]
    float *scores;
    int32_t *counts;
    int32_t width;
} Choices;

typedef struct {
    const int32_t *ids;
    int32_t count;
} Ids;

typedef struct {
    Ids forced_last, banned_first, unknown;
    Ragged sequences;
    const float *biases;
    int32_t sequence_count, is_mesh;
} TokenRules;

typedef struct {
    TokenRules rules;
    // [rows]
    const int32_t *line, *forced, *opening, *limit, *minimum, *ngram, *source_ngram, *bans_unknown;
    const int32_t *beams, *enough;
    const double *penalty, *length_penalty, *early_stopping;
    double *total, *bar, *ended_score;
    int32_t *ended_length;
    // [lines][width]
    int32_t *ids, *ended_ids;
    float *log_probs, *ended_log_probs;
    int32_t lines, width;
} Searches;

typedef struct {
    int32_t steps, ended_rows;
    double seconds;
    const int32_t *interrupt;  // Or NULL.
} Until;

// Sequences that lie end to end.
typedef struct {
    const int32_t *ids, *lengths;
    int64_t size;  // Of ids.
    int32_t count;
    const int32_t *adapters;  // Of each input, from 1, or 0 for the base. NULL is the base for all.
} Sequences;

// In bytes.
typedef struct {
    int64_t weights;
    int64_t workspaces;  // Of all threads together, once they have run full batches.
    int64_t token;       // In a cache.
} Sizes;

// The output projection's work since the model was opened, which shows what its shortcuts saved.
typedef struct {
    int64_t passes;
    int64_t rows, exact_scores;                // A row is one token of a pass.
    int64_t coarse_rows, coarse_exact_scores;  // The part of those that went by estimates in 4 bits.
    int64_t guesses;                           // Of a draft model.
} Tally;

// Why the last call on this thread failed.
T5_API const char *t5_error(void);

// `cap` names the best instruction set that may be used, or is empty.
T5_API Status t5_open(const Architecture *architecture, const Tensor *tensors, int32_t tensor_count,
                      const char *cap, int32_t threads, Model **model);
// Has `small`, which is open with as many threads, guess for `model`, which then owns it.
T5_API Status t5_take_draft(Model *model, Model *small);
T5_API void t5_close(Model *model);
T5_API const char *t5_instruction_set(const Model *model);
// Why each better set that the CPU has was passed over, or empty.
T5_API const char *t5_instruction_set_note(const Model *model);
T5_API Sizes t5_sizes(const Model *model);
T5_API Tally t5_tally(const Model *model);
T5_API Status t5_set_capacity(Model *model, int64_t tokens);
T5_API Status t5_share_threads(Model *model);

// If it fails, each handle is T5_NO_HANDLE or untouched.
T5_API Status t5_encode(Model *model, const Sequences *inputs, int32_t *handles);
T5_API Status t5_states(Model *model, const Sequences *inputs, float *states);
T5_API Status t5_advance(Model *model, const Rows *rows, int32_t steps, const int32_t *interrupt,
                         const Choices *choices);
T5_API Status t5_decode(Model *model, const Rows *rows, const Searches *searches, const Until *until,
                        int32_t *outcomes);
T5_API Status t5_force(Model *model, const int32_t *handles, int32_t start, const Sequences *targets,
                       float *log_probs, int32_t *top_ids);
T5_API Status t5_release(Model *model, const int32_t *handles, int32_t count);
