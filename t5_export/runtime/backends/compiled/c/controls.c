#include "controls.h"

#include <math.h>
#include <string.h>

// What one row's Edits point to.
typedef struct {
    int32_t biased_starts[2], penalized_starts[2], mask_of;
    float penalty;
} Heading;

typedef struct {
    int vocab_size;
    uint32_t *marks;  // A bit for each id, since none may be listed twice.
    int32_t *ids;
    float *biases;
    int count;
} List;

size_t controls_bytes_for(int vocab_size) {
    return LINE + (size_t)round_up(vocab_size, STRIP) * (2 * sizeof(int32_t) + sizeof(float) + 1);
}

static void clear_marks(const List *list) {
    memset(list->marks, 0, parts_of(list->vocab_size, 32) * sizeof *list->marks);
}

// False if it was marked already, or is no id of the output: the input may have a larger vocabulary.
static bool mark(const List *list, int32_t id) {
    if (!is_below(id, list->vocab_size) || list->marks[id / 32] >> id % 32 & 1) return false;
    list->marks[id / 32] |= UINT32_C(1) << id % 32;
    return true;
}

static void bias(List *list, int32_t id, float added) {
    if (mark(list, id)) list->ids[list->count] = id, list->biases[list->count++] = added;
}

static void ban(List *list, Ids banned) {
    for (int i = 0; i < banned.count; i++) bias(list, banned.ids[i], -INFINITY);
}

// The start token is at place 0. The pages have a step's guesses too, which the table of ids lacks.
static int32_t fed_at(const Choice *choice, int place) {
    return choice->pages[place / PAGE]->ids[place % PAGE];
}

static bool ends_in(const Choice *choice, const int32_t *ids, int count) {
    while (count && ids[0] == fed_at(choice, choice->length + 1 - count)) ids++, count--;
    return !count;
}

static void ban_repeats(List *list, const Choice *choice, int size) {
    int latest = choice->length + 2 - size;  // Where the n-gram that is being written begins.
    for (int first = 0; size > 0 && first < latest; first++) {
        int same = 0;
        while (same < size - 1 && fed_at(choice, first + same) == fed_at(choice, latest + same)) same++;
        if (same == size - 1) bias(list, fed_at(choice, first + same), -INFINITY);
    }
}

static void ban_copies(List *list, const Choice *choice, int size) {
    const Ids *input = &choice->input;
    for (int first = 0; size > 0 && choice->length + 2 >= size && first <= input->count - size; first++)
        if (ends_in(choice, input->ids + first, size - 1))
            bias(list, input->ids[first + size - 1], -INFINITY);
}

static void bias_sequences(List *list, const Choice *choice, const TokenRules *rules) {
    const int32_t *starts = rules->sequences.starts, *ids = rules->sequences.ids;
    for (int i = 0; i < rules->sequence_count;) {
        int32_t last = ids[starts[i + 1] - 1];
        double total = 0;
        bool applies = false;
        for (; i < rules->sequence_count && ids[starts[i + 1] - 1] == last; i++) {
            int before = starts[i + 1] - starts[i] - 1;
            if (before <= choice->length && ends_in(choice, ids + starts[i], before))
                total += rules->biases[i], applies = true;
        }
        if (applies) bias(list, last, total);
    }
}

// Bans come first, since they outweigh any other bias.
static void list_biases(List *list, const Choice *choice) {
    const Searches *searches = choice->searches;
    const TokenRules *rules = &searches->rules;
    int row = choice->row;
    if (choice->length == searches->opening[row]) ban(list, rules->banned_first);
    if (choice->length < searches->minimum[row]) ban(list, choice->stops);
    if (searches->bans_unknown[row]) ban(list, rules->unknown);
    ban_repeats(list, choice, searches->ngram[row]);
    ban_copies(list, choice, searches->source_ngram[row]);
    bias_sequences(list, choice, rules);
}

static bool is_forced_last(const Searches *searches, int row, int length) {
    return searches->rules.forced_last.count && length + 1 == searches->limit[row];
}

bool is_given(const Searches *searches, int row, int length) {
    return length < searches->forced[row] || is_forced_last(searches, row, length);
}

static void mark_given(const List *list, const Choice *choice) {
    const Searches *searches = choice->searches;
    Ids given = {searches->ids + (size_t)searches->line[choice->row] * searches->width + choice->length + 1,
                 1};
    if (is_forced_last(searches, choice->row, choice->length)) given = searches->rules.forced_last;
    clear_marks(list);
    for (int i = 0; i < given.count; i++) mark(list, given.ids[i]);
}

Edits edits_for(const Choice *choice, int vocab_size, char *scratch) {
    size_t size = round_up(vocab_size, STRIP);
    int32_t *biased = (int32_t *)(scratch + LINE), *penalized = biased + size;
    float *biases = (float *)(penalized + size);
    List list = {vocab_size, (uint32_t *)(biases + size), biased, biases, 0};
    bool has_no_choice = is_given(choice->searches, choice->row, choice->length);
    clear_marks(&list);
    if (!has_no_choice) list_biases(&list, choice);
    int seen = 0;
    if (penalizes(choice)) {
        clear_marks(&list);
        for (int place = 0; place <= choice->length; place++)
            if (mark(&list, fed_at(choice, place))) penalized[seen++] = fed_at(choice, place);
    }
    if (has_no_choice) mark_given(&list, choice);
    Heading *heading = (Heading *)scratch;
    *heading =
        (Heading){{0, list.count}, {0, seen}, has_no_choice ? 0 : -1, choice->searches->penalty[choice->row]};
    return (Edits){.biased = {heading->biased_starts, biased, list.count},
                   .penalized = {heading->penalized_starts, penalized, seen},
                   .biases = biases,
                   .penalties = &heading->penalty,
                   .mask_of = &heading->mask_of,
                   .masks = list.marks,
                   .mask_count = 1};
}
