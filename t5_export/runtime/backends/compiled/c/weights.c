#include "weights.h"

#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "adapters.h"
#include "estimates.h"

// After the first failure every function here does nothing, so that the callers read as a plain list.
typedef struct {
    const Architecture *a;
    const Tensor *tensors;
    int tensor_count;
    Weights *weights;
    const Kernels *kernels;
    Team *team;
    Status status;
} Loader;

typedef struct {
    char text[96];
} Name;

__attribute__((format(printf, 1, 2))) static Name name_of(const char *format, ...) {
    Name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    return name;
}

static bool is_sound(Loader *loader) {
    if (loader->status == T5_OK && loader->weights->arena.has_failed) loader->status = fail_for_memory();
    return loader->status == T5_OK;
}

static const Tensor *find(const Loader *loader, Name owner, const char *suffix) {
    Name name = name_of("%s%s", owner.text, suffix);
    for (int i = 0; i < loader->tensor_count; i++)
        if (!strcmp(loader->tensors[i].name, name.text)) return &loader->tensors[i];
    return NULL;
}

static const void *values_of(Loader *loader, Name owner, const char *suffix, ElementType type, int64_t rows,
                             int64_t columns) {
    const Tensor *tensor = find(loader, owner, suffix);
    if (!is_sound(loader)) return NULL;
    if (tensor && tensor->type == (int)type && tensor->rows == rows && tensor->columns == columns)
        return tensor->values;
    loader->status =
        fail(T5_INVALID, "the tensor %s%s is missing, or does not fit the architecture", owner.text, suffix);
    return NULL;
}

static Adapted adapted(const Loader *loader, Name owner, const char *suffix) {
    Name name = name_of("%s%s", owner.text, suffix);
    return (Adapted){find(loader, name, ".owners"), find(loader, name, ".adapted")};
}

// Loads the adapters' copies of a small tensor, which is returned.
static float *with_copies(Loader *loader, Name owner, const char *suffix, float *base, size_t floats,
                          LayOut *lay_out) {
    if (!is_sound(loader)) return NULL;
    loader->status = load_copies(loader->weights, adapted(loader, owner, suffix), find(loader, owner, suffix),
                                 base, floats, lay_out);
    return base;
}

// Zeros pad it to whole strips.
static float *load_vector(Loader *loader, Name owner, const char *suffix, int size) {
    const float *values = values_of(loader, owner, suffix, T5_FLOAT32, size, 1);
    float *copy = values ? arena_zeros(&loader->weights->arena, round_up(size, STRIP) * sizeof *copy) : NULL;
    if (is_sound(loader)) memcpy(copy, values, size * sizeof *copy);
    return with_copies(loader, owner, suffix, copy, round_up(size, STRIP), NULL);
}

static float *load_optional(Loader *loader, Name owner, const char *suffix, int size) {
    return find(loader, owner, suffix) ? load_vector(loader, owner, suffix, size) : NULL;
}

static Norm load_norm(Loader *loader, Name name, int width) {
    const Architecture *a = loader->a;
    float *weight = load_vector(loader, name, "", width);
    return (Norm){weight, a->subtracts_mean ? load_vector(loader, name, ".bias", width) : NULL,
                  a->norm_epsilon, width};
}

static Norm load_head_norm(Loader *loader, Name block, const char *suffix, const StackSpec *spec) {
    return (Norm){load_vector(loader, block, suffix, head_size(spec)), NULL, loader->a->norm_epsilon,
                  spec->d_kv};
}

typedef struct {
    const Kernels *kernels;
    const Matrix *matrix;
    const Stored *stored;
    atomic_bool *may_saturate;
} Packing;

static void pack_task(const void *context, int strip, int thread) {
    const Packing *packing = context;
    (void)thread;
    if (pack_strip(packing->matrix, packing->stored, strip)) *packing->may_saturate = true;
    if (packing->matrix->group_sums) packing->kernels->measure_strip(packing->matrix, strip);
}

static Matrix packed(Loader *loader, Precision precision, Stored stored, int rows, int columns) {
    if (!is_sound(loader)) return (Matrix){0};
    Matrix matrix = new_matrix(&loader->weights->arena, loader->kernels, precision, rows, columns, &stored);
    atomic_bool may_saturate = false;
    if (is_sound(loader))
        team_run(loader->team, strips_of(&matrix), pack_task,
                 &(Packing){loader->kernels, &matrix, &stored, &may_saturate});
    matrix.may_saturate = may_saturate;
    loader->weights->is_quantized |= precision >= INT8;
    return matrix;
}

