#include "cache.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pool.h"

// Fresh memory costs page faults, so some is kept. The rest goes back to the system.
enum { SPARE_BYTES = 64 << 20, FEWEST_MAPPED_BYTES = 64 << 10 };

// malloc would keep a burst's pages in its heap for good.
static Page *new_page(size_t bytes) {
    if (bytes < FEWEST_MAPPED_BYTES) return aligned_alloc(LINE, bytes);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
#ifdef MAP_POPULATE
    flags |= MAP_POPULATE;
#endif
    Page *page = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return page == MAP_FAILED ? NULL : page;
}

static void free_page(Page *page, size_t bytes) {
    if (bytes < FEWEST_MAPPED_BYTES)
        free(page);
    else
        munmap(page, bytes);
}

static void push_page(Page **list, Page *page) {
    page->next = *list;
    *list = page;
}

Page *pop_page(Page **list) {
    Page *page = *list;
    ASSERT(page);  // Or the call took too few.
    *list = page->next;
    page->references = 1, page->slid_references = 0, page->trimmed_in = NULL;
    return page;
}

Status take_pages(Cache *cache, int64_t count, Page **list) {
    *list = NULL;
    if (!count) return T5_OK;
    lock_shared();
    int64_t freed =
        __atomic_load_n(&cache->trimmed_pages, __ATOMIC_RELAXED) * cache->windowed_bytes / cache->page_bytes;
    bool fits = cache->pages_in_use - freed + count <= cache->most_pages;
    if (fits) cache->pages_in_use += count;
    for (; fits && count && cache->spare; count--, cache->spare_count--)
        push_page(list, pop_page(&cache->spare));
    unlock_shared();
    if (!fits) return fail(T5_CACHE_FULL, "the caches are full");
    for (Page *page; count && (page = new_page(cache->page_bytes)); count--) push_page(list, page);
    if (!count) return T5_OK;
    lock_shared();
    cache->pages_in_use -= count;
    unlock_shared();
    return_pages(cache, *list);
    *list = NULL;
    return fail(T5_CACHE_FULL, "there is not enough memory for the caches");
}

void return_pages(Cache *cache, Page *list) {
    if (!list) return;
    lock_shared();
    for (; list; cache->pages_in_use--, cache->spare_count++) push_page(&cache->spare, pop_page(&list));
    ASSERT(cache->pages_in_use >= 0);
    int64_t kept = SPARE_BYTES / cache->page_bytes + cache->pages_in_use / 2;
    for (; cache->spare_count > kept; cache->spare_count--) push_page(&list, pop_page(&cache->spare));
    unlock_shared();
    while (list) free_page(pop_page(&list), cache->page_bytes);
}

Status reserve_past(Past *past, int tokens) {
    int capacity = parts_of(tokens, PAGE);
    if (capacity <= past->capacity) return T5_OK;
    Page **pages = realloc(past->pages, capacity * sizeof *pages);
    if (!pages) return fail_for_memory();
    past->pages = pages, past->capacity = capacity;
    return T5_OK;
}

void append_page(Past *past, Page **list) {
    ASSERT(past->page_count < past->capacity);
    past->pages[past->page_count++] = pop_page(list);
}

void cut_past(Past *past, int length, Page **unused) {
    ASSERT(parts_of(length, PAGE) <= past->page_count);
    past->length = length;
    while (past->page_count > parts_of(length, PAGE)) {
        Page *page = past->pages[--past->page_count];
        ASSERT(page->references > 0);
        if (past->slid > past->page_count) past->slid--, page->slid_references--;
        if (--page->references) continue;
        if (page->trimmed_in) __atomic_fetch_sub(page->trimmed_in, 1, __ATOMIC_RELAXED);
        push_page(unused, page);
    }
}

void share_past(Past *past, const Past *source, int length) {
    ASSERT(!past->page_count && length <= source->length && parts_of(length, PAGE) <= past->capacity);
    past->length = length, past->page_count = parts_of(length, PAGE);
    for (int i = 0; i < past->page_count; i++) (past->pages[i] = source->pages[i])->references++;
    past->slid = min(source->slid, past->page_count);
    for (int i = 0; i < past->slid; i++) past->pages[i]->slid_references++;
}

bool shares_open_page(const Past *past) {
    return past->length % PAGE && past->pages[past->length / PAGE]->references > 1;
}

void copy_layer(const Cache *cache, Page *to, const Page *from, int layer, int tokens) {
    size_t bytes = head_bytes(cache->head_size, cache->is_rounded);
    for (size_t head = layer * cache->heads; head < (size_t)(layer + 1) * cache->heads; head++)
        memcpy(to->heads + head * bytes, from->heads + head * bytes,
               filled_bytes(cache->head_size, cache->is_rounded, tokens));
}

