// The choice of one row's next token. ../../select.py is the reference.
#pragma once
#include "scores.h"

// What is asked of one token of a pass, and where the answer goes.
struct Choice {
    int candidates;  // 0 writes a token.
    bool is_scored, renormalizes;
    const int32_t *target;     // The id to score in place of the written one. Or NULL.
    const Edits *edits;        // Or NULL.
    const Sampling *sampling;  // Or NULL.
    int row, step;             // Its place in those two.
    int32_t *ids;
    float *scores;  // The first is NaN if the arithmetic has failed.

    const Searches *searches;  // Or NULL. They take the place of `edits`, which follow from these:
    Page *const *pages;        // The row's past, with the token that it is being fed.
    int length;                // The tokens that it has written.
    Ids input, stops;
};
typedef struct Choice Choice;

INLINE bool samples(const Choice *choice) {
    return !choice->candidates && choice->sampling && choice->sampling->temperatures[choice->row] > 0;
}

INLINE bool penalizes(const Choice *choice) {
    if (choice->searches) return choice->searches->penalty[choice->row] != 1;
    const Edits *edits = choice->edits;
    return edits && edits->penalized.starts[choice->row] < edits->penalized.starts[choice->row + 1];
}

size_t scratch_bytes_for(int vocab_size);
// Whether anything is added to its scores, or any token is banned.
bool is_edited(const Choice *choice, int vocab_size, char *scratch);
void choose(const Choice *choice, Scores *scores, char *scratch);
