// Keys and values, in pages. An input has the pages of its encoder's states, and a past for each decoder row.
// Rows that continue one past share its pages, until one of them writes.
//
// Invariants:
// - A past has just the pages that its length needs, between steps.
// - A page's `references` is the number of pasts that list it. Only a page with one is written.
// - A page is trimmed only when every past that lists it has slid beyond it.
// - A call takes every page that a step can need before it changes any past.
// - `pages_in_use` counts the pages of all pasts, and those that calls have taken.
#pragma once
#include "kernels.h"

typedef struct {
    Page **pages;
    int page_count, capacity;
    int length;   // In tokens.
    int slid;     // Its window has left this many pages behind.
    int adapter;  // Of an input's memory: the one that made it, and that every token that reads it has.
} Past;

typedef struct {
    Past memory;
    int32_t *ids;
    Past *slots;
    int slot_count;
} Input;

typedef struct {
    int heads, head_size;  // Of a layer.
    bool is_rounded;
    size_t page_bytes;
    size_t windowed_bytes;  // At the end of a page: the layers that look back no further than `window`.
    int window;
    int64_t pages_in_use, most_pages, spare_count;
    int64_t trimmed_pages;  // Those in use whose windowed layers are freed.
    Page *spare;
    Input **inputs;  // By handle.
    int input_capacity, first_free;
} Cache;

// A list of that many pages. It takes all or none.
Status take_pages(Cache *cache, int64_t count, Page **list);
void return_pages(Cache *cache, Page *list);
Page *pop_page(Page **list);

// Makes room in the list of pages for that many tokens.
Status reserve_past(Past *past, int tokens);
// Moves a page from the list to the end of a past, which has room.
void append_page(Past *past, Page **list);
// Forgets every token from `length` on, and adds the pages that nobody else has to `unused`.
void cut_past(Past *past, int length, Page **unused);
// Fills an empty past, which has room, with the first tokens of another.
void share_past(Past *past, const Past *source, int length);
// Whether the page that the next token goes into has other readers.
bool shares_open_page(const Past *past);
// Copies one layer of a page, as far as that many tokens fill it.
void copy_layer(const Cache *cache, Page *to, const Page *from, int layer, int tokens);
// Frees what no window reaches from a page before the past's end. The past can then go back that far, or to
// 0.
void slide_past(Cache *cache, Past *past);
// Whether a past still has all that a token at that position attends to.
bool can_go_back(const Cache *cache, const Past *past, int position);

// With pages for its memory, which are not filled yet.
Status new_input(Cache *cache, const int32_t *ids, int length, int32_t *handle);
// NULL if there is none.
Input *input_of(Cache *cache, int32_t handle);
Status reserve_slots(Input *input, int count);
void free_input(Cache *cache, int32_t handle);
// No call may be running.
void free_spare_pages(Cache *cache);
void free_cache(Cache *cache);