// The page keeps its addresses, and gets memory for them again when it is next written.
static void trim_page(Cache *cache, Page *page) {
    uintptr_t unit = sysconf(_SC_PAGESIZE), end = (uintptr_t)page + cache->page_bytes;
    uintptr_t start = (end - cache->windowed_bytes + unit - 1) / unit * unit;
    if (start + unit <= end) madvise((void *)start, (end - start) / unit * unit, MADV_DONTNEED);
    __atomic_fetch_add(page->trimmed_in = &cache->trimmed_pages, 1, __ATOMIC_RELAXED);
}

void slide_past(Cache *cache, Past *past) {
    while (cache->windowed_bytes && (past->slid + 1) * PAGE <= past->length - PAGE - cache->window) {
        Page *page = past->pages[past->slid++];
        if (++page->slid_references == page->references) trim_page(cache, page);
    }
}

bool can_go_back(const Cache *cache, const Past *past, int position) {
    return !past->slid || position - cache->window >= past->slid * PAGE;
}

static Status add_input(Cache *cache, Input *input, int32_t *handle) {
    lock_shared();
    while (cache->first_free < cache->input_capacity && cache->inputs[cache->first_free]) cache->first_free++;
    if (cache->first_free == cache->input_capacity && cache->input_capacity < INT32_MAX / 4) {
        int capacity = 2 * cache->input_capacity + 64;
        Input **inputs = realloc(cache->inputs, capacity * sizeof *inputs);
        if (inputs) {
            memset(inputs + cache->input_capacity, 0, (capacity - cache->input_capacity) * sizeof *inputs);
            cache->inputs = inputs, cache->input_capacity = capacity;
        }
    }
    bool has_handle = cache->first_free < cache->input_capacity;
    if (has_handle) cache->inputs[ *handle = cache->first_free] = input;
    unlock_shared();
    return has_handle ? T5_OK : fail_for_memory();
}

static void discard(Cache *cache, Input *input) {
    Page *unused = NULL;
    for (int i = 0; i <= input->slot_count; i++) {
        Past *past = i < input->slot_count ? &input->slots[i] : &input->memory;
        cut_past(past, 0, &unused);
        free(past->pages);
    }
    return_pages(cache, unused);
    free(input->slots), free(input->ids), free(input);
}

static Status fill_input(Cache *cache, Input *input, const int32_t *ids, int length) {
    if (!(input->ids = malloc(length * sizeof *ids))) return fail_for_memory();
    memcpy(input->ids, ids, length * sizeof *ids);
    Page *pages;
    TRY(reserve_past(&input->memory, length));
    TRY(take_pages(cache, parts_of(length, PAGE), &pages));
    while (pages) append_page(&input->memory, &pages);
    input->memory.length = length;
    return T5_OK;
}

Status new_input(Cache *cache, const int32_t *ids, int length, int32_t *handle) {
    Input *input = calloc(1, sizeof *input);
    if (!input) return fail_for_memory();
    Status status = fill_input(cache, input, ids, length);
    if (status == T5_OK) status = add_input(cache, input, handle);
    if (status != T5_OK) discard(cache, input);
    return status;
}

Input *input_of(Cache *cache, int32_t handle) {
    lock_shared();
    Input *input = is_below(handle, cache->input_capacity) ? cache->inputs[handle] : NULL;
    unlock_shared();
    return input;
}

Status reserve_slots(Input *input, int count) {
    if (count <= input->slot_count) return T5_OK;
    Past *slots = realloc(input->slots, count * sizeof *slots);
    if (!slots) return fail_for_memory();
    memset(slots + input->slot_count, 0, (count - input->slot_count) * sizeof *slots);
    input->slots = slots, input->slot_count = count;
    return T5_OK;
}

void free_input(Cache *cache, int32_t handle) {
    lock_shared();
    Input *input = cache->inputs[handle];
    cache->inputs[handle] = NULL;
    cache->first_free = min(cache->first_free, handle);
    unlock_shared();
    if (input) discard(cache, input);
}

void free_spare_pages(Cache *cache) {
    for (; cache->spare; cache->spare_count--) free_page(pop_page(&cache->spare), cache->page_bytes);
}

void free_cache(Cache *cache) {
    for (int handle = 0; handle < cache->input_capacity; handle++) free_input(cache, handle);
    free_spare_pages(cache);
    free(cache->inputs);
}
