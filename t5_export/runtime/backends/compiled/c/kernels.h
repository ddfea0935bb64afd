// The arithmetic. kernels/ has each operation, written once over vectors; isa/ has each instruction set's
// vectors.
//
// No kernel lets a row's result depend on the rows beside it, or on how the work is split: integer sums are
// exact, and each float sum is taken in one order, whatever the shape of the tile.
#pragma once
#include "common.h"

enum {
    PANEL = 16,         // Columns of a matrix that share a cache line.
    STRIP = 4 * PANEL,  // The most columns that one call of a product makes.
    BLOCK = 32,         // Rows of an int4 matrix that share a scale.
    BLOCK_LINES = BLOCK / 8,
    NIBBLE_ZERO = 8,
    DEPTH_STEP = 64,  // A product can be cut by depth at multiples of this many lines.
    TILE_KEYS = 32,   // See isa/amx_attention.h.
    GROUP_LINES = 8,  // See isa/avx2_narrow_sums.h.
};

// A matrix is [panel][line][16 columns][4 bytes], so one line holds this many of its rows:
typedef enum {
    FLOAT32,    // 1
    BFLOAT16,   // 2, for float32 weights whose low halves are all zero
    INT8,       // 4
    INT4,       // 8: the low halves of the bytes, and then the high ones. Each is a level plus 8
    ESTIMATES,  // As INT4, with one scale for a whole column
} Precision;

typedef struct Updates Updates;  // See adapters.h.

typedef struct {
    Precision precision;
    int rows, columns, lines;  // Zeros pad the lines, and pad the columns to whole strips.
    // INT8 or INT4, for a matrix that meets mostly zeros. It is [strip][line][4 bytes][16 columns][4 panels]
    // instead, so that a cache line holds a whole row of a strip, or two. Its products are not cut by
    // columns.
    bool is_by_rows;
    // INT4: every scale is a bfloat16, so a line holds two blocks', as a BFLOAT16 line holds two rows.
    bool has_short_scales;
    uint8_t *panels;
    size_t panel_bytes;
    float *scales;      // [column], or for INT4 [panel][block][16]
    int32_t *sums;      // INT8: of each column's levels
    float *bias;        // Or NULL.
    float *balance;     // Multiplies the input. Or NULL.
    bool may_saturate;  // INT8: two neighbouring products can overflow 16 bits.
    // INT8, if the kernels measure it: [panel][group][32], and [panel][group][2].
    int16_t *group_sums;
    uint16_t *group_limits;
    const Updates *updates;  // The adapters', or NULL.
} Matrix;

// Two thin matrices, whose product is an adapter's update. Their ranks go in groups, as `next_ranks` says.
typedef struct {
    Precision precision;  // FLOAT32, or BFLOAT16 with two neighbouring ranks in each word.
    int inputs, columns, rank;
    // For each group, [panel of inputs][line][16] and then [panel of columns][line][16]. Zeros pad them.
    const uint8_t *packed;
} LowRank;

enum { FEW_RANKS = 2, MANY_RANKS = 8 };
INLINE int next_ranks(int left) { return left >= MANY_RANKS ? MANY_RANKS : FEW_RANKS; }

// The rows that are multiplied by a matrix.
typedef struct {
    float *values;
    size_t values_stride;
    uint8_t *levels;  // For INT8 they are unsigned, around `zero`. For the 4-bit matrices they are signed.
    float *scales;    // [row], or for INT4 [row][block]
    int32_t *sums;    // Of the levels, likewise. For INT4 they are times -NIBBLE_ZERO.
    size_t stride;    // Of `levels` and of `live`.
    int zero;
    float least_peak;
    // Then `live` lists, for each row, the matrix's rows that meet anything but zeros; for BFLOAT16, its
    // lines.
    bool is_sparse;
    union {
        uint16_t *live;
        uint16_t *terms;  // Otherwise, if the kernels split rows: [row][3][stride] bfloat16s.
    };
    int *live_before, live_marks;  // [row][live_marks]: how many of those lie before each DEPTH_STEP.
    uint16_t *group_squares;       // [row][stride / 16], if the kernels measure rows.
} Operand;

typedef struct {
    const Matrix *matrix;
    const Operand *input;
    float *out;  // Its rows have room for whole strips.
    size_t stride;
    bool adds;  // To what `out` holds.
    // Keeps the sums from one part to the next, if the product is cut by depth. It is `out` unless that
    // `adds`.
    float *carried;
    size_t carried_stride;
} Product;

