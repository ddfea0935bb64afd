// Decoder steps. t5_advance and t5_decode share one loop, and differ in what they make of a step's choices.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "beams.h"
#include "calls.h"
#include "checks.h"
#include "draft_model.h"
#include "drafts.h"
#include "head.h"
#include "transformer.h"

// With more tokens a step is bound by arithmetic, and guesses are no longer cheap.
enum { DRAFTED_STEP_TOKENS = LONGEST_DRAFT + 1 };
// Three of BART's summaries with 4 beams took 191 steps without guesses, 171 at 8, 165 at 12 and 161 at 16.
enum { DRAFTED_BEAM_TOKENS = 16 };

typedef struct {
    int number;  // Its place in the call's arrays.
    Input *input;
    Past *past;
    int parent, length;              // What its next step continues.
    Past inherited;                  // From another slot, until it takes the place of the row's own.
    const Page *to_copy;             // Into the page that the row writes next.
    int32_t fed[1 + LONGEST_DRAFT];  // Its next token, and the guesses after it.
    int fed_count;
    int known;      // How many of those guesses are sure to be right.
    int written;    // In this call.
    int32_t *ids;   // Where its next choice goes,
    float *scores;  // and that one's score.
} Row;

typedef struct {
    Workspace *work;
    const Rows *asked;
    int steps;
    const int32_t *interrupt;
    const Choices *choices;    // Where the answers go. t5_decode has only the beams' candidates there.
    const Searches *searches;  // NULL for t5_advance, like the next three.
    const Until *until;
    int32_t *outcomes;
    char *beam_scratch;
    Row *rows;  // Those that are still going.
    int count;
    Page *pages;                 // Taken from the cache, and in no past yet.
    bool has_draft, is_drafted;  // It has taken the draft model, and that made this step's guesses.
} Call;

static int candidates_of(const Call *call, int number) {
    return min(call->asked->candidates[number], call->work->model->architecture.vocab_size);
}

static const Past *parent_of(const Row *row) { return &row->input->slots[row->parent]; }

static Status find_rows(Call *call) {
    const Rows *asked = call->asked;
    const Searches *searches = call->searches;
    for (int i = 0; i < asked->count; i++) {
        Row *row = &call->rows[i];
        *row = (Row){i,
                     input_of(&call->work->model->cache, asked->handles[i]),
                     .parent = asked->parents[i],
                     .length = asked->lengths[i],
                     .fed = {asked->tokens[i]},
                     .fed_count = 1};
        TRY(reserve_slots(row->input, max(asked->slots[i], row->parent) + 1));
        if (searches && !asked->candidates[i]) {
            size_t at = (size_t)searches->line[i] * searches->width + row->length + 1;
            row->ids = searches->ids + at, row->scores = searches->log_probs + at;
        } else {
            size_t at = (size_t)i * call->choices->width;
            row->ids = call->choices->ids + at, row->scores = call->choices->scores + at;
        }
    }
    for (int i = 0; i < asked->count; i++) call->rows[i].past = &call->rows[i].input->slots[asked->slots[i]];
    return T5_OK;
}

// Everything of a step that can fail, so that a refusal leaves every past as it was.
static Status reserve(Call *call) {
    Cache *cache = &call->work->model->cache;
    for (Row *row = call->rows; row < call->rows + call->count; row++) {
        const Past *parent = parent_of(row);
        TRY(reserve_past(parent == row->past ? row->past : &row->inherited, row->length + row->fed_count));
        if (parent != row->past) share_past(&row->inherited, parent, row->length);
    }
    // Counted only now, since a row that stays in its slot must copy a page that another has just inherited.
    int64_t pages = 0;
    for (Row *row = call->rows; row < call->rows + call->count; row++) {
        const Past *past = row->inherited.pages ? &row->inherited : row->past;
        pages += parts_of(row->length + row->fed_count, PAGE) - parts_of(row->length, PAGE) +
                 (row->length % PAGE && past->pages[row->length / PAGE]->references > 1);
    }
    TRY(begin_pass(call->work, max(call->count, DRAFTED_BEAM_TOKENS)));
    return_pages(cache, call->pages);
    return take_pages(cache, pages, &call->pages);
}

// After a refusal, what was shared is given up again.
static void disinherit(Call *call) {
    for (Row *row = call->rows; row < call->rows + call->count; row++) {
        cut_past(&row->inherited, 0, &call->pages);
        free(row->inherited.pages);
        row->inherited = (Past){0};
    }
}

