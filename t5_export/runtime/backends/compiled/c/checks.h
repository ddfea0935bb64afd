// Refuses a call whose sizes or ids are out of range, before anything has changed.
#pragma once
#include "model.h"

Status check_ids(const int32_t *ids, int64_t count, int vocab_size);
Status check_sequences(const Model *model, const Sequences *sequences, int vocab_size);
Status check_handles(Model *model, const int32_t *handles, int count);
// There is room for `width` candidates of each.
Status check_rows(Model *model, const Rows *rows, int steps, int width);
// Ids in the tables and the rules are tested where they are used.
Status check_searches(const Rows *rows, const Searches *searches);
