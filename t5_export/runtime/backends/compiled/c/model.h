// A loaded model, and the buffers that one caller works in.
#pragma once
#include "cache.h"
#include "weights.h"

enum {
    ROWS_AT_ONCE = 288,              // Rows go through a product in blocks, which stay in the CPU's caches.
    HEAD_ROWS = 32,                  // Likewise through the output projection, whose results are far wider.
    PASS_TOKENS = 2 * ROWS_AT_ONCE,  // Whole sequences share a pass up to this many tokens.
};

typedef struct {
    Page *const *pages;
    int count;  // Of their tokens.
} Pages;

// Neighbouring tokens of a pass that attend to the same pages.
typedef struct {
    int first, count;
    int position;  // Of the first, in its sequence.
    Pages keys;
    Pages further;  // The sequence's global tokens or, in the decoder, its input's memory.
} Span;

// The tokens of a pass that make one global token.
typedef struct {
    int first, end;
} Summed;

typedef struct {
    Span *items;
    int count;
    bool is_split;  // Some sequence has several spans.
} Spans;

typedef struct Choice Choice;
typedef struct DraftModel DraftModel;

typedef struct {
    Model *model;
    Team *team;
    Arena arena;
    int capacity;  // In tokens.
    TileConfig callers_tiles;

    // The pass that is being run.
    int tokens;
    int32_t *ids, *positions;  // A position of -1 has no vector.
    int32_t *adapters;
    Spans own, memory, globals;
    int global_tokens;
    Summed *summed;
    Choice *choices;
    Page **passing_pages;  // They hold one layer, for passes that keep nothing.
    int passing_count, passing_capacity;

    float *x, *qkv, *mixed;  // [token][...]: the residual stream, and attention's inputs and outputs.
    float *spare;            // [token][d_model], if the model has output norms or global tokens.
    float *turns;            // [token][rotation][d_kv]
    float *normed, *hidden, *carried;  // [ROWS_AT_ONCE][...]
    float *unsummed;  // [ROWS_AT_ONCE][d_model], for a product that an adapter's gains must meet first.
    Operand operand;
    float *scores, *peaks, *sums, *added;  // [HEAD_ROWS][...]
    uint64_t *estimated;
} Workspace;

struct Model {
    Architecture architecture;
    const Kernels *kernels;
    Note note;
    Weights weights;
    Cache cache;
    Pool *pool;
    int threads;
    Workspace *workspaces;  // One for each team.
    char *scratch;          // For choosing a token: `scratch_bytes` for each thread.
    size_t scratch_bytes;
    size_t workspace_bytes;  // Of one, with room for a full pass.
    DraftModel *draft;       // Or NULL.
    Tally tally;
};

// Floats in a row of that width. It has room for whole strips, and neighbouring rows do not evict each other.
INLINE size_t row_stride(int width) { return round_up(width, STRIP) + PANEL; }
INLINE int longest_sequence(const Architecture *a) {
    return a->max_positions ? min(a->max_positions, MAX_LENGTH) : MAX_LENGTH;
}

// Roughly, of a pass's widest product on one core. A Zen 5 reads 30 weights a nanosecond, and multiplies 300.
INLINE double product_nanoseconds(const Workspace *work, const StackSpec *spec) {
    return (double)spec->d_model * spec->d_ff * (work->model->architecture.gated ? 2 : 1) *
           (10 + work->tokens) / 300;
}

Workspace *enter(Model *model);
void leave(Workspace *work);
// The same, with a team that the caller leads already.
Workspace *join(Model *model, Team *team);
void part(Workspace *work);
// Of the caches and the workspaces. No call may be running.
void free_spare_memory(Model *model);
// Empties the pass, and makes room for that many tokens.
Status begin_pass(Workspace *work, int tokens);