static void inherit(Call *call) {
    for (Row *row = call->rows; row < call->rows + call->count; row++) {
        cut_past(row->past, row->inherited.pages ? 0 : row->length, &call->pages);
        if (!row->inherited.pages) continue;
        free(row->past->pages);
        *row->past = row->inherited, row->inherited = (Past){0};
        row->parent = call->asked->slots[row->number];
    }
    for (int i = 0; i < call->count; i++) slide_past(&call->work->model->cache, call->rows[i].past);
}

static void copy_task(const void *context, int index, int thread) {
    const Call *call = context;
    (void)thread;
    const Model *model = call->work->model;
    int layers = model->architecture.decoder.depth;
    const Row *row = &call->rows[index / layers];
    if (row->to_copy)
        copy_layer(&model->cache, row->past->pages[row->past->length / PAGE], row->to_copy, index % layers,
                   row->past->length % PAGE);
}

// A row that is about to write into a shared page gets a copy.
static void unshare(Call *call) {
    bool has_copies = false;
    for (Row *row = call->rows; row < call->rows + call->count; row++) {
        row->to_copy = NULL;
        if (!shares_open_page(row->past)) continue;
        Page **open = &row->past->pages[row->past->length / PAGE];
        row->to_copy = *open, (*open)->references--;
        *open = pop_page(&call->pages);
        memcpy((*open)->ids, row->to_copy->ids, sizeof(*open)->ids);
        has_copies = true;
    }
    if (has_copies)
        team_run(call->work->team, call->count * call->work->model->architecture.decoder.depth, copy_task,
                 call);
}

static void add_row(Call *call, Row *row) {
    const Rows *asked = call->asked;
    Workspace *work = call->work;
    Past *past = row->past;
    for (int j = 0; j < row->fed_count; j++) {
        int position = past->length + j, at = j * max(candidates_of(call, row->number), 1);
        ASSERT(row->written + j < call->steps);
        if (position / PAGE == past->page_count) append_page(past, &call->pages);
        ASSERT(past->pages[position / PAGE]->references == 1);  // Nobody else reads what this row writes.
        past->pages[position / PAGE]->ids[position % PAGE] = row->fed[j];
        work->choices[work->tokens + j] = (Choice){
            .candidates = candidates_of(call, row->number),
            .is_scored = asked->scored[row->number],
            .renormalizes = asked->renormalizes,
            .edits = asked->edits,
            .sampling = asked->sampling,
            .row = row->number,
            .step = row->written + j,
            .ids = row->ids + at,
            .scores = row->scores + at,
            .searches = call->searches,
            .pages = past->pages,
            .length = position,
            .input = {row->input->ids, row->input->memory.length},
            .stops = {asked->stops, asked->stop_count},
        };
    }
    add_tokens(work, DECODING, row->fed, row->fed_count, past->length, past->pages);
    add_memory(work, DECODING, row->fed_count, &row->input->memory);
}

// How many more tokens the row may write in this call.
static int tokens_left(const Call *call, const Row *row) {
    int longest = longest_sequence(&call->work->model->architecture);
    if (call->searches)
        longest = min(longest, min(call->searches->limit[row->number], call->searches->width - 1));
    return min(call->steps - row->written, longest - row->length);
}

static void keep_fed(Call *call, Row *row, int count) {
    row->length += count, row->written += count;
    cut_past(row->past, row->length, &call->pages);
}

// Keeps a writing row's tokens for as long as its guesses were right.
static Outcome accept(Call *call, Row *row) {
    int kept = row->known;
    row->ids += kept, row->scores += kept, row->known = 0;
    Outcome outcome;
    do {
        outcome = isnan(*row->scores++) ? T5_FAILED : is_stop(call->asked, *row->ids) ? T5_ENDED : T5_GOING;
        row->fed[0] = *row->ids++;
    } while (++kept < row->fed_count && !outcome && row->fed[kept] == row->fed[0]);
    if (call->is_drafted) judge_draft(call->work->model->draft, row->fed_count - 1, kept - 1);
    keep_fed(call, row, kept);
    return outcome;
}

// For t5_advance. Returns whether every row can go on.
static bool report_choices(Call *call) {
    bool goes_on = true;
    for (Row *row = call->rows; row < call->rows + call->count; row++) {
        int candidates = candidates_of(call, row->number);
        if (candidates) keep_fed(call, row, 1);
        goes_on &= !candidates && accept(call, row) == T5_GOING && tokens_left(call, row) > 0;
        call->choices->counts[row->number] = candidates && !isnan(*row->scores) ? candidates : row->written;
    }
    return goes_on;
}

static Outcome follow_writer(Call *call, Row *row) {
    const Rows *asked = call->asked;
    Outcome outcome = accept(call, row);
    int i = row->number;
    asked->parents[i] = row->parent, asked->lengths[i] = row->length, asked->tokens[i] = row->fed[0];
    return !outcome && row->length >= call->searches->limit[i] ? T5_ENDED : outcome;
}

