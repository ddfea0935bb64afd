// The calls that take whole sequences: encoding and teacher forcing.
#include <string.h>

#include "adapters.h"
#include "calls.h"
#include "checks.h"
#include "draft_model.h"
#include "head.h"
#include "transformer.h"

// The sequences of one pass.
typedef struct {
    int first, end;
    int64_t start;  // Of their ids.
    int tokens, capacity;
} Batch;

static bool next_batch(const Sequences *sequences, Batch *batch) {
    *batch = (Batch){.first = batch->end, .end = batch->end, .start = batch->start + batch->tokens};
    for (; batch->end < sequences->count; batch->end++) {
        int length = sequences->lengths[batch->end];
        if (batch->tokens && batch->capacity + length > PASS_TOKENS) break;
        batch->tokens += length, batch->capacity += round_up(length, PAGE);
    }
    return batch->tokens;
}

static void copy_states(const Workspace *work, float *states) {
    const Model *model = work->model;
    int width = model->architecture.encoder.d_model;
    for (int token = 0; token < work->tokens; token++) {
        float *x = work->x + token * row_stride(width);
        if (model->weights.encoder.unbalance)
            model->kernels->floats->scale(x, model->weights.encoder.unbalance, width, x);
        memcpy(states + (size_t)token * width, x, width * sizeof *x);
    }
}

// Fills the inputs of `handles`, or else `states`.
static Status run_encoder(Workspace *work, const Sequences *inputs, const int32_t *handles, float *states) {
    for (Batch batch = {0}; next_batch(inputs, &batch);) {
        TRY(begin_pass(work, batch.capacity));
        for (int i = batch.first; i < batch.end; i++) {
            int length = inputs->lengths[i];
            add_tokens(work, ENCODING, inputs->ids + batch.start + work->tokens, length, 0,
                       passing_pages(work, length));
            int adapter = inputs->adapters ? inputs->adapters[i] : 0;
            use_adapter(work, length, adapter);
            if (!handles) continue;
            Past *memory = &input_of(&work->model->cache, handles[i])->memory;
            memory->adapter = adapter;
            add_memory(work, ENCODING, length, memory);
        }
        run_stack(work, ENCODING);
        if (handles)
            project_memory(work);
        else
            copy_states(work, states + batch.start * work->model->architecture.encoder.d_model);
    }
    return T5_OK;
}

Status t5_states(Model *model, const Sequences *inputs, float *states) {
    TRY(check_sequences(model, inputs, model->weights.encoder.table.tokens));
    Workspace *work = enter(model);
    Status status = run_encoder(work, inputs, NULL, states);
    leave(work);
    return status;
}

Status encode(Workspace *work, const Sequences *inputs, int32_t *handles) {
    Model *model = work->model;
    if (!model->architecture.decoder.depth) return fail(T5_INVALID, "this model has no decoder");
    TRY(check_sequences(model, inputs, model->weights.encoder.table.tokens));
    Status status = T5_OK;
    int made = 0;
    for (const int32_t *ids = inputs->ids; made < inputs->count; ids += inputs->lengths[made++])
        if ((status = new_input(&model->cache, ids, inputs->lengths[made], &handles[made])) != T5_OK) break;
    if (status == T5_OK) status = run_encoder(work, inputs, handles, NULL);
    for (int i = 0; status != T5_OK && i < made; i++) {
        free_input(&model->cache, handles[i]);
        handles[i] = T5_NO_HANDLE;
    }
    return status;
}

Status t5_encode(Model *model, const Sequences *inputs, int32_t *handles) {
    Workspace *work = enter(model);
    Status status = encode(work, inputs, handles);
    leave(work);
    return status;
}

Status t5_release(Model *model, const int32_t *handles, int32_t count) {
    TRY(check_handles(model, handles, count));
    for (int i = 0; i < count; i++) {
        forget_input(model->draft, input_of(&model->cache, handles[i]));
        free_input(&model->cache, handles[i]);
    }
    return T5_OK;
}

static Status run_forced(Workspace *work, const int32_t *handles, int32_t start, const Sequences *targets,
                         float *log_probs, int32_t *top_ids) {
    for (Batch batch = {0}; next_batch(targets, &batch);) {
        TRY(begin_pass(work, batch.capacity));
        for (int i = batch.first; i < batch.end; i++) {
            int length = targets->lengths[i];
            int32_t *fed = work->ids + work->tokens;
            fed[0] = start;
            memcpy(fed + 1, targets->ids + batch.start + work->tokens, (length - 1) * sizeof *fed);
            add_tokens(work, FORCING, fed, length, 0, passing_pages(work, length));
            add_memory(work, FORCING, length, &input_of(&work->model->cache, handles[i])->memory);
        }
        for (int64_t i = 0, at = batch.start; i < work->tokens; i++, at++)
            work->choices[i] = (Choice){.is_scored = true,
                                        .target = targets->ids + at,
                                        .ids = top_ids + at,
                                        .scores = log_probs + at};
        run_stack(work, FORCING);
        run_head(work);
    }
    return T5_OK;
}

Status t5_force(Model *model, const int32_t *handles, int32_t start, const Sequences *targets,
                float *log_probs, int32_t *top_ids) {
    TRY(check_handles(model, handles, targets->count));
    TRY(check_ids(&start, 1, model->architecture.vocab_size));
    TRY(check_sequences(model, targets, model->architecture.vocab_size));
    Workspace *work = enter(model);
    Status status = run_forced(work, handles, start, targets, log_probs, top_ids);
    leave(work);
    return status;
}
