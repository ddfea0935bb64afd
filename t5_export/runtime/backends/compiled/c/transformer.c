#include "transformer.h"

#include <math.h>
#include <string.h>

#include "adapters.h"

enum {
    SPAN_QUERIES = 96,  // Of one task: whole tiles of 6 queries, and of 32.
    RECRUITING_TOKENS = 48,
};

static const Stack *stack_for(const Workspace *work, PassKind kind) {
    return kind == ENCODING ? &work->model->weights.encoder : &work->model->weights.decoder;
}

// No two spans store into the same page, or the same tile of keys.
static int span_tokens(const StackSpec *spec) {
    return round_up(parts_of(SPAN_QUERIES, spec->num_heads / spec->kv_heads), TILE_KEYS);
}

static void add_spans(Spans *spans, Span whole, int most) {
    spans->is_split |= whole.count > most;
    for (int i = 0; i < whole.count; i += most) {
        Span *span = &spans->items[spans->count++];
        *span = whole;
        span->first += i, span->position += i, span->count = min(whole.count - i, most);
    }
}

Page *const *passing_pages(Workspace *work, int tokens) {
    int count = round_up(tokens, TILE_KEYS) / PAGE;
    work->passing_count += count;
    ASSERT(work->passing_count <= work->passing_capacity);
    return work->passing_pages + work->passing_count - count;
}

void add_tokens(Workspace *work, PassKind kind, const int32_t *ids, int count, int position,
                Page *const *pages) {
    ASSERT(count > 0 && work->tokens + count <= work->capacity);
    const StackSpec *spec = &stack_for(work, kind)->spec;
    Span whole = {work->tokens, count, position, .keys = {pages, position + count}};
    int globals = spec->global_block ? count / spec->global_block : 0;
    if (globals) {
        whole.further = (Pages){passing_pages(work, globals), globals};
        add_spans(&work->globals, (Span){work->global_tokens, globals, 0, whole.further}, span_tokens(spec));
        for (int i = 0, start = work->tokens; i < globals; i++, start += spec->global_block)
            work->summed[work->global_tokens++] =
                (Summed){start, i + 1 < globals ? start + spec->global_block : work->tokens + count};
    }
    add_spans(&work->own, whole, span_tokens(spec));
    for (int i = 0; i < count; i++, work->tokens++) {
        bool has_position = ids[i] != work->model->architecture.positionless_id;
        work->ids[work->tokens] = ids[i];
        work->positions[work->tokens] = has_position ? position : -1;
        position += has_position || kind != ENCODING;
    }
}

// An input's rows lie side by side, so they share one reading of its memory.
void add_memory(Workspace *work, PassKind kind, int count, const Past *memory) {
    Pages keys = {memory->pages, memory->length};
    use_adapter(work, count, memory->adapter);
    int first = work->tokens - count, most = span_tokens(&work->model->weights.decoder.spec);
    Span *last = work->memory.count ? &work->memory.items[work->memory.count - 1] : NULL;
    if (last && last->keys.pages == keys.pages && last->count + count <= most)
        last->count += count;
    else
        add_spans(&work->memory, (Span){first, count, 0, keys}, most);
    for (int i = work->own.count - 1; kind != ENCODING && i >= 0 && work->own.items[i].first >= first; i--)
        work->own.items[i].further = keys;
}

// One pass through one stack.
typedef struct {
    Workspace *work;
    const Stack *stack;
    PassKind kind;
} Pass;

static Activations residual(const Pass *pass) {
    return (Activations){pass->work->x, row_stride(pass->stack->spec.d_model)};
}

static Activations spare_rows(const Pass *pass) {
    return (Activations){pass->work->spare, residual(pass).stride};
}

static float *row_of(Activations rows, int token) { return rows.values + token * rows.stride; }

// A token's cosines, and then its sines.
static float *turns_of(const Pass *pass, int rotation, int token) {
    const Stack *stack = pass->stack;
    return pass->work->turns + ((size_t)token * stack->rotation_count + rotation) * stack->spec.d_kv;
}

static void find_turns(const Pass *pass, int token) {
    int half = pass->stack->spec.d_kv / 2;
    for (int rotation = 0; rotation < pass->stack->rotation_count; rotation++) {
        float *turns = turns_of(pass, rotation, token);
        for (int i = 0; i < half; i++) {
            float angle = pass->work->positions[token] * pass->stack->frequencies[rotation * half + i];
            turns[i] = cosf(angle), turns[half + i] = sinf(angle);
        }
    }
}

