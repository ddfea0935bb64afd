// Decoder steps.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "checks.h"
#include "drafts.h"
#include "head.h"
#include "transformer.h"

// With more tokens a step is bound by arithmetic, and guesses are no longer cheap.
enum { DRAFTED_STEP_TOKENS = LONGEST_DRAFT + 1 };

typedef struct {
    Input *input;
    Past *past;
    Past inherited;                  // From another slot, until it takes the place of the row's own.
    const Page *to_copy;             // Into the page that the row writes next.
    int32_t fed[1 + LONGEST_DRAFT];  // Its next token, and the guesses after it.
    int fed_count;
} Row;

typedef struct {
    Workspace *work;
    const Rows *asked;
    const Choices *choices;
    Row *rows;
    int steps;
    Page *pages;  // Taken from the cache, and in no past yet.
} Call;

// Everything that can fail, so that a refusal leaves every past as it was.
static Status reserve(Call *call) {
    const Rows *asked = call->asked;
    Cache *cache = &call->work->model->cache;
    for (int i = 0; i < asked->count; i++) {
        call->rows[i].input = input_of(cache, asked->handles[i]);
        TRY(reserve_slots(call->rows[i].input, max(asked->slots[i], asked->parents[i]) + 1));
    }
    for (int i = 0; i < asked->count; i++) {
        Row *row = &call->rows[i];
        int length = asked->lengths[i];
        bool moves = asked->parents[i] != asked->slots[i];
        row->past = &row->input->slots[asked->slots[i]];
        TRY(reserve_past(moves ? &row->inherited : row->past, length + call->steps));
        if (moves) share_past(&row->inherited, &row->input->slots[asked->parents[i]], length);
    }
    // Counted only now, since a row that stays in its slot must copy a page that another has just inherited.
    int64_t pages = 0;
    for (int i = 0; i < asked->count; i++) {
        const Past *past = call->rows[i].inherited.pages ? &call->rows[i].inherited : call->rows[i].past;
        pages += asked->lengths[i] % PAGE == 0 || past->pages[asked->lengths[i] / PAGE]->references > 1;
    }
    TRY(begin_pass(call->work, max(asked->count, DRAFTED_STEP_TOKENS)));
    return take_pages(cache, pages, &call->pages);
}

static void inherit(Call *call) {
    const Rows *asked = call->asked;
    for (int i = 0; i < asked->count; i++) {
        Row *row = &call->rows[i];
        cut_past(row->past, row->inherited.pages ? 0 : asked->lengths[i], &call->pages);
        if (row->inherited.pages) {
            free(row->past->pages);
            *row->past = row->inherited, row->inherited = (Past){0};
        }
        row->fed[0] = asked->tokens[i], row->fed_count = 1;
        call->choices->counts[i] = 0;
    }
}

static void copy_task(const void *context, int index, int thread) {
    const Call *call = context;
    (void)thread;
    const Model *model = call->work->model;
    int layers = model->architecture.decoder_layers;
    const Row *row = &call->rows[index / layers];
    size_t bytes = model->cache.layer_bytes, offset = index % layers * bytes;
    if (row->to_copy)
        memcpy(row->past->pages[row->past->length / PAGE]->heads + offset, row->to_copy->heads + offset,
               bytes);
}

// A row that is about to write into a shared page gets a copy.
static void unshare(Call *call) {
    bool has_copies = false;
    for (Row *row = call->rows; row < call->rows + call->asked->count; row++) {
        if (!shares_open_page(row->past)) continue;
        Page **open = &row->past->pages[row->past->length / PAGE];
        row->to_copy = *open, (*open)->references--;
        *open = pop_page(&call->pages);
        memcpy((*open)->ids, row->to_copy->ids, sizeof(*open)->ids);
        has_copies = true;
    }
    if (has_copies)
        team_run(call->work->team, call->asked->count * call->work->model->architecture.decoder_layers,
                 copy_task, call);
}

