// Rounded copies of a large output projection, which say what is worth scoring exactly.
//
// A token's exact score is the float state x times its weights w. Its estimate is x' times w', both rounded.
// By the Cauchy-Schwarz inequality the two differ by at most |x'| |w - w'| + |x - x'| |w|, whatever the model
// and the text. That bound is kept as a product: a state's reach times a token's error. A cap on the
// scores is applied to both, and only brings them nearer.
//
// Before they are rounded, both may be balanced, and w may lose the table's center. That changes no score,
// but on T5-Small it leaves a thirtieth of the tokens in doubt.
#pragma once
#include "weights.h"

// Does nothing for a small table. `norm` is the last that the states go through. A failure shows in the
// arena.
void add_estimates(Head *head, const Norm *norm, int width, Arena *arena, const Kernels *kernels, Team *team);

// Writes x - x' for a rounded row.
void find_remainder(const Matrix *matrix, const Operand *rounded, int row, float *remainder);
// What the center adds to each score of this state.
float offset_of(const Estimates *estimates, const float *state);
// Times a token's entry in `errors`, this is how far its estimate can lie from its score.
float reach_of(const Estimates *estimates, const float *state, const float *remainder);