static void embed_token(const void *context, int token) {
    const Pass *pass = context;
    const Stack *stack = pass->stack;
    const Architecture *a = &pass->work->model->architecture;
    const FloatKernels *floats = pass->work->model->kernels->floats;
    const Table *table = &stack->table;
    int id = pass->work->ids[token], position = pass->work->positions[token], width = stack->spec.d_model;
    float *restrict x = row_of(residual(pass), token), scale = stack->spec.embedding_scale;
    if (table->levels) {
        const int8_t *levels = table->levels + (size_t)id * round_up(width, STRIP);
        for (int i = 0; i < width; i++) x[i] = levels[i] * table->scales[id];
    } else {
        read_column(&table->floats, id, x);
    }
    if (table->unbalance) floats->scale(x, table->unbalance, width, x);
    for (int i = 0; scale != 1 && i < width; i++) x[i] *= scale;
    if (id == a->own_vector_id) memcpy(x, own_copy(pass->work, token, stack->own_vector), width * sizeof *x);
    const float *positions = own_copy(pass->work, token, stack->positions);
    for (int i = 0; positions && position >= 0 && i < width; i++)
        x[i] += positions[(size_t)position * width + i];
    if (a->embedding_norm) normalize_token(pass->work, token, &stack->embedding_norm, x, x);
    find_turns(pass, token);
}

// A task is one span and one key-value head, with all the query heads that share it.
typedef struct {
    const Pass *pass;
    const Layer *layer;
    const Spans *spans;
    size_t layer_offset;   // In the pages of the spans' keys.
    Activations keys;      // To store, each with its values after it. Or NULL.
    const Norm *key_norm;  // Or NULL.
    bool attends;
} Attending;

static HeadCache head_cache(const Attending *job, Page *const *pages, size_t layer_offset, int head) {
    const Stack *stack = job->pass->stack;
    int size = head_size(&stack->spec);
    return (HeadCache){pages, layer_offset + head * head_bytes(size, stack->is_rounded), size,
                       stack->is_rounded};
}

static bool uses_tiles(const Pass *pass) {
    return pass->kind == ENCODING && pass->work->model->kernels->attend_in_tiles && pass->stack->is_rounded &&
           head_size(&pass->stack->spec) % TILE_KEYS == 0;
}

// Norms and turns a query or a key, if the layer does. It writes nothing outside that head.
static void prepare_head(const Pass *pass, int token, const Norm *norm, const float *turns,
                         float *restrict head) {
    int width = pass->stack->spec.d_kv, half = width / 2;
    float x[MAX_HEAD];
    if (norm && norm->weight)
        normalize_token(pass->work, token, norm, head, x);
    else if (turns)
        memcpy(x, head, width * sizeof *x);
    else
        return;
    if (!turns) memcpy(head, x, width * sizeof *x);
    for (int i = 0; turns && i < half; i++) {
        head[i] = x[i] * turns[i] - x[half + i] * turns[half + i];
        head[half + i] = x[half + i] * turns[i] + x[i] * turns[half + i];
    }
}

static void store_span(const Attending *job, const Span *span, int head) {
    const Pass *pass = job->pass;
    const StackSpec *spec = &pass->stack->spec;
    const Kernels *kernels = pass->work->model->kernels;
    int size = head_size(spec), group = spec->num_heads / spec->kv_heads;
    bool is_own = job->spans == &pass->work->own;
    for (int token = span->first; token < span->first + span->count; token++) {
        const float *turns =
            is_own && job->layer->spec.rotary_base ? turns_of(pass, job->layer->rotation, token) : NULL;
        float *keys = row_of(job->keys, token);
        prepare_head(pass, token, job->key_norm, turns, keys + head * size);
        for (int i = head * group; is_own && i < (head + 1) * group; i++)
            prepare_head(pass, token, &job->layer->query_norm, turns, keys - inner_size(spec) + i * size);
    }
    HeadCache cache = head_cache(job, span->keys.pages, job->layer_offset, head);
    const float *keys = row_of(job->keys, span->first) + head * size;
    (uses_tiles(pass) ? kernels->store_for_tiles : kernels->floats->store)(
        &cache, span->position, span->count, keys, keys + kv_size(spec), job->keys.stride);
}

static Activations attention_inputs(const Pass *pass) {
    return (Activations){pass->work->qkv, row_stride(qkv_size(&pass->stack->spec))};
}