static void add_row(Call *call, int i) {
    const Rows *asked = call->asked;
    Workspace *work = call->work;
    Row *row = &call->rows[i];
    Past *past = row->past;
    for (int j = 0; j < row->fed_count; j++) {
        int position = past->length + j, step = call->choices->counts[i] + j;
        size_t at = (size_t)i * call->choices->width + step;
        ASSERT(step < call->steps);
        if (position / PAGE == past->page_count) append_page(past, &call->pages);
        ASSERT(past->pages[position / PAGE]->references == 1);  // Nobody else reads what this row writes.
        past->pages[position / PAGE]->ids[position % PAGE] = row->fed[j];
        work->choices[work->tokens + j] = (Choice){
            .candidates = min(asked->candidates[i], work->model->architecture.vocab_size),
            .is_scored = asked->scored[i],
            .renormalizes = asked->renormalizes,
            .edits = asked->edits,
            .sampling = asked->sampling,
            .row = i,
            .step = step,
            .ids = call->choices->ids + at,
            .scores = call->choices->scores + at,
        };
    }
    add_tokens(work, DECODING, row->fed, row->fed_count, past->length, past->pages);
    add_memory(work, row->fed_count, &row->input->memory);
}

static bool is_stop(const Rows *asked, int32_t id) {
    for (int i = 0; i < asked->stop_count; i++)
        if (asked->stops[i] == id) return true;
    return false;
}

// How many more tokens the row may write in this call.
static int tokens_left(const Call *call, int i) {
    int positions = longest_sequence(&call->work->model->architecture) - call->rows[i].past->length;
    return min(call->steps - call->choices->counts[i], positions);
}

// Keeps the row's tokens for as long as its guesses were right. Returns whether it can go on.
static bool accept(Call *call, int i) {
    Row *row = &call->rows[i];
    const int32_t *ids = call->choices->ids + (size_t)i * call->choices->width;
    const float *scores = call->choices->scores + (size_t)i * call->choices->width;
    int32_t *count = &call->choices->counts[i];
    int candidates = min(call->asked->candidates[i], call->work->model->architecture.vocab_size), kept = 0;
    bool has_ended;
    do {
        has_ended = candidates || isnan(scores[*count]) || is_stop(call->asked, ids[*count]);
        row->fed[0] = ids[(*count)++];
    } while (++kept < row->fed_count && !has_ended && row->fed[kept] == row->fed[0]);
    if (candidates && !isnan(*scores)) *count = candidates;
    cut_past(row->past, row->past->length + kept, &call->pages);
    return !has_ended && tokens_left(call, i) > 0;
}

static bool step(Call *call) {
    for (int i = 0; i < call->asked->count; i++) add_row(call, i);
    run_stack(call->work, DECODING);
    run_head(call->work);
    bool goes_on = true;
    for (int i = 0; i < call->asked->count; i++) goes_on &= accept(call, i);
    return goes_on;
}

// Makes the guesses for a further step, and takes its pages. False if there are none to be had.
static bool prepare_step(Call *call) {
    Model *model = call->work->model;
    int most_guesses =
        model->architecture.source_vocab_size ? 0 : DRAFTED_STEP_TOKENS / call->asked->count - 1;
    int64_t pages = 0;
    for (int i = 0; i < call->asked->count; i++) {
        Row *row = &call->rows[i];
        int most = min(most_guesses, tokens_left(call, i) - 1);
        row->fed_count = 1 + (most > 0 ? draft(row->input, row->past, row->fed[0], most, row->fed + 1) : 0);
        pages += parts_of(row->past->length + row->fed_count, PAGE) - row->past->page_count;
    }
    return_pages(&model->cache, call->pages);
    return take_pages(&model->cache, pages, &call->pages) == T5_OK && begin_pass(call->work, 0) == T5_OK;
}

Status t5_advance(Model *model, const Rows *asked, int32_t steps, const int32_t *interrupt,
                  const Choices *choices) {
    TRY(check_rows(model, asked, steps, choices));
    Row *rows = calloc(asked->count, sizeof *rows);
    if (!rows) return fail_for_memory();
    Call call = {enter(model), asked, choices, rows, steps, NULL};
    Status status = reserve(&call);
    if (status == T5_OK) {
        inherit(&call);
        unshare(&call);
        while (step(&call) && !(interrupt && __atomic_load_n(interrupt, __ATOMIC_RELAXED)) &&
               prepare_step(&call)) {
        }
    }
    for (int i = 0; i < asked->count; i++) {  // After a refusal, what was shared is given up again.
        cut_past(&rows[i].inherited, 0, &call.pages);
        free(rows[i].inherited.pages);
    }
    return_pages(&model->cache, call.pages);
    free(rows);
    leave(call.work);
    return status;
}
