// One token's scores over the vocabulary. Some may be estimates, which are made exact where that could
// matter.
#pragma once
#include "weights.h"

typedef struct {
    float *values;
    float *peaks;         // For each strip: no less than its values.
    uint64_t *estimated;  // For each strip, a bit for each value that is not exact yet. Or NULL.
    // For each strip, until one of its values changes: the sum of exp(value - its peak). Or NULL.
    const float *sums;
    int count;
    const Head *head;
    const Estimates *estimates;  // What they were made with. Or NULL.
    const FloatKernels *floats;
    float *state;                // What the projection is multiplied with.
    float reach;                 // See estimates.h.
    int refined;                 // How many estimates have been made exact.
    const float *gains, *added;  // By the row's adapter. Each may be NULL.
} Scores;

typedef struct {
    float score;
    int32_t id;
} Candidate;

// Before its adapter's update and its cap.
float exact_score(const Head *head, const FloatKernels *floats, const float *state, int width, int id);
// Applies those two to the scores of some ids from `first` on.
void finish_scores(const Scores *scores, int first, int count, float *values);
void set_score(Scores *scores, int id, float value);
bool is_estimated(const Scores *scores, int id);
// Makes a score exact.
void refine(Scores *scores, int id);
// Makes every score exact that could be `floor` or more.
void refine_down_to(Scores *scores, float floor);
// The best `count`, exact. The best comes first, and equal scores go by id.
void find_best(Scores *scores, int count, Candidate *best);
// The logarithm of the softmax's sum, within 0.005 of the exact scores'. Minus infinity if every score is.
float log_total(Scores *scores);
