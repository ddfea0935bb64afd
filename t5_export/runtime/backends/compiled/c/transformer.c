#include "transformer.h"

#include <string.h>

#include "projection.h"

enum { SPAN_TOKENS = 48 };

static void add_spans(Spans *spans, Span whole, int causal) {
    spans->is_split |= whole.count > SPAN_TOKENS;
    for (int i = 0; i < whole.count; i += SPAN_TOKENS)
        spans->items[spans->count++] = (Span){whole.first + i, min(whole.count - i, SPAN_TOKENS),
                                              whole.position + i, whole.keys + causal * i, whole.pages};
}

void add_tokens(Workspace *work, PassKind kind, const int32_t *ids, int count, int position,
                Page *const *pages) {
    ASSERT(count > 0 && work->tokens + count <= work->capacity);
    bool is_causal = kind != ENCODING;
    add_spans(&work->own, (Span){work->tokens, count, position, is_causal ? position + 1 : count, pages},
              is_causal);
    for (int i = 0; i < count; i++, work->tokens++) {
        bool has_position = ids[i] != work->model->architecture.positionless_id;
        work->ids[work->tokens] = ids[i];
        work->positions[work->tokens] = has_position ? position : -1;
        position += has_position || is_causal;
    }
}

// An input's rows lie side by side, so they share one reading of its memory.
void add_memory(Workspace *work, int count, const Past *memory) {
    Span *last = work->memory.count ? &work->memory.items[work->memory.count - 1] : NULL;
    if (last && last->pages == memory->pages && last->count + count <= SPAN_TOKENS)
        last->count += count;
    else
        add_spans(&work->memory, (Span){work->tokens - count, count, 0, memory->length, memory->pages}, 0);
}

Page *const *passing_pages(Workspace *work, int tokens) {
    work->passing_count += parts_of(tokens, PAGE);
    ASSERT(work->passing_count <= work->capacity / PAGE);
    return work->passing_pages + work->passing_count - parts_of(tokens, PAGE);
}

typedef struct {
    const Workspace *work;
    const Stack *stack;
} Embedding;

static void embed_token(const void *context, int token) {
    const Workspace *work = ((const Embedding *)context)->work;
    const Stack *stack = ((const Embedding *)context)->stack;
    const Architecture *a = &work->model->architecture;
    const FloatKernels *floats = work->model->kernels->floats;
    const Table *table = &stack->table;
    int id = work->ids[token], position = work->positions[token], width = a->d_model;
    float *restrict x = work->x + token * row_stride(width);
    if (table->levels) {
        const int8_t *levels = table->levels + (size_t)id * round_up(width, STRIP);
        for (int i = 0; i < width; i++) x[i] = levels[i] * table->scales[id];
    } else {
        read_column(&table->floats, id, x);
    }
    if (table->unbalance) floats->scale(x, table->unbalance, width, x);
    for (int i = 0; a->embedding_scale != 1 && i < width; i++) x[i] *= a->embedding_scale;
    for (int i = 0; stack->positions && position >= 0 && i < width; i++)
        x[i] += stack->positions[(size_t)position * width + i];
    if (a->embedding_norm) floats->normalize(&stack->embedding_norm, x, width, x);
}

typedef struct {
    const Workspace *work;
    const Spans *spans;
    int layer;          // Of the pages.
    const float *keys;  // Of the pass's first token, with its values after them. NULL stores nothing.
    bool attends, is_causal;
    const float *position_bias;
} Attending;

static void attend_task(const void *context, int index, int thread) {
    const Attending *job = context;
    (void)thread;
    const Model *model = job->work->model;
    const Architecture *a = &model->architecture;
    const Span *span = &job->spans->items[index / a->num_heads];
    int head = index % a->num_heads, inner = inner_size(a), channel = head * a->head_size;
    bool is_half = model->cache.is_half;
    size_t stride = row_stride(3 * inner),
           offset = job->layer * model->cache.layer_bytes + head * head_bytes(a->head_size, is_half);
    HeadCache cache = {span->pages, offset, a->head_size, is_half};
    for (int i = 0; job->keys && i < span->count; i++) {
        const float *key = job->keys + (span->first + i) * stride + channel;
        model->kernels->floats->store(&cache, span->position + i, key, key + inner);
    }
    if (!job->attends) return;
    model->kernels->floats->attend(&(Attention){
        .cache = cache,
        .queries = job->work->qkv + span->first * stride + channel,
        .query_stride = stride,
        .out = job->work->mixed + span->first * row_stride(inner) + channel,
        .out_stride = row_stride(inner),
        .count = span->count,
        .keys = span->keys,
        .causal = job->is_causal,
        .position = span->position,
        .bias =
            job->position_bias ? job->position_bias + head * bias_stride(a) + PAGE + a->position_reach : NULL,
        .reach = a->position_reach,
    });
}

static void run_attention(Attending job) {
    team_run(job.work->team, job.spans->count * job.work->model->architecture.num_heads, attend_task, &job);
}

static Activations residual(const Workspace *work) {
    return (Activations){work->x, row_stride(work->model->architecture.d_model)};
}

static Activations attention_inputs(const Workspace *work) {
    return (Activations){work->qkv, row_stride(3 * inner_size(&work->model->architecture))};
}

static const Norm *norm_before(const Workspace *work, const Block *block) {
    return work->model->architecture.norm_first ? &block->norm : NULL;
}

static void end_block(Workspace *work, const Block *block) {
    if (!work->model->architecture.norm_first) normalize_rows(work, &block->norm, residual(work));
}

static void attention_block(Workspace *work, const Block *block, Attending job) {
    Activations mixed = {work->mixed, row_stride(inner_size(&work->model->architecture))};
    project(work, norm_before(work, block), residual(work), &block->in, attention_inputs(work), false);
    if (job.keys && job.spans->is_split) {  // A span needs what the sequence's other spans store.
        run_attention((Attending){work, job.spans, job.layer, job.keys, .attends = false});
        job.keys = NULL;
    }
    run_attention(job);
    project(work, NULL, mixed, &block->out, residual(work), true);
    end_block(work, block);
}

void run_stack(Workspace *work, PassKind kind) {
    const Model *model = work->model;
    const Stack *stack = kind == ENCODING ? &model->weights.encoder : &model->weights.decoder;
    const float *keys = work->qkv + inner_size(&model->architecture);
    for_each_row(work, work->tokens, embed_token, &(Embedding){work, stack});
    for (int number = 0; number < stack->depth; number++) {
        const Layer *layer = &stack->layers[number];
        if (!number || work->tokens > SPAN_TOKENS) team_recruit(work->team, product_nanoseconds(work));
        attention_block(work, &layer->self_attention,
                        (Attending){work, &work->own, kind == DECODING ? number : 0, keys, .attends = true,
                                    .is_causal = kind != ENCODING, .position_bias = layer->position_bias});
        if (kind != ENCODING)
            attention_block(work, &layer->cross_attention,
                            (Attending){work, &work->memory, number, .attends = true});
        feed_forward(work, norm_before(work, &layer->feed_forward), &layer->feed_forward, residual(work));
        end_block(work, &layer->feed_forward);
    }
    if (model->architecture.norm_first) normalize_rows(work, &stack->final_norm, residual(work));
}

void project_memory(Workspace *work) {
    const Stack *decoder = &work->model->weights.decoder;
    for (int number = 0; number < decoder->depth; number++) {
        project(work, NULL, residual(work), &decoder->layers[number].memory, attention_inputs(work), false);
        run_attention((Attending){work, &work->memory, number, work->qkv, .attends = false});
    }
}