static Matrix load_matrix(Loader *loader, Name name, int rows, int columns) {
    Precision precision = find(loader, name, ".int4") ? INT4 : find(loader, name, ".int8") ? INT8 : FLOAT32;
    int64_t blocks = precision == INT4 ? parts_of(rows, BLOCK) : 1;
    Stored stored = {0};
    if (precision == INT4)
        stored.values = values_of(loader, name, ".int4", T5_UINT8, columns, blocks * BLOCK / 2);
    if (precision == INT8) stored.values = values_of(loader, name, ".int8", T5_INT8, rows, columns);
    if (precision != FLOAT32)
        stored.scales = values_of(loader, name, ".scales", T5_FLOAT32, columns * blocks, 1);
    else if ((stored.values = values_of(loader, name, "", T5_FLOAT32, rows, columns)))
        precision = float_precision(stored.values, rows, columns);
    loader->weights->suits_tiles |= precision != FLOAT32;
    stored.meets_zeros =
        leaves_zeros(loader->a) && strstr(name.text, ".wo") && !find(loader, name, ".balance");
    Matrix matrix = packed(loader, precision, stored, rows, columns);
    if (loader->a->biases) matrix.bias = load_vector(loader, name, ".bias", columns);
    matrix.balance = load_optional(loader, name, ".balance", rows);
    if (is_sound(loader))
        loader->status = load_updates(loader->weights, adapted(loader, name, ""),
                                      (Adaptable){rows, columns, 1, precision >= INT8}, &matrix.updates);
    return matrix;
}

static Table load_table(Loader *loader, Name name, int tokens, int width) {
    Table table = {.tokens = tokens, .unbalance = load_optional(loader, name, ".unbalance", width)};
    if (!find(loader, name, ".int8")) {
        const float *values = values_of(loader, name, "", T5_FLOAT32, tokens, width);
        Precision precision = values ? float_precision(values, width, tokens) : FLOAT32;
        table.floats = packed(loader, precision, (Stored){values, .is_transposed = true}, width, tokens);
        return table;
    }
    const int8_t *levels = values_of(loader, name, ".int8", T5_INT8, tokens, width);
    size_t padded = round_up(width, STRIP);
    table.scales = load_vector(loader, name, ".scales", tokens);
    if (is_sound(loader)) table.levels = arena_take(&loader->weights->arena, tokens * padded);
    for (int token = 0; token < tokens && is_sound(loader); token++) {
        memcpy(table.levels + token * padded, levels + (size_t)token * width, width);
        memset(table.levels + token * padded + width, 0, padded - width);
        table.scales[token] *= 127;
    }
    return table;
}

// By head, and with the outermost entries repeated, so that a vector can be read at any offset.
static void spread_bias(const float *values, int entries, int heads, float *bias) {
    size_t stride = bias_stride(entries / 2);
    for (int head = 0; head < heads; head++)
        for (int i = 0; i < (int)stride; i++)
            bias[head * stride + i] = values[(size_t)min(max(i - PAGE, 0), entries - 1) * heads + head];
}

static float *load_position_bias(Loader *loader, Name block, const char *suffix, const StackSpec *spec) {
    int entries = 2 * spec->position_reach + 1, heads = spec->num_heads;
    size_t floats = heads * bias_stride(spec->position_reach);
    const float *values = values_of(loader, block, suffix, T5_FLOAT32, entries, heads);
    float *bias = values ? arena_take(&loader->weights->arena, floats * sizeof *bias) : NULL;
    if (is_sound(loader)) spread_bias(values, entries, heads, bias);
    return with_copies(loader, block, suffix, bias, floats, spread_bias);
}

static Block load_block(Loader *loader, Name name, int width, const char *in, int in_columns, const char *out,
                        int out_rows) {
    Block block = {.norm = load_norm(loader, name_of("%s.norm", name.text), width)};
    block.in = load_matrix(loader, name_of("%s.%s", name.text, in), width, in_columns);
    block.out = load_matrix(loader, name_of("%s.%s", name.text, out), out_rows, width);
    if (loader->a->output_norms)
        block.output_norm = load_norm(loader, name_of("%s.output_norm", name.text), width);
    return block;
}

// Layers that turn alike share their sines and cosines. The rounding is that of `Rotary.frequencies`.
static int rotation_for(Stack *stack, const Layer *layer) {
    const AttentionSpec *own = &layer->spec;
    for (const Layer *other = stack->layers; other < layer; other++)
        if (other->spec.rotary_base == own->rotary_base && other->spec.rotary_factor == own->rotary_factor)
            return other->rotation;
    for (int i = 0, half = stack->spec.d_kv / 2; i < half; i++)
        stack->frequencies[stack->rotation_count * half + i] =
            1 / (float)pow(own->rotary_base, (float)(2 * i) / stack->spec.d_kv) / own->rotary_factor;
    return stack->rotation_count++;
}

