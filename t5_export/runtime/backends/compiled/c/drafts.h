// Guesses at what a row will write next: what followed its last tokens in its input.
// A step checks them all at once, for little more than the cost of one, and a wrong guess changes nothing.
#pragma once
#include "cache.h"

enum { LONGEST_DRAFT = 7 };

INLINE int32_t id_at(const Past *past, int position) {
    return past->pages[position / PAGE]->ids[position % PAGE];
}

// `token` is the one after the past. Returns how many it has guessed.
int draft(const Input *input, const Past *past, int32_t token, int most, int32_t *guesses);
