#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "common.h"

static _Thread_local char message[256];

const char *t5_error(void) { return message; }

Status fail(Status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

Status fail_for_memory(void) { return fail(T5_NO_MEMORY, "there is not enough memory"); }

void abort_for(const char *invariant, const char *function) {
    fprintf(stderr, "t5_export has a bug, please report it: %s is false in %s\n", invariant, function);
    abort();
}
