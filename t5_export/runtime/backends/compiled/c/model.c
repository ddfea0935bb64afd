#include "model.h"

#include <stdlib.h>

#include "choose.h"
#include "draft_model.h"

enum {
    MOST_THREADS = 1024,
    LEAST_CAPACITY = 2 * HEAD_ROWS,
    NARROWEST_ROUNDED = 128,
    KEPT_WORKSPACE_BYTES = 128 << 20
};

static void empty(Workspace *work) {
    work->capacity = 0;
    arena_free(&work->arena);
}

// Its pages are never touched, so this takes no memory.
static Status measure_workspace(Model *model) {
    Workspace work = {.model = model};
    TRY(begin_pass(&work, PASS_TOKENS));
    model->workspace_bytes = work.arena.size;
    empty(&work);
    return T5_OK;
}

static size_t layer_bytes(const Stack *stack) {
    return stack->spec.kv_heads * head_bytes(head_size(&stack->spec), stack->is_rounded);
}

// The layers that have a window come last in a page, so that they can be freed together.
static void lay_out_pages(Model *model) {
    Stack *encoder = &model->weights.encoder, *decoder = &model->weights.decoder;
    // A quantized model is inexact anyway, and levels halve what its attention reads and multiplies. A narrow
    // one has little of that to do.
    encoder->is_rounded = decoder->is_rounded =
        model->weights.is_quantized && inner_size(&encoder->spec) >= NARROWEST_ROUNDED;
    Cache *cache = &model->cache;
    *cache = (Cache){.heads = decoder->spec.kv_heads,
                     .head_size = head_size(&decoder->spec),
                     .is_rounded = decoder->is_rounded,
                     .page_bytes = sizeof(Page)};
    for (int has_window = 0; has_window < 2; has_window++)
        for (int number = 0; number < decoder->spec.depth; number++) {
            Layer *layer = &decoder->layers[number];
            if ((layer->spec.before < longest_sequence(&model->architecture)) != has_window) continue;
            layer->cache_offset = cache->page_bytes - sizeof(Page);
            cache->page_bytes += layer_bytes(decoder);
            if (has_window)
                cache->windowed_bytes += layer_bytes(decoder),
                    cache->window = max(cache->window, layer->spec.before);
        }
}

static Status load(Model *model, const Tensor *tensors, int tensor_count) {
    const Architecture *a = &model->architecture;
    model->pool = pool_new(model->threads);
    model->workspaces = calloc(model->threads, sizeof *model->workspaces);
    if (!model->pool || !model->workspaces) return fail_for_memory();
    Team *team = team_enter(model->pool);
    Status status = load_weights(&model->weights, a, tensors, tensor_count, model->kernels, team);
    team_leave(team);
    TRY(status);
    lay_out_pages(model);
    model->scratch_bytes = scratch_bytes_for(a->vocab_size);
    model->scratch = malloc(2 * model->threads * model->scratch_bytes);
    return model->scratch ? measure_workspace(model) : fail_for_memory();
}

Status t5_open(const Architecture *architecture, const Tensor *tensors, int32_t tensor_count, const char *cap,
               int32_t threads, Model **opened) {
    Note note;
    const Kernels *kernels = choose_kernels(cap, &note);
    if (!kernels) return fail(T5_INVALID, "there is no instruction set %.40s", cap);
    if (threads < 1) return fail(T5_INVALID, "threads must be at least 1");
    Model *model = calloc(1, sizeof *model);
    if (!model) return fail_for_memory();
    model->architecture = *architecture, model->kernels = kernels, model->note = note;
    if (!architecture->decoder.depth) model->architecture.decoder = (StackSpec){0};
    model->threads = min(threads, MOST_THREADS);
    Status status = load(model, tensors, tensor_count);
    bool wants_tiles = model->weights.suits_tiles || model->weights.head.fine.matrix.panels;
    if (status == T5_OK) model->kernels = with_tiles(kernels, cap, wants_tiles, &model->note);
    if (status != T5_OK) t5_close(model);
    *opened = status == T5_OK ? model : NULL;
    return status;
}

void t5_close(Model *model) {
    pool_free(model->pool);
    free_draft(model->draft);
    for (int i = 0; model->workspaces && i < model->threads; i++) arena_free(&model->workspaces[i].arena);
    free_cache(&model->cache);
    arena_free(&model->weights.arena), arena_free(&model->weights.adapters);
    free(model->workspaces), free(model->scratch), free(model);
}

const char *t5_instruction_set(const Model *model) { return model->kernels->name; }

const char *t5_instruction_set_note(const Model *model) { return model->note.text; }

Sizes t5_sizes(const Model *model) {
    return (Sizes){
        .weights = model->weights.arena.size + model->weights.adapters.size + draft_bytes(model->draft),
        .workspaces = model->threads * (model->workspace_bytes + 2 * model->scratch_bytes),
        .token = (model->cache.page_bytes + PAGE - 1) / PAGE};
}

void free_spare_memory(Model *model) {
    free_spare_pages(&model->cache);
    for (int i = 0; i < model->threads; i++) empty(&model->workspaces[i]);
    rest_draft(model->draft);
}

