#include "draft_model.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "calls.h"
#include "drafts.h"

// In steps of the large model.
static const float CHECKING_COST = 0.06;  // Of one more token in its step.
static const float MOST_CREDIT = 48;      // Enough for a few inputs on which the two disagree.
static const float ALLOWANCE = 0.02;      // For each step without it: all that a useless draft costs.
static const float TOKENS_ENCODED_IN_A_STEP = 12;  // T5-Base: 500 tokens in 130 ms, and a step in 3.2.

// A long input is dear to encode, and its output may be short. So the draft waits until the row has written
// this many tokens for each step that encoding takes beyond one. On T5-Base's summaries it gained nothing.
static const float PATIENCE = 8;

static const float MEMORY = 0.98;  // How much of the past agreement each guess keeps.

struct DraftModel {
    Model *model;
    atomic_bool is_taken;
    _Atomic(const Input *) followed;  // The large model's input, of which `handle` is the draft's own copy.
    int32_t handle;
    float step_cost, credit;
    float agreement;  // How likely a guess is right, if those before it were.
};

Status t5_take_draft(Model *model, Model *small) {
    if (model->draft || small->threads != model->threads || !small->architecture.decoder.depth)
        return fail(T5_INVALID, "this model cannot be the draft");
    if (!(model->draft = malloc(sizeof *model->draft))) return fail_for_memory();
    pool_free(small->pool), small->pool = NULL;
    t5_set_capacity(small, 2 * MAX_LENGTH + PAGE);
    // A lone row's step takes as long as reading the weights does.
    float step_cost = (float)small->weights.arena.size / model->weights.arena.size;
    *model->draft = (DraftModel){small, .handle = T5_NO_HANDLE, .step_cost = step_cost, .credit = MOST_CREDIT,
                                 .agreement = 0.8};
    return T5_OK;
}

void rest_draft(DraftModel *draft) {
    if (draft) free_spare_memory(draft->model);
}

void free_draft(DraftModel *draft) {
    if (draft) t5_close(draft->model);
    free(draft);
}

int64_t draft_bytes(const DraftModel *draft) {
    Sizes sizes = draft ? t5_sizes(draft->model) : (Sizes){0};
    return sizes.weights + sizes.workspaces;
}

bool take_draft(DraftModel *draft) { return draft && !atomic_exchange(&draft->is_taken, true); }

void return_draft(DraftModel *draft) { draft->is_taken = false; }

void forget_input(DraftModel *draft, const Input *input) {
    if (draft) atomic_compare_exchange_strong(&draft->followed, &input, NULL);
}

// How many guesses give the most tokens for their cost.
static int best_count(const DraftModel *draft, int most) {
    int best = 1;
    float tokens = 1, all_right = 1, best_rate = 0;
    for (int count = 1; count <= most; count++) {
        tokens += all_right *= draft->agreement;
        float rate = tokens / (1 + count * (draft->step_cost + CHECKING_COST));
        if (rate > best_rate) best = count, best_rate = rate;
    }
    return best;
}

static float encoding_cost(const DraftModel *draft, const Input *input) {
    return draft->step_cost * input->memory.length / TOKENS_ENCODED_IN_A_STEP;
}

static Status follow(DraftModel *draft, Workspace *work, const Input *input) {
    if (draft->followed == input) return T5_OK;
    if (draft->handle != T5_NO_HANDLE) free_input(&draft->model->cache, draft->handle);
    draft->followed = NULL;
    draft->handle = T5_NO_HANDLE;
    int32_t length = input->memory.length;
    TRY(encode(work, &(Sequences){input->ids, &length, length, 1}, &draft->handle));
    draft->followed = input;
    draft->credit -= encoding_cost(draft, input);
    return T5_OK;
}

// The first tokens that the draft's own past shares with the row's.
static int shared_tokens(const DraftModel *draft, const Past *past) {
    const Input *own = input_of(&draft->model->cache, draft->handle);
    int shared = 0, most = own->slot_count ? min(own->slots->length, past->length) : 0;
    while (shared < most && id_at(own->slots, shared) == id_at(past, shared)) shared++;
    return shared;
}

// Feeds it what the row has written since, and lets it write on.
static Status write_guesses(DraftModel *draft, Workspace *work, const Past *past, int32_t token, Ids stops,
                            int *count, int32_t *guesses) {
    int32_t known[1 + LONGEST_DRAFT];
    for (int length = shared_tokens(draft, past), given; length <= past->length; length += given) {
        given = min(past->length + 1 - length, COUNT_OF(known));
        for (int i = 0; i < given; i++)
            known[i] = length + i < past->length ? id_at(past, length + i) : token;
        int one = 1, *written = length + given > past->length ? count : &one;
        TRY(write_after(work, draft->handle, length, (Ids){known, given}, stops, written, guesses));
        draft->credit -= draft->step_cost * *written;
    }
    return T5_OK;
}

int ask_draft(const Workspace *large, const Input *input, const Past *past, int32_t token, Ids stops,
              int most, int32_t *guesses) {
    DraftModel *draft = large->model->draft;
    if (past->length < PATIENCE * (encoding_cost(draft, input) - 1)) return 0;
    // Starting on a row is worth its cost only if some guesses can follow.
    if (draft->credit < (draft->followed == input ? 0 : MOST_CREDIT / 8))
        return draft->credit += ALLOWANCE, 0;
    int32_t own[LONGEST_DRAFT];
    int count = best_count(draft, most), usable = 0;
    Workspace *work = join(draft->model, large->team);
    Status status = follow(draft, work, input);
    if (status == T5_OK) status = write_guesses(draft, work, past, token, stops, &count, own);
    // It may have fewer ids or positions than the large model.
    if (status != T5_OK) {
        draft->followed = NULL;
        draft->credit = 0;
    }
    part(work);
    for (; status == T5_OK && usable < count && own[usable] < large->model->architecture.vocab_size; usable++)
        guesses[usable] = own[usable];
    large->model->tally.guesses += usable;
    return usable;
}

void judge_draft(DraftModel *draft, int guessed, int right) {
    draft->credit += right - guessed * CHECKING_COST;
    if (draft->credit > MOST_CREDIT) draft->credit = MOST_CREDIT;
    for (int i = 0; i < min(right + 1, guessed); i++)
        draft->agreement = MEMORY * draft->agreement + (1 - MEMORY) * (i < right);
}
