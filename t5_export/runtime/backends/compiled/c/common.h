// Sizes, arithmetic and error reporting that every file uses.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "t5.h"

enum {
    LINE = 64,           // Bytes in a cache line.
    PAGE = 16,           // Tokens in a page of a cache.
    MAX_SLOTS = 1024,    // Decoder rows of one input.
    MAX_LENGTH = 65536,  // Tokens of one sequence.
    MAX_WIDTH = 65536,   // Of a product's input. Its int8 sums then fit 32 bits.
    MAX_HEAD = 256,      // Channels of one attention head.
};

#define INLINE static inline __attribute__((always_inline))
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))
#define TRY(call)                             \
    do {                                      \
        Status status_ = (call);              \
        if (status_ != T5_OK) return status_; \
    } while (0)
// Always on: it is better to stop than to answer from the wrong memory. <assert.h> would put the paths of the
// machine that built the library into every export.
#define ASSERT(invariant) (__builtin_expect(!(invariant), 0) ? abort_for(#invariant, __func__) : (void)0)

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int parts_of(int size, int part) { return (size + part - 1) / part; }
INLINE int round_up(int size, int part) { return parts_of(size, part) * part; }
INLINE bool is_below(int64_t value, int64_t end) { return 0 <= value && value < end; }

// Keeps the message for t5_error, and returns `status`.
Status fail(Status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
Status fail_for_memory(void);
_Noreturn void abort_for(const char *invariant, const char *function);
