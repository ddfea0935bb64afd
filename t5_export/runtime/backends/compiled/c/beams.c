#include "beams.h"

#include <math.h>
#include <string.h>

#include "controls.h"

// A beam with one more token.
typedef struct {
    int parent;
    int32_t token;
    float log_prob, total;
    bool stops;
} Extension;

typedef struct {
    BeamStep step;
    int beams;
    int length;  // Before this step.
    Extension *best;
    int best_count;
    int *taken;    // Of each beam's candidates.
    char *copies;  // Of the beams' lines of a table.
} Search;

size_t beam_scratch_bytes(const Searches *searches, int beams, int width) {
    return beams * (width * sizeof(Extension) + sizeof(int) + searches->width * sizeof(int32_t));
}

static size_t line_of(const Search *search, int beam) {
    const Searches *searches = search->step.searches;
    return (size_t)searches->line[search->step.first + beam] * searches->width;
}

static double penalty_for(const Search *search, int length) {
    const Searches *searches = search->step.searches;
    return pow(searches->rules.is_mesh ? (5. + length) / 6 : length,
               searches->length_penalty[search->step.first]);
}

// Merges the beams' candidates. Equal totals go by beam.
static void find_best_extensions(const Search *search) {
    const BeamStep *step = &search->step;
    bool adds_nothing = is_given(step->searches, step->first, search->length);
    memset(search->taken, 0, search->beams * sizeof *search->taken);
    for (Extension *best = search->best; best < search->best + search->best_count; best++) {
        best->parent = -1;
        for (int beam = 0; beam < search->beams; beam++) {
            if (search->taken[beam] == step->width) continue;
            size_t at = (size_t)step->lists[beam] * step->stride + search->taken[beam];
            float log_prob = step->log_probs[at], added = adds_nothing && log_prob > -INFINITY ? 0 : log_prob;
            float total = added + (float)step->searches->total[step->first + beam];
            if (best->parent < 0 || total > best->total)
                *best = (Extension){beam, step->ids[at], log_prob, total, false};
        }
        best->stops = is_stop(step->rows, best->token);
        search->taken[best->parent]++;
    }
}

static int ended_count(const Search *search) {
    const int32_t *lengths = search->step.searches->ended_length + search->step.first;
    int count = 0;
    while (count < search->beams && lengths[count]) count++;
    return count;
}

static void keep_ended(const Search *search, int place, const int32_t *ids, const float *log_probs,
                       int length) {
    const Searches *searches = search->step.searches;
    memmove(searches->ended_ids + line_of(search, place), ids, (length + 1) * sizeof *ids);
    memmove(searches->ended_log_probs + line_of(search, place), log_probs, (length + 1) * sizeof *log_probs);
    searches->ended_length[search->step.first + place] = length;
}

static void finish(const Search *search, const Extension *ending) {
    const Searches *searches = search->step.searches;
    int first = search->step.first, length = search->length + 1, count = ended_count(search), place = count;
    double score = ending->total / penalty_for(search, length), *scores = searches->ended_score + first;
    for (; place && scores[place - 1] < score; place--) {
        if (place == search->beams) continue;
        size_t worse = line_of(search, place - 1);
        keep_ended(search, place, searches->ended_ids + worse, searches->ended_log_probs + worse,
                   searches->ended_length[first + place - 1]);
        scores[place] = scores[place - 1];
    }
    if (place == search->beams) return;
    size_t parent = line_of(search, ending->parent), last = line_of(search, place) + length;
    keep_ended(search, place, searches->ids + parent, searches->log_probs + parent, length);
    searches->ended_ids[last] = ending->token, searches->ended_log_probs[last] = ending->log_prob;
    scores[place] = score;
    count = min(count + 1, search->beams);
    if (count < searches->enough[first]) return;
    bool is_enough = searches->early_stopping[first] == 1 && !searches->rules.is_mesh;
    searches->bar[first] = is_enough ? INFINITY : scores[count - 1];
}

static void finish_those_that_end(const Search *search, bool is_at_limit) {
    bool is_mesh = search->step.searches->rules.is_mesh, all_end = is_at_limit;
    // Mesh-TF gives an output that has no end only where it has no other.
    for (int i = 0; is_mesh && i < search->best_count; i++) all_end &= !search->best[i].stops;
    all_end &= !is_mesh || !ended_count(search);
    for (int i = 0; i < (is_mesh ? search->best_count : search->beams); i++)
        if ((search->best[i].stops || all_end) && search->best[i].total > -INFINITY)
            finish(search, &search->best[i]);
}

// Both tables have entries of 4 bytes.
static void follow_parents(const Search *search, void *table) {
    const int32_t *parents = search->step.rows->parents + search->step.first;
    size_t entry = sizeof(int32_t), bytes = (search->length + 1) * entry;
    for (int beam = 0; beam < search->beams; beam++)
        memcpy(search->copies + beam * bytes, (char *)table + line_of(search, parents[beam]) * entry, bytes);
    for (int beam = 0; beam < search->beams; beam++)
        memcpy((char *)table + line_of(search, beam) * entry, search->copies + beam * bytes, bytes);
}

// The best that do not stop go on. If they are too few, the others fill the slots as dead beams.
static void go_on(const Search *search) {
    const Rows *rows = search->step.rows;
    const Searches *searches = search->step.searches;
    const Extension *going[search->beams];
    int count = 0, first = search->step.first;
    for (int stops = 0; stops < 2; stops++)
        for (int i = 0; i < search->best_count && count < search->beams; i++)
            if (search->best[i].stops == stops) going[count++] = &search->best[i];
    for (int beam = 0; beam < count; beam++) rows->parents[first + beam] = going[beam]->parent;
    follow_parents(search, searches->ids);
    follow_parents(search, searches->log_probs);
    for (int beam = 0; beam < count; beam++) {
        size_t last = line_of(search, beam) + ++rows->lengths[first + beam];
        searches->ids[last] = rows->tokens[first + beam] = going[beam]->token;
        searches->log_probs[last] = going[beam]->log_prob;
        searches->total[first + beam] = going[beam]->stops ? -INFINITY : going[beam]->total;
    }
}

static bool is_done(const Search *search) {
    const Searches *searches = search->step.searches;
    int first = search->step.first, limit = searches->limit[first];
    double best = searches->total[first], bar = searches->bar[first];
    if (best == -INFINITY) return true;
    if (searches->rules.is_mesh) return bar > best / penalty_for(search, limit);
    bool may_grow = searches->early_stopping[first] == 2 && searches->length_penalty[first] > 0;
    return bar >= best / penalty_for(search, may_grow ? limit : search->length + 1);
}

Outcome advance_beams(const BeamStep *step) {
    int beams = step->searches->beams[step->first];
    for (int beam = 0; beam < beams; beam++)
        if (isnan(step->log_probs[(size_t)step->lists[beam] * step->stride])) return T5_FAILED;
    Search search = {*step, beams, step->rows->lengths[step->first], (Extension *)step->scratch};
    // Enough of the best that a full set of beams goes on, even if every beam ends here.
    search.best_count = beams * (1 + min(step->rows->stop_count, step->width - 1));
    search.taken = (int *)(search.best + search.best_count);
    search.copies = (char *)(search.taken + beams);
    bool is_at_limit = search.length + 1 >= step->searches->limit[step->first];
    find_best_extensions(&search);
    finish_those_that_end(&search, is_at_limit);
    go_on(&search);
    return is_at_limit || is_done(&search) ? T5_ENDED : T5_GOING;
}