// Takes the search's steps for as long as each new beam's token is the guess that its parent was fed.
static Outcome follow_beams(Call *call, Row *first, int beams) {
    const Rows *asked = call->asked;
    int32_t *parents = asked->parents + first->number, *tokens = asked->tokens + first->number;
    int32_t holders[beams];  // The row that has each beam's past.
    for (int beam = 0; beam < beams; beam++) holders[beam] = beam;
    int width = candidates_of(call, first->number), kept = 0;
    Outcome outcome = T5_GOING;
    for (bool is_fed = true; is_fed && !outcome;) {
        outcome = advance_beams(&(BeamStep){asked, call->searches, first->number, first->ids + kept * width,
                                            first->scores + kept * width, holders, width,
                                            call->choices->width, call->beam_scratch});
        is_fed = ++kept < first->fed_count;
        for (int beam = 0; outcome != T5_FAILED && beam < beams; beam++) {
            parents[beam] = holders[parents[beam]];
            is_fed = is_fed && first[parents[beam]].fed[kept] == tokens[beam];
        }
        memcpy(holders, parents, sizeof holders);
    }
    for (int beam = 0; beam < beams; beam++) {
        keep_fed(call, &first[beam], kept);
        first[beam].parent = parents[beam], first[beam].fed[0] = tokens[beam];
    }
    return outcome;
}

// For t5_decode. Drops the rows that are over, and returns whether the others should go on.
static bool follow_searches(Call *call) {
    bool goes_on = true;
    int going = 0;
    for (int first = 0, beams; first < call->count; first += beams) {
        Row *row = &call->rows[first];
        beams = call->searches->beams[row->number];
        Outcome outcome = beams > 1 ? follow_beams(call, row, beams) : follow_writer(call, row);
        goes_on &= outcome ? outcome == T5_ENDED : tokens_left(call, row) > 0;
        for (int beam = 0; beam < beams; beam++)
            if (!(call->outcomes[row[beam].number] = outcome)) call->rows[going++] = row[beam];
    }
    call->count = going;
    return goes_on && going && call->asked->count - going < call->until->ended_rows;
}

// T5Gemma's encoder has a table of its own for the same ids. One of another size is for another vocabulary.
static int guess_from_input(const Call *call, Row *row, int most) {
    const Architecture *a = &call->work->model->architecture;
    if (a->source_vocab_size && a->source_vocab_size != a->vocab_size) return 0;
    return draft(row->input, parent_of(row), row->fed[0], most, row->fed + 1);
}

static void guess_for_writer(Call *call, Row *row) {
    // Forced tokens lie where the choices after a guess would go.
    if (call->searches && row->length < call->searches->forced[row->number]) return;
    int most = min(DRAFTED_STEP_TOKENS / call->count, tokens_left(call, row)) - 1;
    if (most < 1) return;
    int count = guess_from_input(call, row, most);
    if (call->has_draft && count <= 1) {  // A row that is copying has its guesses for free.
        Ids stops = {call->asked->stops, call->asked->stop_count};
        int drafted =
            ask_draft(call->work, row->input, parent_of(row), row->fed[0], stops, most, row->fed + 1);
        if ((call->is_drafted = drafted)) count = drafted;
    }
    row->fed_count = 1 + count;
}

// Every beam's guess must be right, so they go half as far ahead as a row that writes.
static void guess_for_beams(Call *call, Row *first, int beams) {
    int most = min(DRAFTED_BEAM_TOKENS / call->count, tokens_left(call, first)) - 1;
    for (Row *row = first; row < first + beams && most > 0; row++)
        most = min(most, guess_from_input(call, row, LONGEST_DRAFT) / 2);
    for (Row *row = first; row < first + beams && most > 0; row++) row->fed_count = 1 + most;
}

static void forget_guesses(Call *call) {
    call->is_drafted = false;
    for (int i = 0; i < call->count; i++) call->rows[i].fed_count = 1;
}

static void guess(Call *call) {
    forget_guesses(call);
    for (int first = 0, beams; first < call->count; first += beams) {
        Row *row = &call->rows[first];
        beams = call->searches ? call->searches->beams[row->number] : 1;
        beams > 1 ? guess_for_beams(call, row, beams) : guess_for_writer(call, row);
    }
}

// It has guesses too, since a stream's calls have few steps, and so have a large model's.
static Status reserve_first_step(Call *call) {
    bool guesses = call->searches || call->has_draft;
    for (Row *row = call->rows; row < call->rows + call->count; row++)
        guesses &= row->length == parent_of(row)->length;
    if (guesses) {
        guess(call);
        if (reserve(call) == T5_OK) return T5_OK;
        forget_guesses(call), disinherit(call);
    }
    return reserve(call);
}

