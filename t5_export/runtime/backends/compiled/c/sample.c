#include "sample.h"

#include <math.h>
#include <string.h>

// In units of the temperature. A token further below the best is weighed by its estimate, or not at all.
static const float EXACT_DEPTH = 10, WEIGHTLESS_DEPTH = 87;

enum { TOP_K, TOP_P, MIN_P, TYPICAL_P, CUT_COUNT };

// The tokens that are still in the draw, in id order.
typedef struct {
    int32_t *ids;
    float *ranks;  // A cut keeps the lowest. None is negative, so their bits are in the same order.
    float *weights;
    int count;
} Draw;

static uint32_t rank_bits(const Draw *draw, int i) {
    uint32_t bits;
    memcpy(&bits, draw->ranks + i, sizeof bits);
    return bits;
}

static double total_weight(const Draw *draw) {
    double total = 0;
    for (int i = 0; i < draw->count; i++) total += draw->weights[i];
    return total;
}

// The lowest rank at which the weight reaches `wanted`, found a byte at a time.
static uint32_t edge_of(const Draw *draw, double wanted) {
    uint64_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        double weights[256] = {0};
        for (int i = 0; i < draw->count; i++)
            if ((uint64_t)rank_bits(draw, i) >> (shift + 8) == prefix)
                weights[rank_bits(draw, i) >> shift & 255] += draw->weights[i];
        int byte = 0, last = 255;
        while (last && !(weights[last] > 0)) last--;
        while (byte < last && (weights[byte] < wanted || !(weights[byte] > 0))) wanted -= weights[byte++];
        prefix = prefix << 8 | byte;
    }
    return prefix;
}

static void keep(Draw *draw, uint32_t highest_rank, float least_weight) {
    int kept = 0;
    for (int i = 0; i < draw->count; i++)
        if (rank_bits(draw, i) <= highest_rank && draw->weights[i] >= least_weight)
            draw->ids[kept] = draw->ids[i], draw->ranks[kept] = draw->ranks[i],
            draw->weights[kept++] = draw->weights[i];
    draw->count = kept;
}

// Keeps the fewest tokens, lowest rank first, that hold this share of the weight, and their ties.
static void keep_nucleus(Draw *draw, float share) {
    keep(draw, edge_of(draw, share * total_weight(draw)), 0);
}

// A token's surprise less the entropy. The softmax's total is in both, and cancels.
static void rank_by_typicality(Draw *draw) {
    double mean = 0;
    for (int i = 0; i < draw->count; i++) mean += (double)draw->weights[i] * draw->ranks[i];
    mean /= total_weight(draw);
    for (int i = 0; i < draw->count; i++) draw->ranks[i] = fabs(draw->ranks[i] - mean);
}

static void gather(Draw *draw, const Scores *scores, float floor, float peak, float temperature) {
    for (int strip = 0; strip * STRIP < scores->count; strip++)
        for (int id = strip * STRIP;
             scores->peaks[strip] >= floor && id < min((strip + 1) * STRIP, scores->count); id++)
            if (scores->values[id] >= floor && scores->values[id] > -INFINITY)
                draw->ids[draw->count] = id, draw->ranks[draw->count++] = scores->values[id];
    scores->floats->weigh(draw->ranks, draw->count, peak, temperature, draw->weights);
    for (int i = 0; i < draw->count; i++) draw->ranks[i] = fabsf(peak - draw->ranks[i]) / temperature;
}

static int draw_token(Scores *scores, const Sampling *sampling, int row, int step, Candidate *best,
                      char *scratch) {
    size_t size = round_up(scores->count, STRIP);
    Draw draw = {(int32_t *)scratch, (float *)scratch + size, (float *)scratch + 2 * size, 0};
    float temperature = sampling->temperatures[row], floor = -INFINITY;
    ASSERT(sampling->cut_count == CUT_COUNT);
    const float *cuts = sampling->cuts + row * CUT_COUNT;
    int top_k = fminf(cuts[TOP_K], scores->count);
    if (0 < top_k && top_k < scores->count) {
        find_best(scores, top_k, best);
        floor = best[top_k - 1].score;
    } else {
        refine_down_to(scores, best->score - EXACT_DEPTH * temperature);
    }
    gather(&draw, scores, fmaxf(floor, best->score - WEIGHTLESS_DEPTH * temperature), best->score,
           temperature);
    if (cuts[TOP_P] < 1) keep_nucleus(&draw, cuts[TOP_P]);
    if (cuts[MIN_P] > 0) keep(&draw, UINT32_MAX, cuts[MIN_P]);  // The best token's weight is 1.
    if (cuts[TYPICAL_P] < 1) {
        rank_by_typicality(&draw);
        keep_nucleus(&draw, cuts[TYPICAL_P]);
    }
    double point = sampling->uniforms[row * sampling->uniform_count + step] * total_weight(&draw),
           running = 0;
    for (int i = 0; i < draw.count; i++)
        if ((running += draw.weights[i]) > point || i == draw.count - 1) return draw.ids[i];
    return best->id;
}

// Tokens that are still estimates have such small weights that the least error before one moves the draw to
// another.
int sample(Scores *scores, const Sampling *sampling, int row, int step, Candidate *best, char *scratch) {
    int id = draw_token(scores, sampling, row, step, best, scratch);
    if (!is_estimated(scores, id)) return id;
    refine_down_to(scores, -INFINITY);
    return draw_token(scores, sampling, row, step, best, scratch);
}
