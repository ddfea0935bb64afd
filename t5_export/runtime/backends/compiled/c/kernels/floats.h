// Every kernel on floats, for an instruction set to build with its own vectors.
#pragma once
#include "activations.h"
#include "attention.h"
#include "float_product.h"
#include "low_rank.h"
#include "norms.h"
#include "rounding.h"
#include "scores.h"

#define FLOAT_KERNELS                                                                                 \
    {                                                                                                 \
        .normalize = normalize, .activate = activate, .scale = scale, .round = round_row,             \
        .store = store_tokens, .cap = cap_scores, .attend = attend, .multiply = multiply_floats,      \
        .dot_levels = dot_levels, .estimate = estimate, .peak = strip_peak, .sum_exp = strip_sum_exp, \
        .reaching = strip_reaching, .doubt = doubt, .weigh = weigh, .add_up = add_up,                 \
        .add_low_rank = add_low_rank,                                                                 \
    }
