// A row's options and the model's own rules, as edits of its scores. ../../../decoding/controls.py is the
// reference.
#pragma once
#include "choose.h"

// Whether a row that has written `length` tokens has no choice of the next.
bool is_given(const Searches *searches, int row, int length);

size_t controls_bytes_for(int vocab_size);
// The edits of a choice that has `searches`, as row 0. They lie in `scratch`.
Edits edits_for(const Choice *choice, int vocab_size, char *scratch);