// Some of a product. Its columns are a strip, or whole panels of one. Parts of the same rows and columns are
// run in the order of their lines.
typedef struct {
    int row, rows, column, columns, line, lines;
} Part;

// Of an INT4 panel.
INLINE size_t scale_lines(const Matrix *matrix) {
    return parts_of(matrix->lines / BLOCK_LINES, 1 + matrix->has_short_scales);
}

INLINE int entries_in_a_line(const Matrix *matrix) {
    return matrix->precision == INT8 ? 4 : matrix->precision == INT4 ? 8 : 1;
}

typedef void Multiply(const Product *product, Part part);

INLINE Part whole_strip(const Matrix *matrix, int rows, int strip) {
    return (Part){0, rows, strip * STRIP, STRIP, 0, matrix->lines};
}

// A page holds 16 tokens' keys and values, for each layer and key-value head. See `head_bytes`.
typedef struct Page {
    struct Page *next;  // While it is in nobody's cache.
    int references;
    int slid_references;  // Those of them whose window has left it behind.
    int64_t *trimmed_in;  // The count that it is in, once its windowed layers have been freed. Or NULL.
    int32_t ids[PAGE];
    _Alignas(LINE) char heads[];
} Page;

// One head of one layer, in some sequence's pages.
typedef struct {
    Page *const *pages;
    size_t offset;
    int size;
    bool is_rounded;  // To levels of 16 bits, with a step for each key and each value. Or else float32.
} HeadCache;

// In floats, a head is keys [size][16] and values [16][padded size]. In levels it is the keys' steps [16],
// the values' steps [16], keys [size / 2][16][2] and values [8][padded size][2].
INLINE size_t keys_offset(bool is_rounded) { return is_rounded ? 2 * LINE : 0; }
INLINE size_t values_offset(int size, bool is_rounded) {
    return keys_offset(is_rounded) + (size >> is_rounded) * LINE;
}
INLINE size_t filled_bytes(int size, bool is_rounded, int tokens) {
    return values_offset(size, is_rounded) +
           ((tokens + is_rounded) >> is_rounded) * round_up(size, PANEL) * 4;
}
INLINE size_t head_bytes(int size, bool is_rounded) { return filled_bytes(size, is_rounded, PAGE); }
INLINE char *head_in(const HeadCache *cache, int position) {
    return cache->pages[position / PAGE]->heads + cache->offset;
}

// A head's biases go by a key's place less the query's, from -reach - 16 to reach + 16.
INLINE size_t bias_stride(int reach) { return 2 * (reach + PAGE) + 1; }

typedef struct {
    HeadCache cache;
    int count;
    int before, after;  // A query sees this many on each side of its own place.
    int block;          // If not 0, a key stands for this many positions, and the last for all that are left.
    const float *bias;  // [head][bias_stride], or NULL.
} Keys;

// The keys from `start` up to `end`.
typedef struct {
    int start, end;
} Range;

// Neighbouring tokens' queries, of the heads that share one key-value head.
typedef struct {
    Keys keys[2];  // One softmax covers both. The second may have none.
    const float *queries;
    float *out;
    size_t query_stride, out_stride;  // From token to token. A token's heads lie side by side.
    int tokens, heads;
    int position;  // Of the first token.
    float cap;     // Of the scores, or 0.
    int reach;
    HeadCache next;   // What this thread is likely to read next, which is fetched meanwhile,
    Range next_keys;  // and how much of it.
} Attention;

typedef void Store(const HeadCache *cache, int position, int count, const float *keys, const float *values,
                   size_t stride);
typedef void Attend(const Attention *attention);

typedef struct {
    const float *weight, *bias;  // A norm with a bias subtracts the mean.
    float epsilon;
    int width;
} Norm;

typedef struct {
    float step;          // From one level to the next.
    float length, lost;  // Of the weights, and of what rounding took from them.
} Rounded;

// Of a strip's scores.
typedef struct {
    float peak;  // NaN if any is.
    float sum;   // Of exp(score - peak), within 0.00001 of itself.
} Summary;

