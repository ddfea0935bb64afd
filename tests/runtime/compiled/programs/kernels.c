// Holds the instruction sets that SETS lists to plain C on many seeds, and shows that the check can fail.
#include <stdio.h>
#include <string.h>

#include "kernels.h"

static const Kernels *const sets[] = {SETS};
static const Kernels *spoiled;

static void multiply_one_wrong(const Product *product, int first_row, int rows, int strip) {
    spoiled->multiply_int8(product, first_row, rows, strip);
    if (rows == 3) product->out[(first_row + 2) * product->stride + 17] += 0.01f;
}

// The next two go unnoticed unless the check takes the shortcut that they spoil.
static void multiply_the_wrong_live_lines(const Product *product, int first_row, int rows, int strip) {
    const Operand *input = product->input;
    memset(input->live + first_row * input->stride, 0, rows * input->stride * sizeof *input->live);
    spoiled->multiply_int8(product, first_row, rows, strip);
}

static void measure_every_sum_as_narrow(const Matrix *matrix, const Operand *input, int row) {
    memset(input->group_squares + row * (input->stride / 16), 0,
           matrix->lines / GROUP_LINES * 2 * sizeof(uint16_t));
}

static bool catches_faults(const Kernels *kernels) {
    Kernels one = *(spoiled = kernels), sparse = one, narrow = one;
    one.multiply_int8 = multiply_one_wrong;
    sparse.multiply_int8 = multiply_the_wrong_live_lines;
    narrow.measure_row = measure_every_sum_as_narrow;
    return !agrees_with_plain_c(&one, 1) && !agrees_with_plain_c(&sparse, 1) &&
           !(kernels->measure_row && agrees_with_plain_c(&narrow, 1));
}

int main(void) {
    for (int i = 0; i < COUNT_OF(sets); i++) {
        int agreeing = 0;
        for (unsigned seed = 1; sets[i]->floats && seed <= 10; seed++)
            agreeing += agrees_with_plain_c(sets[i], seed);
        printf("%s %d %s\n", sets[i]->name, agreeing,
               !sets[i]->floats || catches_faults(sets[i]) ? "caught" : "missed");
    }
}
