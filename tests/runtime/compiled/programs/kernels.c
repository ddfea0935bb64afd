// Holds the instruction sets that SETS lists to plain C on many seeds, and shows that the check can fail.
#include <stdio.h>
#include <string.h>

#include "kernels.h"

static const Kernels *const sets[] = {SETS};
static const Kernels *spoiled;

static void multiply_all_wrong(const Product *product, Part part) {
    multiplier(spoiled, product->matrix->precision)(product, part);
    if (part.line + part.lines == product->matrix->lines && !part.column && !part.row) *product->out += 0.01f;
}

// This is within any tolerance of plain C.
static void multiply_one_bit_wrong_in_a_batch_of_3(const Product *product, Part part) {
    multiplier(spoiled, product->matrix->precision)(product, part);
    if (part.rows == 3)
        *(char *)&product->out[(part.row + 2) * product->stride + 17] ^= !part.column && part.line;
}

// The next two go unnoticed unless the check takes the shortcut that they spoil.
static void multiply_the_wrong_live_lines(const Product *product, Part part) {
    const Operand *input = product->input;
    for (size_t i = part.row * input->stride; i < (part.row + part.rows) * input->stride; i++)
        input->live[i] &= ~2;
    multiplier(spoiled, product->matrix->precision)(product, part);
}

static void measure_every_sum_as_narrow(const Matrix *matrix, const Operand *input, int row) {
    memset(input->group_squares + row * (input->stride / 16), 0,
           matrix->lines / GROUP_LINES * 2 * sizeof(uint16_t));
}

static void add_no_update(const LowRank *update, const float *x, float *out) {}

static bool catches_faults(const Kernels *kernels) {
    Multiply *faults[] = {multiply_all_wrong, multiply_one_bit_wrong_in_a_batch_of_3,
                          multiply_the_wrong_live_lines};
    spoiled = kernels;
    for (int i = 0; i < COUNT_OF(faults); i++) {
        Kernels int8 = *kernels, int4 = *kernels, bfloat16 = *kernels;
        int8.multiply_int8 = int4.multiply_int4 = bfloat16.multiply_bfloat16 = faults[i];
        if (agrees_with_plain_c(&int8, 1) || agrees_with_plain_c(&int4, 1) ||
            agrees_with_plain_c(&bfloat16, 1))
            return false;
    }
    FloatKernels floats = *kernels->floats;
    Kernels unadapted = *kernels, narrow = *kernels;
    floats.add_low_rank = add_no_update, unadapted.floats = &floats;
    if (agrees_with_plain_c(&unadapted, 1)) return false;
    narrow.measure_row = measure_every_sum_as_narrow;
    return !(kernels->measure_row && agrees_with_plain_c(&narrow, 1));
}

int main(void) {
    for (int i = 0; i < COUNT_OF(sets); i++) {
        int agreeing = 0;
        for (unsigned seed = 1; sets[i]->floats && seed <= 4; seed++)
            agreeing += agrees_with_plain_c(sets[i], seed);
        printf("%s %d %s\n", sets[i]->name, agreeing,
               !sets[i]->floats || catches_faults(sets[i]) ? "caught" : "missed");
    }
}
