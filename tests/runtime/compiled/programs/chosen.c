// Runs the smallest of models, and says with which instruction set, and why. Its argument is the cap.
#include <stdio.h>

#include "t5.h"

int main(int count, char **arguments) {
    static const float table[] = {3, 4, 0, 0}, norm[] = {1, 1}, zeros[2 * 24];
    static const int32_t id = 0, length = 1;
    Tensor tensors[] = {{"embedding", table, 2, 2, T5_FLOAT32},
                        {"encoder.0.self_attention.norm", norm, 2, 1, T5_FLOAT32},
                        {"encoder.0.self_attention.qkv", zeros, 2, 24, T5_FLOAT32},
                        {"encoder.0.self_attention.o", zeros, 8, 2, T5_FLOAT32},
                        {"encoder.0.feed_forward.norm", norm, 2, 1, T5_FLOAT32},
                        {"encoder.0.feed_forward.wi", zeros, 2, 1, T5_FLOAT32},
                        {"encoder.0.feed_forward.wo", zeros, 1, 2, T5_FLOAT32},
                        {"encoder.final_norm", norm, 2, 1, T5_FLOAT32}};
    Architecture architecture = {.encoder = {.d_model = 2,
                                             .d_ff = 1,
                                             .depth = 1,
                                             .num_heads = 1,
                                             .kv_heads = 1,
                                             .d_kv = 8,
                                             .embedding_scale = 1,
                                             .layers = &(AttentionSpec){0}},
                                 .vocab_size = 2,
                                 .norm_first = 1,
                                 .positionless_id = -1,
                                 .own_vector_id = -1};
    Model *model;
    float states[2];
    if (t5_open(&architecture, tensors, sizeof tensors / sizeof *tensors, count > 1 ? arguments[1] : "", 2,
                &model) ||
        t5_states(model, &(Sequences){&id, &length, 1, 1}, states))
        return puts(t5_error()), 1;
    printf("%s %.3f %.3f\n", t5_instruction_set(model), states[0], states[1]);
    puts(t5_instruction_set_note(model));
    t5_close(model);
}