static Activations attention_outputs(const Pass *pass) {
    return (Activations){pass->work->mixed, row_stride(inner_size(&pass->stack->spec))};
}

static void attend_span(const Attending *job, const Span *span, int head) {
    const Pass *pass = job->pass;
    const StackSpec *spec = &pass->stack->spec;
    const Layer *layer = job->layer;
    int group = spec->num_heads / spec->kv_heads, channel = head * group * head_size(spec);
    size_t bias_offset = head * group * bias_stride(spec->position_reach);
    Attention attention = {
        .keys = {{head_cache(job, span->keys.pages, job->layer_offset, head), span->keys.count, MAX_LENGTH,
                  MAX_LENGTH}},
        .queries = row_of(attention_inputs(pass), span->first) + channel,
        .query_stride = attention_inputs(pass).stride,
        .out = row_of(attention_outputs(pass), span->first) + channel,
        .out_stride = attention_outputs(pass).stride,
        .tokens = span->count,
        .heads = group,
        .position = span->position,
        .cap = layer->spec.cap,
        .reach = spec->position_reach,
    };
    Keys *own = &attention.keys[0], *further = &attention.keys[1];
    if (job->spans == &pass->work->own) {
        own->before = layer->spec.before, own->after = pass->kind == ENCODING ? layer->spec.after : 0;
        if (layer->position_bias)
            own->bias = own_copy(pass->work, span->first, layer->position_bias) + bias_offset;
        if (layer->spec.merged || spec->global_block)
            *further = (Keys){head_cache(job, span->further.pages, layer->cache_offset, head),
                              span->further.count,
                              MAX_LENGTH,
                              MAX_LENGTH,
                              spec->global_block,
                              spec->global_block
                                  ? own_copy(pass->work, span->first, layer->global_bias) + bias_offset
                                  : NULL};
    }
    const Span *next = span + (head + 1 == spec->kv_heads);
    if (!job->spans->is_split && next < job->spans->items + job->spans->count) {
        attention.next = head_cache(job, next->keys.pages, job->layer_offset, (head + 1) % spec->kv_heads);
        attention.next_keys = (Range){max(next->position - own->before, 0) / PAGE * PAGE, next->keys.count};
    }
    const Kernels *kernels = pass->work->model->kernels;
    (uses_tiles(pass) ? kernels->attend_in_tiles : kernels->floats->attend)(&attention);
}

// A long sequence goes head by head, so that a head's keys stay in the cache. Short ones go page by page.
static void attend_task(const void *context, int index, int thread) {
    const Attending *job = context;
    (void)thread;
    int spans = job->spans->count, heads = job->pass->stack->spec.kv_heads;
    bool is_by_head = job->attends && job->spans->is_split;
    const Span *span = &job->spans->items[is_by_head ? index % spans : index / heads];
    int head = is_by_head ? index / spans : index % heads;
    if (job->keys.values) store_span(job, span, head);
    if (job->attends) attend_span(job, span, head);
}

static void run_attention(Attending job) {
    team_run(job.pass->work->team, job.spans->count * job.pass->stack->spec.kv_heads, attend_task, &job);
}

typedef struct {
    const Pass *pass;
    const Norm *norm;
} Norming;

static void normalize_spare_row(const Norming *job, int token, const float *from) {
    normalize_token(job->pass->work, token, job->norm, from, row_of(spare_rows(job->pass), token));
}

static void add_normed_output(const void *context, int token) {
    const Norming *job = context;
    float *output = row_of(spare_rows(job->pass), token), *x = row_of(residual(job->pass), token);
    normalize_spare_row(job, token, output);
    for (int i = 0, width = job->norm->width; i < width; i++) x[i] += output[i];
}

static const Norm *norm_before(const Pass *pass, const Block *block) {
    return pass->work->model->architecture.norm_first ? &block->norm : NULL;
}

// A block's last product adds to the residual stream, unless a norm comes between them.
static bool adds_directly(const Pass *pass) { return !pass->work->model->architecture.output_norms; }

static Activations block_output(const Pass *pass) {
    return adds_directly(pass) ? residual(pass) : spare_rows(pass);
}

static void end_block(const Pass *pass, const Block *block) {
    Workspace *work = pass->work;
    if (!adds_directly(pass))
        for_each_row(work, work->tokens, add_normed_output, &(Norming){pass, &block->output_norm});
    if (!work->model->architecture.norm_first) normalize_rows(work, &block->norm, residual(pass));
}

