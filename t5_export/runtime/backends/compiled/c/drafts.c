#include "drafts.h"

#include <string.h>

// The longer the match, the likelier it is that the copying goes on.
static const int GUESSES_BY_MATCH[] = {0, 1, 3, 3, LONGEST_DRAFT};

int draft(const Input *input, const Past *past, int32_t token, int most, int32_t *guesses) {
    int best = 0, best_end = 0, longest = min(COUNT_OF(GUESSES_BY_MATCH) - 1, past->length + 1);
    for (int end = 0; end + 1 < input->memory.length && best < longest; end++) {
        int matched = input->ids[end] == token;
        while (matched && matched < min(longest, end + 1) &&
               input->ids[end - matched] == id_at(past, past->length - matched))
            matched++;
        if (matched > best) best = matched, best_end = end;
    }
    int count = min(min(most, GUESSES_BY_MATCH[best]), input->memory.length - best_end - 1);
    memcpy(guesses, input->ids + best_end + 1, count * sizeof *guesses);
    return count;
}