Status t5_set_capacity(Model *model, int64_t tokens) {
    lock_shared();
    model->cache.most_pages = tokens / PAGE;
    unlock_shared();
    if (!tokens) free_spare_memory(model);
    return T5_OK;
}

Status t5_share_threads(Model *model) {
    model->pool = pool_shared(model->pool);
    return T5_OK;
}

Workspace *join(Model *model, Team *team) {
    Workspace *work = &model->workspaces[team_number(team)];
    work->model = model, work->team = team;
    if (model->kernels->save_tiles) model->kernels->save_tiles(&work->callers_tiles);
    return work;
}

void part(Workspace *work) {
    if (work->model->kernels->restore_tiles) work->model->kernels->restore_tiles(&work->callers_tiles);
    if (work->arena.size > KEPT_WORKSPACE_BYTES) empty(work);
}

Workspace *enter(Model *model) { return join(model, team_enter(model->pool)); }

void leave(Workspace *work) {
    part(work);
    team_leave(work->team);
}

static float *take_rows(Workspace *work, size_t rows, size_t stride) {
    return arena_take(&work->arena, rows * stride * sizeof(float));
}

#define OF_EITHER_STACK(size) max(size(&a->encoder), size(&a->decoder))

static int model_width(const StackSpec *spec) { return spec->d_model; }
static int hidden_width(const StackSpec *spec) { return spec->d_ff; }

static Status reserve_tokens(Workspace *work, int capacity) {
    const Architecture *a = &work->model->architecture;
    const Stack *encoder = &work->model->weights.encoder, *decoder = &work->model->weights.decoder;
    Arena *arena = &work->arena;
    int width = OF_EITHER_STACK(model_width), inner = OF_EITHER_STACK(inner_size),
        d_ff = OF_EITHER_STACK(hidden_width);
    int globals = a->encoder.global_block ? capacity / a->encoder.global_block : 0,
        block = min(capacity + globals, ROWS_AT_ONCE);
    // A sequence takes whole pairs of pages, and so do its global tokens. Most are never touched.
    int pages = (globals ? 4 : 2) * capacity / PAGE;
    size_t strips = parts_of(a->vocab_size, STRIP),
           page_bytes = sizeof(Page) + max(layer_bytes(encoder), layer_bytes(decoder));
    empty(work);
    work->ids = arena_take(arena, capacity * sizeof(int32_t));
    work->positions = arena_take(arena, capacity * sizeof(int32_t));
    work->adapters = arena_take(arena, (capacity + globals) * sizeof(int32_t));
    work->own.items = arena_take(arena, capacity * sizeof(Span));
    work->memory.items = arena_take(arena, capacity * sizeof(Span));
    work->globals.items = arena_take(arena, globals * sizeof(Span));
    work->summed = arena_take(arena, globals * sizeof(Summed));
    work->choices = arena_take(arena, capacity * sizeof(Choice));
    work->passing_pages = arena_take(arena, pages * sizeof(Page *));
    work->x = take_rows(work, capacity, row_stride(width));
    work->spare = take_rows(work, globals || a->output_norms ? capacity + globals : 0, row_stride(width));
    work->qkv = take_rows(work, capacity + globals, row_stride(OF_EITHER_STACK(qkv_size)));
    work->mixed = take_rows(work, capacity, row_stride(inner));
    work->turns =
        take_rows(work, capacity,
                  max(encoder->rotation_count * a->encoder.d_kv, decoder->rotation_count * a->decoder.d_kv));
    work->normed = take_rows(work, block, row_stride(max(width, inner)));
    work->hidden = take_rows(work, block, row_stride(d_ff * (a->gated ? 2 : 1)));
    work->carried = take_rows(work, block, row_stride(width));
    work->operand = new_operand(arena, block, max(max(width, inner), d_ff));
    char *passing = arena_take(arena, pages * page_bytes);
    work->peaks = take_rows(work, HEAD_ROWS, strips);
    work->sums = take_rows(work, HEAD_ROWS, strips);
    work->estimated = arena_take(arena, HEAD_ROWS * strips * sizeof(uint64_t));
    work->scores = take_rows(work, HEAD_ROWS, row_stride(a->vocab_size));
    work->added =
        take_rows(work, work->model->weights.head.updates ? HEAD_ROWS : 0, row_stride(a->vocab_size));
    work->unsummed = take_rows(work, work->model->weights.adapters.size ? block : 0, row_stride(width));
    if (arena->has_failed) return empty(work), fail_for_memory();
    for (int i = 0; i < pages; i++) work->passing_pages[i] = (Page *)(passing + i * page_bytes);
    work->capacity = capacity, work->passing_capacity = pages;
    return T5_OK;
}

Status begin_pass(Workspace *work, int tokens) {
    if (tokens > work->capacity) TRY(reserve_tokens(work, round_up(tokens + tokens / 4, LEAST_CAPACITY)));
    work->tokens = work->global_tokens = work->passing_count = 0;
    work->own.count = work->memory.count = work->globals.count = 0;
    work->own.is_split = work->memory.is_split = false;
    return T5_OK;
}
