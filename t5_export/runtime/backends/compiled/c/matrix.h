// Lays weights out as the kernels read them.
#pragma once
#include "arena.h"
#include "kernels.h"

// A matrix as weights.bin has it. A float one may be stored by columns, as a token table is.
typedef struct {
    const void *values;
    const float *scales;
    bool is_transposed;
    bool meets_zeros;  // Most of its input, as after a ReLU.
} Stored;

INLINE int strips_of(const Matrix *matrix) { return parts_of(matrix->columns, STRIP); }

// The narrowest precision that loses nothing of such a matrix, in whichever order it is stored.
Precision float_precision(const float *values, int rows, int columns);
// Takes its memory. Each strip must then be packed, unless the arena has failed.
Matrix new_matrix(Arena *arena, const Kernels *kernels, Precision precision, int rows, int columns,
                  const Stored *stored);
// Returns whether that strip may saturate.
bool pack_strip(const Matrix *matrix, const Stored *stored, int strip);
// Of a FLOAT32 or BFLOAT16 matrix.
void read_column(const Matrix *matrix, int column, float *out);

// Room for that many rows of any product whose input is at most `width` wide.
Operand new_operand(Arena *arena, int rows, int width);
// Sets an operand up for one product.
Operand operand_for(const Matrix *matrix, Operand room, float *values, size_t values_stride);
