#include "matrix.h"

#include <string.h>

enum { TILE_ROWS = 32, TILE_DEPTH = 64 };  // AMX reads an operand in whole tiles.

static int lines_of(Precision precision, int rows) {
    if (precision == FLOAT32 || precision == BFLOAT16) return precision == FLOAT32 ? rows : rows / 2;
    if (precision == INT4) return round_up(rows, BLOCK) / 8;
    return round_up(rows, TILE_DEPTH) / (precision == INT8 ? 4 : 8);
}

static uint32_t *line_at(const Matrix *matrix, int column, int line) {
    return (uint32_t *)(matrix->panels + ((size_t)(column / PANEL) * matrix->lines + line) * LINE);
}

static uint32_t bits_of(const float *value) {
    uint32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits;
}

static bool are_bfloat16s(const float *values, int rows, int columns) {
    uint32_t seen = 0;
    for (int row = 0; row < rows && !(seen & 0xFFFF); row++)
        for (int column = 0; column < columns; column++)
            seen |= bits_of(values + (size_t)row * columns + column);
    return !(seen & 0xFFFF);
}

Precision float_precision(const float *values, int rows, int columns) {
    return rows % 2 == 0 && are_bfloat16s(values, rows, columns) ? BFLOAT16 : FLOAT32;
}

static void add_measures(Matrix *matrix, Arena *arena) {
    size_t groups = (size_t)round_up(matrix->columns, STRIP) / PANEL * (matrix->lines / GROUP_LINES);
    matrix->group_limits = arena_take(arena, groups * 2 * sizeof(uint16_t));
    matrix->group_sums = arena_take(arena, groups * LINE);
}

Matrix new_matrix(Arena *arena, const Kernels *kernels, Precision precision, int rows, int columns,
                  const Stored *stored) {
    Matrix matrix = {
        .precision = precision, .rows = rows, .columns = columns, .lines = lines_of(precision, rows)};
    matrix.is_by_rows = precision >= INT8 && stored->meets_zeros;
    matrix.has_short_scales =
        precision == INT4 && are_bfloat16s(stored->scales, columns, parts_of(rows, BLOCK));
    matrix.panel_bytes = (size_t)matrix.lines * LINE;
    size_t panels = round_up(columns, STRIP) / PANEL;
    if (precision >= INT8)
        matrix.scales = arena_take(arena, panels * (precision == INT4 ? scale_lines(&matrix) : 1) * LINE);
    if (precision == INT8) matrix.sums = arena_take(arena, panels * LINE);
    matrix.panels = arena_take(arena, panels * matrix.panel_bytes);
    if (precision == INT8 && !matrix.is_by_rows && kernels->measure_strip) add_measures(&matrix, arena);
    return matrix;
}

// One row of a strip, with zeros past the matrix's last column.
static void read_floats(const Matrix *matrix, const Stored *stored, int row, int first,
                        uint32_t bits[STRIP]) {
    const float *values = stored->values;
    int count = min(matrix->columns - first, STRIP);
    if (count < STRIP) memset(bits, 0, STRIP * sizeof *bits);
    if (!stored->is_transposed)
        memcpy(bits, values + (size_t)row * matrix->columns + first, count * sizeof *bits);
    for (int i = 0; stored->is_transposed && i < count; i++)
        bits[i] = bits_of(values + (size_t)(first + i) * matrix->rows + row);
}

static void put_line(const Matrix *matrix, int first, int line, const uint32_t words[STRIP]) {
    for (int i = 0; i < STRIP; i += PANEL) memcpy(line_at(matrix, first + i, line), words + i, LINE);
}

static void pack_floats(const Matrix *matrix, const Stored *stored, int first) {
    for (int line = 0; line < matrix->lines; line++) {
        uint32_t words[STRIP], second[STRIP];
        read_floats(matrix, stored, matrix->precision == FLOAT32 ? line : 2 * line, first, words);
        if (matrix->precision == BFLOAT16) {
            read_floats(matrix, stored, 2 * line + 1, first, second);
            for (int i = 0; i < STRIP; i++) words[i] = words[i] >> 16 | second[i];
        }
        put_line(matrix, first, line, words);
    }
}

static void put_rows(const Matrix *matrix, int first, int line, int8_t w[4][STRIP]) {
    int8_t(*to)[PANEL][STRIP / PANEL] = (void *)line_at(matrix, first, 4 * line);
    for (int row = 0; row < 4; row++)
        for (int i = 0; i < PANEL; i++)
            for (int p = 0; p < STRIP / PANEL; p++) to[row][i][p] = w[row][p * PANEL + i];
}