// Matrices lie in the order of their use, so that reading past the end of one fetches the start of the next.
static void load_layer(Loader *loader, Stack *stack, const char *stack_name, int number) {
    const StackSpec *spec = &stack->spec;
    Layer *layer = &stack->layers[number];
    Name name = name_of("%s.%d", stack_name, number), own = name_of("%s.self_attention", name.text);
    int width = spec->d_model, inner = inner_size(spec);
    layer->spec = spec->layers[number];
    if (layer->spec.rotary_base) layer->rotation = rotation_for(stack, layer);
    if (number && !spec->position_bias_per_layer) {
        layer->position_bias = stack->layers->position_bias, layer->global_bias = stack->layers->global_bias;
    } else if (spec->has_buckets) {
        layer->position_bias = load_position_bias(loader, own, ".position_bias", spec);
        if (spec->global_block) layer->global_bias = load_position_bias(loader, own, ".global_bias", spec);
    }
    if (spec->global_block)
        layer->global_norm = load_norm(loader, name_of("%s.global_norm", own.text), width);
    if (layer->spec.head_norms) {
        layer->query_norm = load_head_norm(loader, own, ".q_norm", spec);
        layer->key_norm = load_head_norm(loader, own, ".k_norm", spec);
        if (layer->spec.merged)
            layer->memory_norm = load_head_norm(loader, name, ".cross_attention.k_norm", spec);
    }
    layer->self_attention = load_block(loader, own, width, "qkv", qkv_size(spec), "o", inner);
    if (stack == &loader->weights->decoder && !layer->spec.merged)
        layer->cross_attention =
            load_block(loader, name_of("%s.cross_attention", name.text), width, "q", inner, "o", inner);
    layer->feed_forward = load_block(loader, name_of("%s.feed_forward", name.text), width, "wi",
                                     spec->d_ff * (loader->a->gated ? 2 : 1), "wo", spec->d_ff);
}

static void load_stack(Loader *loader, Stack *stack, const char *name, const StackSpec *spec) {
    const Architecture *a = loader->a;
    Arena *arena = &loader->weights->arena;
    int width = spec->d_model;
    stack->spec = *spec;
    if (spec->position_table) {
        size_t bytes = (size_t)a->max_positions * width * sizeof(float);
        const float *values =
            values_of(loader, name_of("%s.positions", name), "", T5_FLOAT32, a->max_positions, width);
        if (values && (stack->positions = arena_take(arena, bytes))) memcpy(stack->positions, values, bytes);
        with_copies(loader, name_of("%s", name), ".positions", stack->positions, bytes / sizeof(float), NULL);
    }
    if (a->own_vector_id >= 0)
        stack->own_vector = load_vector(loader, name_of("%s", name), ".own_vector", width);
    if (a->embedding_norm)
        stack->embedding_norm = load_norm(loader, name_of("%s.embedding_norm", name), width);
    if (a->norm_first) stack->final_norm = load_norm(loader, name_of("%s.final_norm", name), width);
    stack->unbalance = load_optional(loader, name_of("%s.final_norm", name), ".unbalance", width);
    stack->layers = arena_zeros(arena, spec->depth * sizeof(Layer));
    stack->frequencies = arena_take(arena, spec->depth * (spec->d_kv / 2) * sizeof(float));
    for (int number = 0; number < spec->depth && is_sound(loader); number++)
        load_layer(loader, stack, name, number);
}

