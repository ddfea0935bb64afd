#include "weights.h"

#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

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

// Zeros pad it to whole strips.
static float *load_vector(Loader *loader, Name owner, const char *suffix, int size) {
    const float *values = values_of(loader, owner, suffix, T5_FLOAT32, size, 1);
    float *copy = values ? arena_zeros(&loader->weights->arena, round_up(size, STRIP) * sizeof *copy) : NULL;
    return is_sound(loader) ? memcpy(copy, values, size * sizeof *copy) : NULL;
}

static float *load_optional(Loader *loader, Name owner, const char *suffix, int size) {
    return find(loader, owner, suffix) ? load_vector(loader, owner, suffix, size) : NULL;
}

static Norm load_norm(Loader *loader, Name name) {
    const Architecture *a = loader->a;
    float *weight = load_vector(loader, name, "", a->d_model);
    return (Norm){weight, a->subtracts_mean ? load_vector(loader, name, ".bias", a->d_model) : NULL,
                  a->norm_epsilon};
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

static Matrix packed(Loader *loader, Precision precision, Stored stored, int rows, int columns,
                     bool meets_zeros) {
    if (!is_sound(loader)) return (Matrix){0};
    Matrix matrix = new_matrix(&loader->weights->arena, precision, rows, columns);
    if (!meets_zeros) add_measures(&matrix, &loader->weights->arena, loader->kernels);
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
    bool meets_zeros = leaves_zeros(loader->a) && strstr(name.text, ".wo");
    Matrix matrix = packed(loader, precision, stored, rows, columns, meets_zeros);
    if (loader->a->biases) matrix.bias = load_vector(loader, name, ".bias", columns);
    matrix.balance = load_optional(loader, name, ".balance", rows);
    return matrix;
}

static Table load_table(Loader *loader, Name name, int tokens) {
    int width = loader->a->d_model;
    Table table = {.tokens = tokens, .unbalance = load_optional(loader, name, ".unbalance", width)};
    if (!find(loader, name, ".int8")) {
        const float *values = values_of(loader, name, "", T5_FLOAT32, tokens, width);
        Precision precision = values ? float_precision(values, width, tokens) : FLOAT32;
        table.floats =
            packed(loader, precision, (Stored){values, .is_transposed = true}, width, tokens, false);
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
static float *load_position_bias(Loader *loader, Name name) {
    const Architecture *a = loader->a;
    int entries = 2 * a->position_reach + 1;
    size_t stride = bias_stride(a);
    const float *values = values_of(loader, name, "", T5_FLOAT32, entries, a->num_heads);
    float *bias = values ? arena_take(&loader->weights->arena, a->num_heads * stride * sizeof *bias) : NULL;
    for (int head = 0; head < a->num_heads && is_sound(loader); head++)
        for (int i = 0; i < (int)stride; i++)
            bias[head * stride + i] =
                values[(size_t)min(max(i - PAGE, 0), entries - 1) * a->num_heads + head];
    return bias;
}

static Block load_block(Loader *loader, Name name, const char *in, int in_columns, const char *out,
                        int out_rows) {
    Block block = {.norm = load_norm(loader, name_of("%s.norm", name.text))};
    block.in = load_matrix(loader, name_of("%s.%s", name.text, in), loader->a->d_model, in_columns);
    block.out = load_matrix(loader, name_of("%s.%s", name.text, out), out_rows, loader->a->d_model);
    return block;
}

// Matrices lie in the order of their use, so that reading past the end of one fetches the start of the next.
static void load_layer(Loader *loader, Stack *stack, const char *stack_name, int number) {
    const Architecture *a = loader->a;
    Layer *layer = &stack->layers[number];
    Name name = name_of("%s.%d", stack_name, number);
    int inner = inner_size(a);
    if (number && !a->position_bias_per_layer)
        layer->position_bias = stack->layers[0].position_bias;
    else if (!a->max_positions)
        layer->position_bias =
            load_position_bias(loader, name_of("%s.self_attention.position_bias", name.text));
    layer->self_attention =
        load_block(loader, name_of("%s.self_attention", name.text), "qkv", 3 * inner, "o", inner);
    if (stack == &loader->weights->decoder)
        layer->cross_attention =
            load_block(loader, name_of("%s.cross_attention", name.text), "q", inner, "o", inner);
    layer->feed_forward = load_block(loader, name_of("%s.feed_forward", name.text), "wi",
                                     a->d_ff * (a->gated ? 2 : 1), "wo", a->d_ff);
}

static void load_stack(Loader *loader, Stack *stack, const char *name, int depth) {
    const Architecture *a = loader->a;
    Arena *arena = &loader->weights->arena;
    if (a->max_positions) {
        size_t bytes = (size_t)a->max_positions * a->d_model * sizeof(float);
        const float *values =
            values_of(loader, name_of("%s.positions", name), "", T5_FLOAT32, a->max_positions, a->d_model);
        if (values && (stack->positions = arena_take(arena, bytes))) memcpy(stack->positions, values, bytes);
    }
    if (a->embedding_norm) stack->embedding_norm = load_norm(loader, name_of("%s.embedding_norm", name));
    if (a->norm_first) stack->final_norm = load_norm(loader, name_of("%s.final_norm", name));
    stack->unbalance = load_optional(loader, name_of("%s.final_norm", name), ".unbalance", a->d_model);
    stack->layers = arena_zeros(arena, depth * sizeof(Layer));
    stack->depth = depth;
    for (int number = 0; number < depth && is_sound(loader); number++)
        load_layer(loader, stack, name, number);
}

static void load_decoder(Loader *loader) {
    const Architecture *a = loader->a;
    Weights *weights = loader->weights;
    Head *head = &weights->head;
    Name name = name_of("%s", a->tied ? "embedding" : "lm_head");
    weights->decoder.table = a->source_vocab_size ? load_table(loader, name_of("embedding"), a->vocab_size)
                                                  : weights->encoder.table;
    load_stack(loader, &weights->decoder, "decoder", a->decoder_layers);
    head->table = a->tied ? weights->decoder.table : load_table(loader, name, a->vocab_size);
    head->balance = load_optional(loader, name, ".balance", a->d_model);
    int padded = round_up(a->vocab_size, STRIP);
    if (!is_sound(loader)) return;
    head->bias = a->biases ? load_vector(loader, name_of("logits"), ".bias", a->vocab_size)
                           : arena_zeros(&weights->arena, padded * sizeof(float));
    for (int id = a->vocab_size; id < padded && is_sound(loader); id++) head->bias[id] = -INFINITY;
    head->table.floats.bias = head->bias;
    if (!is_sound(loader)) return;
    const Stack *decoder = &weights->decoder;
    const Norm *last =
        a->norm_first ? &decoder->final_norm : &decoder->layers[decoder->depth - 1].feed_forward.norm;
    add_estimates(head, last, a->d_model, &weights->arena, loader->kernels, loader->team);
    for (int number = 0; number < a->decoder_layers && is_sound(loader); number++)
        weights->decoder.layers[number].memory = load_matrix(
            loader, name_of("decoder.%d.cross_attention.kv", number), a->d_model, 2 * inner_size(a));
}

static Status check_architecture(const Architecture *a) {
    const struct {
        const char *name;
        int64_t value, least, most;
    } sizes[] = {
        {"vocab_size", a->vocab_size, 1, 1 << 24},
        {"source_vocab_size", a->source_vocab_size, 0, 1 << 24},
        {"d_model", a->d_model, 1, MAX_WIDTH},
        {"d_ff", a->d_ff, 1, MAX_WIDTH},
        {"d_kv", a->head_size % 8 ? 0 : a->head_size, 1, MAX_HEAD},
        {"num_heads x d_kv", (int64_t)a->num_heads * a->head_size, 1, MAX_WIDTH},
        {"encoder_layers", a->encoder_layers, 0, 1024},
        {"decoder_layers", a->decoder_layers, 0, 1024},
        {"activation", a->activation, T5_RELU, T5_SILU},
        {"position_max_distance", a->position_reach, 0, MAX_LENGTH},
        {"max_positions", a->max_positions, 0, 1 << 24},
    };
    for (int i = 0; i < COUNT_OF(sizes); i++)
        if (sizes[i].value < sizes[i].least || sizes[i].value > sizes[i].most)
            return fail(T5_INVALID, "%s must be from %d to %d", sizes[i].name, (int)sizes[i].least,
                        (int)sizes[i].most);
    return T5_OK;
}

Status load_weights(Weights *weights, const Architecture *a, const Tensor *tensors, int tensor_count,
                    const Kernels *kernels, Team *team) {
    TRY(check_architecture(a));
    Loader loader = {a, tensors, tensor_count, weights, kernels, team, T5_OK};
    weights->encoder.table = a->source_vocab_size
                                 ? load_table(&loader, name_of("encoder.embedding"), a->source_vocab_size)
                                 : load_table(&loader, name_of("embedding"), a->vocab_size);
    load_stack(&loader, &weights->encoder, "encoder", a->encoder_layers);
    if (a->decoder_layers) load_decoder(&loader);
    return is_sound(&loader) ? T5_OK : loader.status;
}