// Times levels of up to 255, two weights fit 16 bits if their sum is within 128.
static bool pack_int8(const Matrix *matrix, const Stored *stored, int first) {
    int count = min(matrix->columns - first, STRIP);
    int32_t sums[STRIP] = {0};
    int16_t too_large[STRIP] = {0};
    for (int line = 0; line < matrix->lines; line++) {
        int8_t w[4][STRIP] = {0};
        uint32_t words[STRIP];
        for (int i = 0; i < min(matrix->rows - 4 * line, 4); i++) {
            const int8_t *row =
                (const int8_t *)stored->values + (size_t)(4 * line + i) * matrix->columns + first;
            count == STRIP ? memcpy(w[i], row, STRIP) : memcpy(w[i], row, count);
        }
        for (int i = 0; i < STRIP; i++) {
            int16_t low = w[0][i] + w[1][i], high = w[2][i] + w[3][i];
            too_large[i] |= (low > 128) | (low < -128) | (high > 128) | (high < -128);
            sums[i] += (int16_t)(low + high);
            words[i] = (uint8_t)w[0][i] | (uint8_t)w[1][i] << 8 | (uint8_t)w[2][i] << 16 |
                       (uint32_t)(uint8_t)w[3][i] << 24;
        }
        if (matrix->is_by_rows)
            put_rows(matrix, first, line, w);
        else
            put_line(matrix, first, line, words);
    }
    bool may_saturate = false;
    for (int i = 0; i < STRIP; i++) {
        // The stored scale includes the step of an input that is rounded to 127 levels.
        matrix->scales[first + i] = i < count ? stored->scales[first + i] * 127 : 0;
        matrix->sums[first + i] = sums[i];
        may_saturate |= too_large[i];
    }
    return may_saturate;
}

// The four nibbles of 16 bits, one to a byte.
static uint32_t spread(uint32_t nibbles) {
    uint32_t pairs = (nibbles | nibbles << 8) & 0x00FF00FF;
    return (pairs | pairs << 4) & 0x0F0F0F0F;
}

static void pack_int4(const Matrix *matrix, const Stored *stored, int first) {
    size_t blocks = parts_of(matrix->rows, BLOCK);
    for (int column = first; column < first + STRIP; column++) {
        bool is_real = column < matrix->columns;
        for (int line = 0; line < matrix->lines; line++) {
            uint32_t eight = 0;
            if (is_real)
                memcpy(&eight, (const uint8_t *)stored->values + ((size_t)column * matrix->lines + line) * 4,
                       4);
            uint32_t word = spread(eight & 0xFFFF) | spread(eight >> 16) << 4;
            uint8_t *rows =
                (uint8_t *)line_at(matrix, first, 4 * line) + column % PANEL * 4 + column % STRIP / PANEL;
            if (!matrix->is_by_rows) line_at(matrix, column, line)[column % PANEL] = word;
            for (int i = 0; matrix->is_by_rows && i < 4; i++) rows[i * LINE] = word >> 8 * i;
        }
        uint32_t *scales =
            (uint32_t *)matrix->scales + column / PANEL * scale_lines(matrix) * PANEL + column % PANEL;
        for (size_t block = 0; block < blocks; block++) {
            uint32_t bits = is_real ? bits_of(stored->scales + column * blocks + block) : 0;
            if (!matrix->has_short_scales)
                scales[block * PANEL] = bits;
            else
                scales[block / 2 * PANEL] = block % 2 ? scales[block / 2 * PANEL] | bits : bits >> 16;
        }
    }
}

bool pack_strip(const Matrix *matrix, const Stored *stored, int strip) {
    if (matrix->precision == INT8) return pack_int8(matrix, stored, strip * STRIP);
    (matrix->precision == INT4 ? pack_int4 : pack_floats)(matrix, stored, strip * STRIP);
    return false;
}

void read_column(const Matrix *matrix, int column, float *out) {
    for (int line = 0; line < matrix->lines; line++) {
        uint32_t word = line_at(matrix, column, line)[column % PANEL],
                 pair[] = {word << 16, word & 0xFFFF0000};
        if (matrix->precision == FLOAT32)
            memcpy(out + line, &word, sizeof word);
        else
            memcpy(out + 2 * line, pair, sizeof pair);
    }
}

// An odd number of cache lines, so that the rows of a tile do not evict each other.
static size_t stride_for(int width) { return round_up(width, 2 * LINE) + LINE; }

static int marks_for(int width) { return parts_of(width, DEPTH_STEP) + 1; }

Operand new_operand(Arena *arena, int rows, int width) {
    size_t blocks = (size_t)rows * parts_of(width, BLOCK);
    return (Operand){
        .scales = arena_take(arena, blocks * sizeof(float)),
        .sums = arena_take(arena, blocks * sizeof(int32_t)),
        .live_before = arena_take(arena, rows * marks_for(width) * sizeof(int)),
        .group_squares = arena_take(arena, rows * (stride_for(width) / 16) * sizeof(uint16_t)),
        .levels = arena_take(arena, (rows + TILE_ROWS) * stride_for(width)),
        .terms = arena_take(arena, 3 * (rows + TILE_ROWS) * stride_for(width) * sizeof(uint16_t)),
    };
}

Operand operand_for(const Matrix *matrix, Operand room, float *values, size_t values_stride) {
    room.values = values, room.values_stride = values_stride, room.stride = stride_for(matrix->rows);
    room.zero = 128, room.least_peak = 1e-20f, room.is_sparse = false;
    room.live_marks = marks_for(matrix->rows);
    return room;
}
