// A step of one beam search, scored as Mesh-TF or transformers does. ../../../decoding/beams.py is the
// reference.
#pragma once
#include "common.h"

typedef struct {
    const Rows *rows;
    const Searches *searches;
    int first;  // The row of its first beam.
    // Lists of `width` candidates, best first, that lie `stride` apart.
    const int32_t *ids;
    const float *log_probs;
    const int32_t *lists;  // Which of them each beam has.
    int width, stride;
    char *scratch;
} BeamStep;

INLINE bool is_stop(const Rows *rows, int32_t id) {
    for (int i = 0; i < rows->stop_count; i++)
        if (rows->stops[i] == id) return true;
    return false;
}

size_t beam_scratch_bytes(const Searches *searches, int beams, int width);
// Notes the outputs that end here, and gives each beam its parent and its token.
Outcome advance_beams(const BeamStep *step);
