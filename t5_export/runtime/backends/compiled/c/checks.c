#include "checks.h"

#include <stdlib.h>

enum { MOST_ROWS = 1 << 20 };

Status check_ids(const int32_t *ids, int64_t count, int vocab_size) {
    for (int64_t i = 0; i < count; i++)
        if (!is_below(ids[i], vocab_size))
            return fail(T5_INVALID, "the id %d is not among the %d of the vocabulary", ids[i], vocab_size);
    return T5_OK;
}

Status check_sequences(const Model *model, const Sequences *sequences, int vocab_size) {
    int longest = longest_sequence(&model->architecture);
    int64_t total = 0;
    for (int i = 0; i < sequences->count; total += sequences->lengths[i++])
        if (sequences->lengths[i] < 1 || sequences->lengths[i] > longest)
            return fail(T5_INVALID, "a sequence must have 1 to %d tokens, not %d", longest,
                        sequences->lengths[i]);
    if (total != sequences->size) return fail(T5_INVALID, "the lengths do not add up to the number of ids");
    return check_ids(sequences->ids, total, vocab_size);
}

Status check_handles(Model *model, const int32_t *handles, int count) {
    for (int i = 0; i < count; i++)
        if (!input_of(&model->cache, handles[i]))
            return fail(T5_INVALID, "there is no input with the handle %d", handles[i]);
    return T5_OK;
}

static Status check_ragged(const Ragged *lists, int rows, int vocab_size) {
    for (int row = 0; row < rows; row++)
        if (lists->starts[row] < 0 || lists->starts[row] > lists->starts[row + 1] ||
            lists->starts[row + 1] > lists->size)
            return fail(T5_INVALID, "the edits of row %d start or end out of range", row);
    return check_ids(lists->ids, lists->size, vocab_size);
}

static Status check_edits(const Edits *edits, int rows, int vocab_size) {
    TRY(check_ragged(&edits->biased, rows, vocab_size));
    TRY(check_ragged(&edits->penalized, rows, vocab_size));
    for (int row = 0; row < rows; row++)
        if (edits->mask_of[row] != -1 && !is_below(edits->mask_of[row], edits->mask_count))
            return fail(T5_INVALID, "there is no mask %d", edits->mask_of[row]);
    return T5_OK;
}

static int compare(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static Status check_each_once(const Rows *rows) {
    int64_t *keys = malloc(rows->count * sizeof *keys);
    if (!keys) return fail_for_memory();
    for (int row = 0; row < rows->count; row++)
        keys[row] = (int64_t)rows->handles[row] * MAX_SLOTS + rows->slots[row];
    qsort(keys, rows->count, sizeof *keys, compare);
    int row = 1;
    while (row < rows->count && keys[row] != keys[row - 1]) row++;
    free(keys);
    return row < rows->count ? fail(T5_INVALID, "a slot is named twice") : T5_OK;
}

static Status check_row(Model *model, const Rows *rows, int row, int width) {
    const Input *input = input_of(&model->cache, rows->handles[row]);
    int parent = rows->parents[row], length = rows->lengths[row],
        longest = longest_sequence(&model->architecture);
    if (!is_below(rows->slots[row], MAX_SLOTS) || !is_below(parent, MAX_SLOTS))
        return fail(T5_INVALID, "a slot must be from 0 to %d", MAX_SLOTS - 1);
    int held = parent < input->slot_count ? input->slots[parent].length : 0;
    if (length < 0 || length > held)
        return fail(T5_INVALID, "a row's length is %d, but its past has %d tokens", length, held);
    if (length && !can_go_back(&model->cache, &input->slots[parent], length))
        return fail(T5_INVALID, "a row's length is %d, but its window has left that behind", length);
    if (length >= longest) return fail(T5_INVALID, "the model has positions for only %d tokens", longest);
    if (rows->candidates[row] < 0 || min(rows->candidates[row], model->architecture.vocab_size) > width)
        return fail(T5_INVALID, "a row cannot have %d candidates", rows->candidates[row]);
    return T5_OK;
}

Status check_rows(Model *model, const Rows *rows, int steps, int width) {
    int vocab_size = model->architecture.vocab_size;
    if (rows->count < 1 || rows->count > MOST_ROWS)
        return fail(T5_INVALID, "a call must have 1 to %d rows", MOST_ROWS);
    if (steps < 1 || steps > MAX_LENGTH || (rows->sampling && steps > rows->sampling->uniform_count))
        return fail(T5_INVALID, "steps must be at least 1, and each needs a uniform if any row samples");
    TRY(check_handles(model, rows->handles, rows->count));
    TRY(check_ids(rows->tokens, rows->count, vocab_size));
    TRY(check_ids(rows->stops, rows->stop_count, vocab_size));
    if (rows->edits) TRY(check_edits(rows->edits, rows->count, vocab_size));
    for (int row = 0; row < rows->count; row++) TRY(check_row(model, rows, row, width));
    return check_each_once(rows);
}

static Status check_search(const Rows *rows, const Searches *searches, int first) {
    int beams = searches->beams[first];
    if (beams < 1 || beams > rows->count - first || (beams > 1) != (rows->candidates[first] > 0))
        return fail(T5_INVALID, "row %d cannot have %d beams", first, beams);
    for (int row = first; row < first + beams; row++) {
        if (beams > 1 &&
            (rows->slots[row] != row - first || rows->handles[row] != rows->handles[first] ||
             rows->lengths[row] != rows->lengths[first] || rows->candidates[row] != rows->candidates[first]))
            return fail(T5_INVALID, "row %d is no beam of the search at row %d", row, first);
        if (!is_below(searches->line[row], searches->lines) || rows->lengths[row] + 1 >= searches->width ||
            !is_below(searches->ended_length[row], searches->width))
            return fail(T5_INVALID, "row %d does not fit the tables", row);
        if (rows->lengths[row] >= searches->limit[row])
            return fail(T5_INVALID, "row %d is at its limit", row);
    }
    return T5_OK;
}

Status check_searches(const Rows *rows, const Searches *searches) {
    if (rows->edits) return fail(T5_INVALID, "searches make their own edits");
    const Ragged *sequences = &searches->rules.sequences;
    for (int i = 0; i < searches->rules.sequence_count; i++)
        if (!is_below(sequences->starts[i], sequences->starts[i + 1]) ||
            sequences->starts[i + 1] > sequences->size)
            return fail(T5_INVALID, "the biased sequence %d starts or ends out of range", i);
    for (int first = 0; first < rows->count; first += searches->beams[first])
        TRY(check_search(rows, searches, first));
    return T5_OK;
}
