#include "choose.h"

#include <math.h>
#include <string.h>

#include "controls.h"
#include "sample.h"

typedef struct {
    uint64_t *estimated;
    float *values, *peaks;
    Candidate *best;
    char *for_sampling;
} Scratch;

// Some row of some edits, or none.
typedef struct {
    const Edits *edits;
    int row;
} RowEdits;

size_t scratch_bytes_for(int vocab_size) {
    return controls_bytes_for(vocab_size) +
           (size_t)round_up(vocab_size, STRIP) * (sizeof(Candidate) + sizeof(float) + 1 + SAMPLING_BYTES) +
           LINE;
}

static Scratch parts_of_scratch(char *scratch, int vocab_size) {
    size_t size = round_up(vocab_size, STRIP);
    Scratch parts = {.best = (Candidate *)scratch,
                     .estimated = (uint64_t *)(scratch + size * sizeof(Candidate))};
    parts.values = (float *)(parts.estimated + size / STRIP);
    parts.peaks = parts.values + size;
    parts.for_sampling = (char *)(parts.peaks + size / STRIP);
    return parts;
}

static Scores copy_of(const Scores *scores, const Scratch *scratch) {
    size_t strips = parts_of(scores->count, STRIP);
    Scores copy = *scores;
    copy.values = memcpy(scratch->values, scores->values, strips * STRIP * sizeof(float));
    copy.peaks = memcpy(scratch->peaks, scores->peaks, strips * sizeof(float));
    if (scores->estimated)
        copy.estimated = memcpy(scratch->estimated, scores->estimated, strips * sizeof(uint64_t));
    return copy;
}

static bool has_edits(const Edits *edits, int row) {
    return edits &&
           (edits->biased.starts[row] < edits->biased.starts[row + 1] ||
            edits->penalized.starts[row] < edits->penalized.starts[row + 1] || edits->mask_of[row] >= 0);
}

bool is_edited(const Choice *choice, int vocab_size, char *scratch) {
    if (!choice->searches) return has_edits(choice->edits, choice->row);
    Edits made = edits_for(choice, vocab_size, scratch);
    return has_edits(&made, 0);
}

static void apply_mask(Scores *scores, const uint32_t *mask) {
    for (int first = 0; first < scores->count; first += 32)
        for (uint32_t banned = ~mask[first / 32]; banned; banned &= banned - 1)
            set_score(scores, first + __builtin_ctz(banned), -INFINITY);
}

// The penalty scales a score's distance from `origin`.
static void apply_edits(Scores *scores, const Edits *edits, int row, float origin) {
    for (int i = edits->biased.starts[row]; i < edits->biased.starts[row + 1]; i++) {
        int id = edits->biased.ids[i];
        if (edits->biases[i] != -INFINITY) refine(scores, id);
        set_score(scores, id, scores->values[id] + edits->biases[i]);
    }
    for (int i = edits->penalized.starts[row]; i < edits->penalized.starts[row + 1]; i++) {
        int id = edits->penalized.ids[i];
        refine(scores, id);
        float score = scores->values[id] - origin, penalty = edits->penalties[row];
        set_score(scores, id, origin + (score < 0 ? score * penalty : score / penalty));
    }
    if (edits->mask_of[row] >= 0)
        apply_mask(scores, edits->masks + (size_t)edits->mask_of[row] * parts_of(scores->count, 32));
}

static void search(const Choice *choice, RowEdits own, Scores *scores, const Scratch *scratch) {
    float origin = log_total(scores);
    if (has_edits(own.edits, own.row)) {
        apply_edits(scores, own.edits, own.row, origin);
        float again = choice->renormalizes ? log_total(scores) : origin;
        if (isfinite(again)) origin = again;
    }
    find_best(scores, choice->candidates, scratch->best);
    for (int i = 0; i < choice->candidates; i++)
        choice->ids[i] = scratch->best[i].id, choice->scores[i] = scratch->best[i].score - origin;
}

// The token is settled before anything is refined for its score, so that asking for one cannot change it.
static void write_token(const Choice *choice, RowEdits own, Scores *scores, const Scratch *scratch) {
    Scores copy, *edited = scores;
    if (has_edits(own.edits, own.row)) {
        if (choice->is_scored) copy = copy_of(scores, scratch), edited = &copy;
        apply_edits(edited, own.edits, own.row, 0);
    }
    find_best(edited, 1, scratch->best);
    int id = scratch->best->id;
    if (samples(choice) && isfinite(scratch->best->score))
        id =
            sample(edited, choice->sampling, choice->row, choice->step, scratch->best, scratch->for_sampling);
    *choice->ids = id, *choice->scores = 0;
    scores->refined = edited->refined;
    if (!choice->is_scored) return;
    float origin = log_total(scores);
    if (choice->target) id = *choice->target;
    refine(scores, id);
    *choice->scores = scores->values[id] - origin;
}

static bool has_failed(const Scores *scores) {
    int broken = 0, finite = 0;
    for (int strip = 0; strip * STRIP < scores->count; strip++)
        broken |= !(scores->peaks[strip] < INFINITY), finite |= scores->peaks[strip] > -INFINITY;
    return broken || !finite;
}

void choose(const Choice *choice, Scores *scores, char *scratch) {
    if (has_failed(scores)) {
        *choice->ids = 0, *choice->scores = NAN;
        return;
    }
    Edits made;
    RowEdits own = {choice->edits, choice->row};
    if (choice->searches) made = edits_for(choice, scores->count, scratch), own = (RowEdits){&made, 0};
    Scratch parts = parts_of_scratch(scratch + controls_bytes_for(scores->count), scores->count);
    (choice->candidates ? search : write_token)(choice, own, scores, &parts);
}