static void copy_normed_input(const void *context, int token) {
    const Norming *job = context;
    normalize_spare_row(job, token, row_of(residual(job->pass), token));
}

static void make_global_token(const void *context, int number) {
    const Norming *job = context;
    const Workspace *work = job->pass->work;
    float *sum = row_of(spare_rows(job->pass), work->tokens + number);
    memset(sum, 0, job->norm->width * sizeof *sum);
    for (int token = work->summed[number].first; token < work->summed[number].end; token++) {
        const float *x = row_of(spare_rows(job->pass), token);
        for (int i = 0, width = job->norm->width; i < width; i++) sum[i] += x[i];
    }
    work->adapters[work->tokens + number] = work->adapters[work->summed[number].first];
    normalize_spare_row(job, work->tokens + number, sum);
}

// LongT5's global tokens go through the product as further rows, after those of the pass.
static void project_with_global_tokens(const Pass *pass, const Layer *layer, Activations keys) {
    Workspace *work = pass->work;
    for_each_row(work, work->tokens, copy_normed_input, &(Norming){pass, &layer->self_attention.norm});
    for_each_row(work, work->global_tokens, make_global_token, &(Norming){pass, &layer->global_norm});
    work->tokens += work->global_tokens;
    project(work, NULL, spare_rows(pass), &layer->self_attention.in, attention_inputs(pass), false);
    work->tokens -= work->global_tokens;
    run_attention((Attending){
        pass, layer, &work->globals, 0, {row_of(keys, work->tokens), keys.stride}, &layer->key_norm});
}

static void self_attention(const Pass *pass, const Layer *layer) {
    Workspace *work = pass->work;
    const Block *block = &layer->self_attention;
    Activations qkv = attention_inputs(pass),
                keys = {qkv.values + inner_size(&pass->stack->spec), qkv.stride};
    if (work->global_tokens)
        project_with_global_tokens(pass, layer, keys);
    else
        project(work, norm_before(pass, block), residual(pass), &block->in, qkv, false);
    Attending job = {pass, layer,           &work->own, pass->kind == DECODING ? layer->cache_offset : 0,
                     keys, &layer->key_norm};
    if (work->own.is_split) {  // A span needs what the sequence's other spans store.
        run_attention(job);
        job.keys.values = NULL;
    }
    job.attends = true;
    run_attention(job);
    project(work, NULL, attention_outputs(pass), &block->out, block_output(pass), adds_directly(pass));
    end_block(pass, block);
}

static void cross_attention(const Pass *pass, const Layer *layer) {
    Workspace *work = pass->work;
    const Block *block = &layer->cross_attention;
    project(work, norm_before(pass, block), residual(pass), &block->in, attention_inputs(pass), false);
    run_attention((Attending){pass, layer, &work->memory, layer->cache_offset, .attends = true});
    project(work, NULL, attention_outputs(pass), &block->out, block_output(pass), adds_directly(pass));
    end_block(pass, block);
}

void run_stack(Workspace *work, PassKind kind) {
    const Stack *stack = stack_for(work, kind);
    const Pass *pass = &(Pass){work, stack, kind};
    for_each_row(work, work->tokens, embed_token, pass);
    for (const Layer *layer = stack->layers; layer < stack->layers + stack->spec.depth; layer++) {
        if (layer == stack->layers || work->tokens > RECRUITING_TOKENS)
            team_recruit(work->team, product_nanoseconds(work, &stack->spec));
        self_attention(pass, layer);
        if (kind != ENCODING && !layer->spec.merged) cross_attention(pass, layer);
        const Block *block = &layer->feed_forward;
        feed_forward(work, norm_before(pass, block), residual(pass), block, block_output(pass),
                     adds_directly(pass));
        end_block(pass, block);
    }
    if (work->model->architecture.norm_first) normalize_rows(work, &stack->final_norm, residual(pass));
}

void project_memory(Workspace *work) {
    const Pass *pass = &(Pass){work, &work->model->weights.decoder, DECODING};
    Activations states = residual(&(Pass){work, &work->model->weights.encoder}),
                keys = attention_inputs(pass);
    for (const Layer *layer = pass->stack->layers; layer < pass->stack->layers + pass->stack->spec.depth;
         layer++) {
        project(work, NULL, states, &layer->memory, keys, false);
        run_attention(
            (Attending){pass, layer, &work->memory, layer->cache_offset, keys, &layer->memory_norm});
    }
}
