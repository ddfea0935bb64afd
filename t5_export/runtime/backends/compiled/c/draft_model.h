// A small model that guesses a lone greedy row's next tokens. It runs on the large model's threads.
//
// It follows one row at a time, and keeps an account, in steps of the large model, of what its guesses cost
// and what they saved. While that is overdrawn it stands aside.
#pragma once
#include "model.h"

// False if another call has it. The other functions are for the call that has it.
bool take_draft(DraftModel *draft);
void return_draft(DraftModel *draft);

// `token` is the one after the past. Returns how many it has guessed.
int ask_draft(const Workspace *work, const Input *input, const Past *past, int32_t token, Ids stops, int most,
              int32_t *guesses);
// Says how many of them were right.
void judge_draft(DraftModel *draft, int guessed, int right);

// Any thread calls this before it frees an input.
void forget_input(DraftModel *draft, const Input *input);
// Frees its spare memory, between calls.
void rest_draft(DraftModel *draft);
void free_draft(DraftModel *draft);
// Of its weights and its workspaces, or 0 without one.
int64_t draft_bytes(const DraftModel *draft);