static void load_decoder(Loader *loader) {
    const Architecture *a = loader->a;
    Weights *weights = loader->weights;
    Head *head = &weights->head;
    Name name = name_of("%s", a->tied ? "embedding" : "lm_head");
    int width = a->decoder.d_model;
    weights->decoder.table = a->source_vocab_size
                                 ? load_table(loader, name_of("embedding"), a->vocab_size, width)
                                 : weights->encoder.table;
    load_stack(loader, &weights->decoder, "decoder", &a->decoder);
    head->table = a->tied ? weights->decoder.table : load_table(loader, name, a->vocab_size, width);
    head->balance = load_optional(loader, name, ".balance", width);
    head->cap = a->logit_cap;
    int padded = round_up(a->vocab_size, STRIP);
    if (!is_sound(loader)) return;
    head->bias = a->biases ? load_vector(loader, name_of("logits"), ".bias", a->vocab_size)
                           : arena_zeros(&weights->arena, padded * sizeof(float));
    for (int id = a->vocab_size; id < padded && is_sound(loader); id++) head->bias[id] = -INFINITY;
    head->table.floats.bias = head->bias;
    if (is_sound(loader))
        loader->status = load_updates(weights, adapted(loader, name, ""),
                                      (Adaptable){width, a->vocab_size, a->vocab_size, head->table.levels},
                                      &head->updates);
    if (!is_sound(loader)) return;
    const Stack *decoder = &weights->decoder;
    const Norm *last =
        a->norm_first ? &decoder->final_norm : &decoder->layers[a->decoder.depth - 1].feed_forward.norm;
    add_estimates(head, last, width, &weights->arena, loader->kernels, loader->team);
    for (int number = 0; number < a->decoder.depth && is_sound(loader); number++)
        weights->decoder.layers[number].memory =
            load_matrix(loader, name_of("decoder.%d.cross_attention.kv", number), a->encoder.d_model,
                        2 * kv_size(&a->decoder));
}

typedef struct {
    const char *name;
    int64_t value, least, most;
} Bounded;

static Status check_bounds(const Bounded *sizes, int count) {
    for (int i = 0; i < count; i++)
        if (sizes[i].value < sizes[i].least || sizes[i].value > sizes[i].most)
            return fail(T5_INVALID, "%s must be from %d to %d", sizes[i].name, (int)sizes[i].least,
                        (int)sizes[i].most);
    return T5_OK;
}

static Status check_stack(const Architecture *a, const StackSpec *spec) {
    bool is_encoder = spec == &a->encoder;
    const Bounded sizes[] = {
        {is_encoder ? "encoder_layers" : "decoder_layers", spec->depth, 1, 1024},
        {"d_model", spec->d_model, 1, MAX_WIDTH},
        {"d_ff", spec->d_ff, 1, MAX_WIDTH},
        {"d_kv", spec->d_kv, 1, MAX_HEAD},
        {"num_heads x d_kv", (int64_t)spec->num_heads * round_up(min(max(spec->d_kv, 1), MAX_HEAD), 8), 1,
         MAX_WIDTH},
        {"kv_heads", spec->kv_heads, 1, spec->num_heads},
        {"position_max_distance", spec->position_reach, 0, MAX_LENGTH},
        {"global_block", spec->global_block, 0,
         is_encoder && spec->has_buckets && a->norm_first ? INT32_MAX : 0},
        {"max_positions", a->max_positions, !!spec->position_table, 1 << 24},
    };
    TRY(check_bounds(sizes, COUNT_OF(sizes)));
    if (spec->num_heads % spec->kv_heads) return fail(T5_INVALID, "kv_heads must divide num_heads");
    for (const AttentionSpec *layer = spec->layers; layer < spec->layers + spec->depth; layer++) {
        const Bounded own[] = {{"a window's left side", layer->before, 0, MAX_LENGTH},
                               {"a window's right side", layer->after, 0, MAX_LENGTH},
                               {"merged", layer->merged, 0, !is_encoder}};
        TRY(check_bounds(own, COUNT_OF(own)));
    }
    return T5_OK;
}

static Status check_architecture(const Architecture *a) {
    const Bounded sizes[] = {{"vocab_size", a->vocab_size, 1, 1 << 24},
                             {"source_vocab_size", a->source_vocab_size, 0, 1 << 24},
                             {"activation", a->activation, T5_RELU, T5_SILU}};
    TRY(check_bounds(sizes, COUNT_OF(sizes)));
    TRY(check_stack(a, &a->encoder));
    if (!a->decoder.depth) return T5_OK;
    if (!a->source_vocab_size && a->encoder.d_model != a->decoder.d_model)
        return fail(T5_INVALID, "stacks that share a token table must have one d_model");
    return check_stack(a, &a->decoder);
}

Status load_weights(Weights *weights, const Architecture *a, const Tensor *tensors, int tensor_count,
                    const Kernels *kernels, Team *team) {
    TRY(check_architecture(a));
    Loader loader = {a, tensors, tensor_count, weights, kernels, team, T5_OK};
    weights->encoder.table =
        load_table(&loader, name_of(a->source_vocab_size ? "encoder.embedding" : "embedding"),
                   a->source_vocab_size ? a->source_vocab_size : a->vocab_size, a->encoder.d_model);
    load_stack(&loader, &weights->encoder, "encoder", &a->encoder);
    if (a->decoder.depth) load_decoder(&loader);
    return is_sound(&loader) ? T5_OK : loader.status;
}