// All of these may read and write up to a vector past the end of a row.
typedef struct {
    void (*normalize)(const Norm *norm, const float *x, int width, float *out);
    void (*activate)(Activation activation, bool is_gated, float *x, int width);
    void (*scale)(const float *x, const float *factors, int width, float *out);
    void (*round)(const Matrix *matrix, const Operand *input, int row);
    Store *store;
    Attend *attend;
    void (*cap)(float *scores, int count, float cap);  // It leaves alone what is not finite.
    Multiply *multiply;                                // FLOAT32 and BFLOAT16.
    void (*add_low_rank)(const LowRank *update, const float *x, float *out);
    float (*dot_levels)(const float *x, const int8_t *levels, int width);
    // Writes (levels x scale - center) x factors as one token of an ESTIMATES matrix.
    Rounded (*estimate)(const int8_t *levels, float scale, const float *center, const float *factors,
                        int width, uint8_t *first_line);
    float (*peak)(const float *strip);  // NaN if any score is.
    // Stores the sum of two parts of a strip's scores and of its bias.
    Summary (*add_up)(const float *first, const float *second, const float *bias, float *strip);
    float (*sum_exp)(const float *strip, float peak);  // Of each score less the peak.
    // A bit for each score that is at least `floor` once `reach` times its error is added.
    uint64_t (*reaching)(const float *strip, const float *errors, float reach, float floor);
    // How far the sum of exp(score - peak) can be off, over the scores that are not `reaching` the floor.
    float (*doubt)(const float *scores, const float *errors, int count, float reach, float floor, float peak);
    void (*weigh)(const float *scores, int count, float peak, float temperature, float *weights);
} FloatKernels;

// The shapes of a thread's tile registers, as the CPU stores them.
typedef struct {
    uint8_t bytes[64];
} TileConfig;

typedef struct {
    const char *name;
    const FloatKernels *floats;  // NULL if the compiler could not build this set.
    Multiply *multiply_int8, *multiply_int4, *multiply_estimates;
    // What this set's INT8 product needs to know of a packed strip, and of a rounded row. Or NULL.
    void (*measure_strip)(const Matrix *matrix, int strip);
    void (*measure_row)(const Matrix *matrix, const Operand *input, int row);
    // If the set has a BFLOAT16 product of its own, and what that needs of a row.
    Multiply *multiply_bfloat16;
    void (*split_row)(const Matrix *matrix, const Operand *input, int row);
    // If the set reshapes the tile registers: the caller's thread gets its own shapes back.
    void (*save_tiles)(TileConfig *config);
    void (*restore_tiles)(const TileConfig *config);
    // Or NULL. They round to bfloat16, in a layout of their own, and need a head size that TILE_KEYS divides.
    Store *store_for_tiles;
    Attend *attend_in_tiles;
} Kernels;

extern const Kernels generic_kernels, avx2_kernels, avx_vnni_kernels, avx512_vnni_kernels, amx_kernels,
    neon_dot_kernels, neon_i8mm_kernels;
extern const FloatKernels avx2_floats, avx512_floats, neon_floats;

INLINE Multiply *multiplier(const Kernels *kernels, Precision precision) {
    if (precision == INT8) return kernels->multiply_int8;
    if (precision == INT4) return kernels->multiply_int4;
    if (precision == BFLOAT16 && kernels->multiply_bfloat16) return kernels->multiply_bfloat16;
    return precision == ESTIMATES ? kernels->multiply_estimates : kernels->floats->multiply;
}

// Fills in all that a product with this matrix needs of one row, from its values.
INLINE void round_for(const Kernels *kernels, const Matrix *matrix, const Operand *input, int row) {
    kernels->floats->round(matrix, input, row);
    if (matrix->group_sums && kernels->measure_row) kernels->measure_row(matrix, input, row);
    if (kernels->split_row) kernels->split_row(matrix, input, row);
}

// Why each better set that the CPU has was passed over.
typedef struct {
    char text[512];
} Note;

// The best set without tiles, up to `cap`, that this CPU and its system allow and that agrees with plain C.
// NULL for a bad name.
const Kernels *choose_kernels(const char *cap, Note *note);
// The set that adds tiles to `chosen` and reads the same packed weights, or else `chosen`. The right to use
// tiles enlarges every signal frame of the process for good, so it is asked for only if they `are_useful`.
const Kernels *with_tiles(const Kernels *chosen, const char *cap, bool are_useful, Note *note);
// On seeded data of awkward sizes.
bool agrees_with_plain_c(const Kernels *kernels, unsigned seed);
