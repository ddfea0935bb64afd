// Cuts a product into parts that fit a core's caches, and shares them among a team.
#pragma once
#include "matrix.h"
#include "pool.h"

// Equal parts of at most `most` rows, in whole tiles of any height.
INLINE int even_part(int rows, int most) {
    return rows <= most ? rows : round_up(parts_of(rows, parts_of(rows, most)), 48);
}

// The input's rows must have been through `round_for`. How the work is cut changes no bit of the result.
void run_product(const Kernels *kernels, Team *team, Product product, int rows);
