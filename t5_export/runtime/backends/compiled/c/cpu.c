// Which instruction sets this CPU has and its operating system allows, and the choice among them.
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "kernels.h"

typedef enum { GENERIC, AVX2, AVX_VNNI, AVX512_VNNI, AMX, NEON_DOT, NEON_I8MM, SET_COUNT } InstructionSet;

static const Kernels *const sets[SET_COUNT] = {&generic_kernels,     &avx2_kernels, &avx_vnni_kernels,
                                               &avx512_vnni_kernels, &amx_kernels,  &neon_dot_kernels,
                                               &neon_i8mm_kernels};
// The first releases that can build each set.
static const char *const compilers[SET_COUNT] = {
    [AVX2] = "gcc 5 or clang 4",  [AVX_VNNI] = "gcc 11 or clang 12", [AVX512_VNNI] = "gcc 8 or clang 6",
    [AMX] = "gcc 11 or clang 12", [NEON_DOT] = "gcc 8 or clang 8",   [NEON_I8MM] = "gcc 10 or clang 11"};

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    unsigned a, b, c, d;
} Leaf;

static Leaf cpuid(unsigned leaf, unsigned subleaf) {
    Leaf found = {0};
    __get_cpuid_count(leaf, subleaf, &found.a, &found.b, &found.c, &found.d);
    return found;
}

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the system saves when it switches threads.
static unsigned saved_registers(void) {
    unsigned low = 0, high;
    if (has(cpuid(1, 0).c, bit_OSXSAVE)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool cpu_has(InstructionSet set) {
    enum { HAS_AVX_VNNI = 1 << 4, HAS_AVX512_VNNI = 1 << 11, HAS_AMX = 3 << 24 | 1 << 22 };
    Leaf extended = cpuid(7, 0);
    bool avx2 = has(cpuid(1, 0).c, bit_AVX | bit_FMA | bit_F16C) && has(extended.b, bit_AVX2);
    bool avx512 = avx2 && has(extended.c, HAS_AVX512_VNNI) &&
                  has(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    if (set == AVX2) return avx2;
    if (set == AVX_VNNI) return avx2 && extended.a >= 1 && has(cpuid(7, 1).a, HAS_AVX_VNNI);
    if (set == AVX512_VNNI) return avx512;
    return set == AMX && avx512 && has(extended.d, HAS_AMX);
}

static const char *ask_for_tiles(void) {
#ifdef __linux__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0) return NULL;
    if (errno == ENOSPC)
        return "Linux refused tiles, since a thread's signal stack (sigaltstack) is too small for them: "
               "load the model before whatever sets that stack";
#endif
    return "the system refused tiles, which need Linux 5.16 and a sandbox that allows arch_prctl";
}

// Why the operating system does not allow the set, or NULL.
static const char *refusal(InstructionSet set) {
    enum { YMM = 0x6, ZMM = 0xE6, TILES = 3 << 17 };
    if (!has(saved_registers(), set == AMX ? ZMM | TILES : set == AVX512_VNNI ? ZMM : YMM))
        return "the operating system has not enabled its registers";
    return set == AMX ? ask_for_tiles() : NULL;
}
#else
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool cpu_has(InstructionSet set) {
    enum { HAS_I8MM = 1 << 13 };
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return false;
    return set == NEON_DOT || (set == NEON_I8MM && getauxval(AT_HWCAP2) & HAS_I8MM);
}
#elif defined(__aarch64__) && defined(__APPLE__)
static bool cpu_has(InstructionSet set) { return set == NEON_DOT; }
#else
static bool cpu_has(InstructionSet set) { return set == GENERIC; }
#endif

static const char *refusal(InstructionSet set) { return (void)set, NULL; }
#endif

// -1 for a bad name.
static int highest_under(const char *cap) {
    int set = SET_COUNT - 1;
    while (*cap && set >= 0 && strcmp(cap, sets[set]->name)) set--;
    return set;
}

// Always false.
static bool pass_over(InstructionSet set, const char *reason, const char *detail, Note *note) {
    size_t used = strlen(note->text);
    snprintf(note->text + used, sizeof note->text - used, "%s%s is not used: %s%s", used ? "; " : "",
             sets[set]->name, reason, detail);
    return false;
}

static bool can_use(InstructionSet set, Note *note) {
    if (!sets[set]->floats)
        return pass_over(set, "the library was built by a compiler older than ", compilers[set], note);
    const char *refused = refusal(set);
    if (refused) return pass_over(set, refused, "", note);
    return agrees_with_plain_c(sets[set], 1) ||
           pass_over(set, "it failed its check against plain C", "", note);
}

const Kernels *choose_kernels(const char *cap, Note *note) {
    int highest = highest_under(cap), best = SET_COUNT - 1;
    if (highest < 0) return NULL;
    *note->text = 0;
    while (best > highest && !cpu_has(best)) best--;
    if (best > highest) pass_over(best, "T5_EXPORT_ISA is ", cap, note);
    for (int set = highest; set > GENERIC; set--)
        if (set != AMX && cpu_has(set) && can_use(set, note)) return sets[set];
    return sets[GENERIC];
}

const Kernels *with_tiles(const Kernels *chosen, const char *cap, bool are_useful, Note *note) {
    if (highest_under(cap) < AMX || !cpu_has(AMX) || chosen != sets[AVX512_VNNI]) return chosen;
    if (!are_useful)
        pass_over(AMX, "this model has only float32 products, which its tiles cannot make", "", note);
    return are_useful && can_use(AMX, note) ? sets[AMX] : chosen;
}
