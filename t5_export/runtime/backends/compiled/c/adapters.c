#include "adapters.h"

#include <math.h>
#include <string.h>

enum { MOST_RANK = 1 << 16 };

// A row of a matrix's NAME.owners.
typedef struct {
    int32_t adapter, first, columns, rank, is_affine;
} Owner;

// Of some columns of a matrix, such as the queries' among those of a fused one.
typedef struct {
    int first;
    LowRank low_rank;
    const float *gains, *shifts;  // Or NULL. Ones and zeros pad them to whole strips.
    float largest_gain;
} Update;

struct Updates {
    int count;
    int32_t *adapters;  // In order.
    Update *items;
    bool has_gains;
};

struct Copies {
    const Copies *next;
    const float *base;
    int count;
    int32_t *adapters;  // In order.
    float *values;
    size_t stride;
};

// The first place that has this adapter, or a later one.
static int place_of(const int32_t *adapters, int count, int adapter) {
    int low = 0;
    for (int high = count; low < high;) {
        int middle = (low + high) / 2;
        if (adapters[middle] < adapter)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static Status damaged(Adapted adapted) {
    const Tensor *tensor = adapted.owners ? adapted.owners : adapted.values;
    return fail(T5_INVALID, "the tensor %s does not fit the architecture", tensor->name);
}

// The first column of NAME.owners.
static Status load_adapters(Arena *arena, Adapted adapted, int width, int32_t **adapters) {
    const Tensor *owners = adapted.owners, *values = adapted.values;
    if (!owners || !values || owners->type != T5_INT32 || values->type != T5_FLOAT32 ||
        owners->columns != width || !is_below(owners->rows, 1 << 24) || values->columns != 1)
        return damaged(adapted);
    if (!(*adapters = arena_take(arena, owners->rows * sizeof **adapters))) return fail_for_memory();
    for (int i = 0; i < owners->rows; i++) {
        (*adapters)[i] = ((const int32_t *)owners->values)[i * width];
        if ((*adapters)[i] < (i ? (*adapters)[i - 1] : 1)) return damaged(adapted);
    }
    return T5_OK;
}

static uint32_t bits_at(const float *factor, int rank, int width, int line, int column) {
    uint32_t bits = 0;
    if (line < rank && column < width) memcpy(&bits, factor + (size_t)line * width + column, sizeof bits);
    return bits;
}

static uint32_t as_bfloat16(uint32_t bits) { return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }

// Some ranks of a factor [rank][width], in the order of `LowRank.packed`. Returns what follows them.
static uint32_t *pack_ranks(const LowRank *update, const float *factor, int width, int first, uint32_t *out) {
    int rank = update->rank, end = first + next_ranks(rank - first),
        depth = update->precision == FLOAT32 ? 1 : 2;
    for (int panel = 0; panel < width; panel += PANEL)
        for (int line = first; line < end; line += depth)
            for (int i = panel; i < panel + PANEL; i++) {
                uint32_t bits = bits_at(factor, rank, width, line, i);
                *out++ = depth == 1 ? bits
                                    : as_bfloat16(bits) |
                                          as_bfloat16(bits_at(factor, rank, width, line + 1, i)) << 16;
            }
    return out;
}

static float *padded_copy(Arena *arena, const float *values, int size, float filler) {
    float *copy = arena_take(arena, round_up(size, STRIP) * sizeof *copy);
    for (int i = 0; copy && i < round_up(size, STRIP); i++) copy[i] = i < size ? values[i] : filler;
    return copy;
}

static Update load_update(Arena *arena, Owner owner, const float *down, int inputs, Precision precision) {
    const float *up = down + (size_t)owner.rank * inputs, *gains = up + (size_t)owner.rank * owner.columns;
    size_t lines =
        (size_t)round_up(owner.rank, FEW_RANKS) * (parts_of(inputs, PANEL) + parts_of(owner.columns, PANEL));
    uint32_t *packed = arena_take(arena, lines * LINE / (precision == FLOAT32 ? 1 : 2));
    Update update = {
        owner.first, {precision, inputs, owner.columns, owner.rank, (uint8_t *)packed}, .largest_gain = 1};
    for (int done = 0; packed && done < owner.rank; done += next_ranks(owner.rank - done)) {
        packed = pack_ranks(&update.low_rank, down, inputs, done, packed);
        packed = pack_ranks(&update.low_rank, up, owner.columns, done, packed);
    }
    if (!owner.is_affine) return update;
    update.gains = padded_copy(arena, gains, owner.columns, 1);
    update.shifts = padded_copy(arena, gains + owner.columns, owner.columns, 0);
    for (int i = 0; i < owner.columns; i++) update.largest_gain = fmaxf(update.largest_gain, fabsf(gains[i]));
    return update;
}

// Beside 8 or 4 bits, bfloat16 loses nothing that counts, and it halves what a step reads.
Status load_updates(Weights *weights, Adapted adapted, Adaptable matrix, const Updates **loaded) {
    if (!adapted.owners && !adapted.values) return T5_OK;
    Arena *arena = &weights->adapters;
    Updates *updates = arena_zeros(arena, sizeof *updates);
    if (!updates) return fail_for_memory();
    TRY(load_adapters(arena, adapted, sizeof(Owner) / sizeof(int32_t), &updates->adapters));
    updates->count = adapted.owners->rows;
    updates->items = arena_take(arena, updates->count * sizeof(Update));
    const float *values = adapted.values->values;
    int64_t left = adapted.values->rows;
    for (int i = 0; i < updates->count && !arena->has_failed; i++) {
        Owner owner = ((const Owner *)adapted.owners->values)[i];
        if (!is_below(owner.first, matrix.columns) || owner.columns < matrix.least_columns ||
            owner.columns > matrix.columns - owner.first || !is_below(owner.rank, MOST_RANK))
            return damaged(adapted);
        int64_t size =
            (int64_t)owner.rank * (matrix.inputs + owner.columns) + (owner.is_affine ? 2 * owner.columns : 0);
        if ((left -= size) < 0) return damaged(adapted);
        updates->items[i] =
            load_update(arena, owner, values, matrix.inputs, matrix.is_quantized ? BFLOAT16 : FLOAT32);
        updates->has_gains |= owner.is_affine != 0;
        values += size;
    }
    if (arena->has_failed) return fail_for_memory();
    *loaded = updates;
    return left ? damaged(adapted) : T5_OK;
}

Status load_copies(Weights *weights, Adapted adapted, const Tensor *stored, const float *base, size_t floats,
                   LayOut *lay_out) {
    if (!adapted.owners && !adapted.values) return T5_OK;
    Copies own = {weights->copies, base, .stride = floats};
    TRY(load_adapters(&weights->adapters, adapted, 1, &own.adapters));
    int64_t size = stored->rows * stored->columns;
    own.count = adapted.owners->rows;
    if (adapted.values->rows / size != own.count) return damaged(adapted);
    own.values = arena_zeros(&weights->adapters, own.count * floats * sizeof(float));
    Copies *copies = arena_take(&weights->adapters, sizeof *copies);
    if (weights->adapters.has_failed) return fail_for_memory();
    for (int i = 0; i < own.count; i++) {
        const float *values = (const float *)adapted.values->values + i * size;
        if (lay_out)
            lay_out(values, stored->rows, stored->columns, own.values + i * floats);
        else
            memcpy(own.values + i * floats, values, size * sizeof *values);
    }
    *copies = own, weights->copies = copies;
    return T5_OK;
}

void use_adapter(Workspace *work, int count, int adapter) {
    for (int token = work->tokens - count; token < work->tokens; token++) work->adapters[token] = adapter;
}

const float *find_copy(const Copies *copies, int adapter, const float *base) {
    while (copies && copies->base != base) copies = copies->next;
    if (!copies) return base;
    int place = place_of(copies->adapters, copies->count, adapter);
    return place < copies->count && copies->adapters[place] == adapter
               ? copies->values + place * copies->stride
               : base;
}

bool has_gains(const Matrix *matrix) { return matrix->updates && matrix->updates->has_gains; }

// The adapter's first update. Its others follow.
static const Update *first_update(const Updates *updates, int adapter, const Update **end) {
    int place = place_of(updates->adapters, updates->count, adapter), next = place;
    while (next < updates->count && updates->adapters[next] == adapter) next++;
    *end = updates->items + next;
    return updates->items + place;
}

typedef struct {
    const Workspace *work;
    const Matrix *matrix;
    const Operand *input;
    int first;
    Activations out, sum;
} Updating;

static void update_row(const void *context, int row) {
    const Updating *job = context;
    const float *x = job->input->values + row * job->input->values_stride;
    float *out = job->out.values + row * job->out.stride;
    const Update *end,
        *update = first_update(job->matrix->updates, job->work->adapters[job->first + row], &end);
    for (; update < end; update++) {
        float *restrict own = out + update->first;
        for (int i = 0, columns = update->gains ? update->low_rank.columns : 0; i < columns; i++)
            own[i] = own[i] * update->gains[i] + update->shifts[i];
        job->work->model->kernels->floats->add_low_rank(&update->low_rank, x, own);
    }
    if (!job->sum.values) return;
    float *restrict sum = job->sum.values + row * job->sum.stride;
    for (int i = 0, columns = job->matrix->columns; i < columns; i++) sum[i] += out[i];
}

void apply_updates(const Workspace *work, const Matrix *matrix, const Operand *input, int first, int rows,
                   Activations out, Activations sum) {
    bool has_work = sum.values;
    for (int row = 0; row < rows; row++) has_work |= work->adapters[first + row] != 0;
    if (has_work) for_each_row(work, rows, update_row, &(Updating){work, matrix, input, first, out, sum});
}

void adapt_scores(const Workspace *work, int token, Scores *scores, float *added) {
    const Update *end, *update = first_update(scores->head->updates, work->adapters[token], &end);
    int padded = round_up(scores->count, STRIP);
    if (update == end && !scores->head->cap) return;
    if (update < end) {
        update->shifts ? memcpy(added, update->shifts, padded * sizeof *added)
                       : memset(added, 0, padded * sizeof *added);
        scores->floats->add_low_rank(&update->low_rank, scores->state, added);
        // An estimate and its exact score get the same addition, so only a gain can widen the gap between
        // them.
        scores->sums = NULL;
        scores->gains = update->gains, scores->added = added, scores->reach *= update->largest_gain;
    }
    for (int id = 0; id < padded; id += STRIP) {
        finish_scores(scores, id, STRIP, scores->values + id);
        scores->peaks[id / STRIP] = scores->floats->peak(scores->values + id);
    }
}
