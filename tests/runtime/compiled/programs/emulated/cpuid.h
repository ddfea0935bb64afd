// Stands in for the compiler's header: the CPU has every x86 set, and a test plays the part of Linux.
#pragma once
#pragma GCC system_header
#include_next <cpuid.h>
#include <errno.h>
#include <unistd.h>

int tile_requests, tile_refusal;  // The errno with which a request fails, or 0.

#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
#define syscall(...) (tile_requests++, (errno = tile_refusal) ? -1 : 0)
__asm__(".macro xgetbv\n mov $-1, %eax\n .endm");
