#include "scores.h"

#include <math.h>

// The share of the softmax's sum that estimates may leave in doubt. It is half of the 0.01 that is promised
// for a log-probability, since a beam's repetition penalty multiplies that.
static const float MOST_DOUBT = 0.005f;
// Tokens this near the best are exact in that sum, and further ones if there is more doubt.
static const float FIRST_DEPTH = 4;
// A million tokens this far below the best would add 0.00001 to that sum's logarithm.
static const float IGNORED_DEPTH = 25;

enum { FETCHED_AHEAD = 8 };  // Tokens whose weights are on their way from memory while another is scored.

float exact_score(const Head *head, const FloatKernels *floats, const float *state, int width, int id) {
    int padded = round_up(width, STRIP);
    return floats->dot_levels(state, head->table.levels + (size_t)id * padded, padded) *
               head->table.scales[id] +
           head->bias[id];
}

void finish_scores(const Scores *scores, int first, int count, float *values) {
    for (int i = 0; scores->gains && i < count; i++) values[i] *= scores->gains[first + i];
    for (int i = 0; scores->added && i < count; i++) values[i] += scores->added[first + i];
    if (scores->head->cap) scores->floats->cap(values, count, scores->head->cap);
}

void set_score(Scores *scores, int id, float value) {
    scores->values[id] = value;
    if (value > scores->peaks[id / STRIP]) scores->peaks[id / STRIP] = value;
    if (scores->estimated) scores->estimated[id / STRIP] &= ~(UINT64_C(1) << id % STRIP);
}

bool is_estimated(const Scores *scores, int id) {
    return scores->estimated && scores->estimated[id / STRIP] >> id % STRIP & 1;
}

// By the kernel that scores the whole table, so that the results are the same to the bit.
static void refine_float_strip(Scores *scores, int strip) {
    Matrix part = scores->head->table.floats;
    part.panels += (size_t)strip * (STRIP / PANEL) * part.lines * LINE, part.bias += strip * STRIP;
    float exact[STRIP];
    scores->floats->multiply(&(Product){&part, &(Operand){.values = scores->state}, exact, 0, false},
                             whole_strip(&part, 1, 0));
    finish_scores(scores, strip * STRIP, STRIP, exact);
    for (int i = 0; i < STRIP; i++)
        if (is_estimated(scores, strip * STRIP + i)) set_score(scores, strip * STRIP + i, exact[i]);
}

void refine(Scores *scores, int id) {
    const Head *head = scores->head;
    if (!is_estimated(scores, id)) return;
    scores->refined++;
    if (!head->table.levels) {
        refine_float_strip(scores, id / STRIP);
        return;
    }
    float exact[PANEL] = {exact_score(head, scores->floats, scores->state, head->fine.matrix.rows, id)};
    finish_scores(scores, id, 1, exact);
    set_score(scores, id, *exact);
}

static void prefetch_levels(const Head *head, int id) {
    size_t width = round_up(head->fine.matrix.rows, STRIP);
    for (size_t i = 0; head->table.levels && i < width; i += LINE)
        __builtin_prefetch(head->table.levels + id * width + i, 0, 2);
}

void refine_down_to(Scores *scores, float floor) {
    const Estimates *estimates = scores->estimates;
    floor -= (fabsf(floor) + scores->head->cap) * 1e-6f;  // A bias and a cap round, too.
    int fetched[FETCHED_AHEAD], count = 0;
    for (int strip = 0; estimates && strip * STRIP < scores->count; strip++) {
        if (scores->peaks[strip] + scores->reach * estimates->strip_errors[strip] < floor) continue;
        int first = strip * STRIP;
        uint64_t wanted =
            scores->estimated[strip] &
            scores->floats->reaching(scores->values + first, estimates->errors + first, scores->reach, floor);
        for (; wanted; wanted &= wanted - 1, count++) {
            int *id = &fetched[count % FETCHED_AHEAD];
            if (count >= FETCHED_AHEAD) refine(scores, *id);
            prefetch_levels(scores->head, *id = first + __builtin_ctzll(wanted));
        }
    }
    for (int i = 0; i < min(count, FETCHED_AHEAD); i++) refine(scores, fetched[i]);
}

static bool is_worse(Candidate a, Candidate b) {
    return a.score < b.score || (a.score == b.score && a.id > b.id);
}

// Puts `added` at the root of a heap that has the worst there, and lets it sink.
static void sink(Candidate *heap, int count, int place, Candidate added) {
    for (int child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], added)) break;
        heap[place] = heap[child];
    }
    heap[place] = added;
}

static void heap_of_best(const Scores *scores, int count, Candidate *heap) {
    for (int id = count - 1; id >= 0; id--) sink(heap, count, id, (Candidate){scores->values[id], id});
    for (int strip = count / STRIP; strip * STRIP < scores->count; strip++) {
        if (!(scores->peaks[strip] > heap->score)) continue;
        for (int id = max(strip * STRIP, count); id < min((strip + 1) * STRIP, scores->count); id++)
            if (scores->values[id] > heap->score) sink(heap, count, 0, (Candidate){scores->values[id], id});
    }
}

void find_best(Scores *scores, int count, Candidate *best) {
    heap_of_best(scores, count, best);
    if (scores->estimated) {
        float floor = INFINITY;
        for (int i = 0; i < count; i++) {
            refine(scores, best[i].id);
            floor = fminf(floor, scores->values[best[i].id]);
        }
        refine_down_to(scores, floor);
        heap_of_best(scores, count, best);
    }
    for (int left = count - 1; left > 0; left--) {
        Candidate worst = best[0];
        sink(best, left, 0, best[left]);
        best[left] = worst;
    }
}

typedef struct {
    double total;  // Of the exponentials of the scores less the best.
    float doubt;   // The most by which the estimates among them make it wrong.
} Sum;

// Only estimates that cannot reach `floor` are left.
static void add_values(Sum *sum, const Scores *scores, int strip, float floor, float best) {
    const float *values = scores->values + strip * STRIP;
    sum->total += scores->floats->sum_exp(values, best);
    if (scores->estimates)
        sum->doubt += scores->floats->doubt(values, scores->estimates->errors + strip * STRIP, STRIP,
                                            scores->reach, floor, best);
}

// Most strips are as the product left them, and their values need not be fetched again.
static Sum sum_up(const Scores *scores, float floor, float best) {
    Sum sum = {0};
    float weights[STRIP];
    for (int strip = 0, strips = parts_of(scores->count, STRIP); strip < strips; strip++) {
        if (scores->sums && strip % STRIP == 0)
            scores->floats->weigh(scores->peaks + strip, min(strips - strip, STRIP), best, 1, weights);
        float bound = scores->estimates ? scores->reach * scores->estimates->strip_errors[strip] : 0;
        if (!(best - scores->peaks[strip] - bound < IGNORED_DEPTH)) continue;
        if (scores->sums && scores->estimated[strip] == UINT64_MAX && bound < 1) {
            float part = scores->sums[strip] * weights[strip % STRIP];
            sum.total += part, sum.doubt += part * bound * (1 + bound);  // That is over e^bound - 1.
        } else {
            add_values(&sum, scores, strip, floor, best);
        }
    }
    return sum;
}

float log_total(Scores *scores) {
    Candidate best;
    find_best(scores, 1, &best);
    if (!isfinite(best.score)) return best.score;
    for (float depth = FIRST_DEPTH;; depth *= 1.5f) {
        refine_down_to(scores, best.score - depth);
        Sum sum = sum_up(scores, best.score - depth, best.score);
        if (!(sum.doubt > MOST_DOUBT * sum.total)) return best.score + log(sum.total);
    }
}
