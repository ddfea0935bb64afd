// The network. A pass is some tokens, of any sequences, that go through one stack together.
#pragma once
#include "model.h"

typedef enum {
    ENCODING,  // Tokens see their whole sequence.
    FORCING,   // Tokens see what came before them, and their input's memory.
    DECODING,  // The same, and every layer's keys and values stay in the pages.
} PassKind;

// Adds tokens that follow the first `position` of a sequence, whose keys and values go into `pages`.
void add_tokens(Workspace *work, PassKind kind, const int32_t *ids, int count, int position,
                Page *const *pages);
// Says whose memory the last `count` tokens read or, in the encoder, make.
void add_memory(Workspace *work, PassKind kind, int count, const Past *memory);
// Pages for a sequence of a pass that keeps none.
Page *const *passing_pages(Workspace *work, int tokens);

// Leaves the final states in `work->x`.
void run_stack(Workspace *work, PassKind kind);
// Fills the memory's pages from the encoder's final states.
void project_memory(Workspace *work);