// Only the first step's refusal is the call's.
static Status run_steps(Call *call) {
    int64_t began = nanoseconds();
    TRY(reserve_first_step(call));
    for (int done = 1;; done++) {
        inherit(call);
        unshare(call);
        for (int i = 0; i < call->count; i++) add_row(call, &call->rows[i]);
        run_stack(call->work, DECODING);
        run_head(call->work);
        if (!(call->searches ? follow_searches(call) : report_choices(call))) return T5_OK;
        if (call->interrupt && __atomic_load_n(call->interrupt, __ATOMIC_RELAXED)) return T5_OK;
        if (call->until && (nanoseconds() - began) * 1e-9 / done * (done + 1) > call->until->seconds)
            return T5_OK;
        guess(call);
        if (reserve(call) != T5_OK) return T5_OK;
    }
}

static Status run_call(Model *model, Call *call) {
    if (!(call->rows = calloc(call->count = call->asked->count, sizeof *call->rows)))
        return fail_for_memory();
    const Rows *asked = call->asked;
    bool is_greedy = !asked->candidates[0] && !(asked->sampling && asked->sampling->temperatures[0] > 0);
    call->work = enter(model);
    call->has_draft = call->count == 1 && is_greedy && take_draft(model->draft);
    Status status = find_rows(call);
    if (status == T5_OK) status = run_steps(call);
    if (call->has_draft) return_draft(model->draft);
    disinherit(call);
    return_pages(&model->cache, call->pages);
    free(call->rows);
    leave(call->work);
    return status;
}

Status write_after(Workspace *work, int32_t handle, int length, Ids known, Ids stops, int *count,
                   int32_t *written) {
    int32_t none = 0, token = *known.ids, ids[2 * DRAFTED_STEP_TOKENS], total;
    float scores[COUNT_OF(ids)];
    Rows asked = {.handles = &handle,
                  .slots = &none,
                  .parents = &none,
                  .lengths = &length,
                  .tokens = &token,
                  .candidates = &none,
                  .scored = &none,
                  .stops = stops.ids,
                  .stop_count = stops.count,
                  .count = 1};
    Row row;
    Call call = {work,         &asked,     known.count - 1 + *count,
                 .rows = &row, .count = 1, .choices = &(Choices){ids, scores, &total, COUNT_OF(ids)}};
    TRY(check_ids(known.ids, known.count, work->model->architecture.vocab_size));
    TRY(check_rows(work->model, &asked, call.steps, COUNT_OF(ids)));
    TRY(find_rows(&call));
    if (tokens_left(&call, &row) < known.count) return fail(T5_INVALID, "the draft has no more positions");
    memcpy(row.fed, known.ids, known.count * sizeof *row.fed);
    row.fed_count = known.count, row.known = known.count - 1;
    Status status = run_steps(&call);
    return_pages(&work->model->cache, call.pages);
    TRY(status);
    *count = total - (known.count - 1) - !!isnan(scores[total - 1]);
    memcpy(written, ids + known.count - 1, *count * sizeof *written);
    return T5_OK;
}

Status t5_advance(Model *model, const Rows *asked, int32_t steps, const int32_t *interrupt,
                  const Choices *choices) {
    TRY(check_rows(model, asked, steps, choices->width));
    if (steps > choices->width) return fail(T5_INVALID, "there is no room for the tokens of %d steps", steps);
    return run_call(model,
                    &(Call){.asked = asked, .steps = steps, .interrupt = interrupt, .choices = choices});
}

Status t5_decode(Model *model, const Rows *asked, const Searches *searches, const Until *until,
                 int32_t *outcomes) {
    int vocab_size = model->architecture.vocab_size, width = 1, beams = 1;
    TRY(check_rows(model, asked, until->steps, vocab_size));
    TRY(check_searches(asked, searches));
    for (int i = 0; i < asked->count; i++)
        width = max(width, min(asked->candidates[i], vocab_size)), beams = max(beams, searches->beams[i]);
    int stride = width * (1 + LONGEST_DRAFT / 2);
    size_t entries = (size_t)asked->count * stride;
    Choices candidates = {malloc(entries * sizeof(int32_t)), malloc(entries * sizeof(float)), NULL, stride};
    Call call = {NULL,
                 asked,
                 until->steps,
                 until->interrupt,
                 &candidates,
                 searches,
                 until,
                 outcomes,
                 malloc(beam_scratch_bytes(searches, beams, width))};
    Status status =
        candidates.ids && candidates.scores && call.beam_scratch ? run_call(model, &call) : fail_for_memory();
    free(candidates.ids), free(candidates.scores), free(call.beam_scratch);
    return status;
}
