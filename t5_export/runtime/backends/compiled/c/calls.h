// What a draft model needs of the interface's calls, for a workspace that is in use already.
#pragma once
#include "model.h"

// As t5_encode.
Status encode(Workspace *work, const Sequences *inputs, int32_t *handles);
// Feeds a few known tokens to an input's first row, after `length` of its past, and writes greedily.
// `count` is the most to write, and then how many it wrote.
Status write_after(Workspace *work, int32_t handle, int length, Ids known, Ids stops, int *count,
                   int32_t *written);
