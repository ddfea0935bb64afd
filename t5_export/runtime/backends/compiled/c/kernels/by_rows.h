// What the products share for a matrix that `is_by_rows`.
#pragma once
#include "tiles.h"

enum {
    PIECE_LINES = 2 * DEPTH_STEP,  // 32 KB of a strip, which stay in a core's nearest cache.
    PIECE_ROWS = 4,  // Laying a piece out takes as many instructions as multiplying that many rows by it.
};

INLINE const uint8_t *first_row_of(const Matrix *matrix, Part part) {
    return matrix->panels + part.column / PANEL * matrix->panel_bytes + (size_t)part.line * 4 * LINE;
}

// The low 16 bits of each lane of both, and then the high ones.
INLINE void interleave_halves(Words a, Words b, Words out[2]) {
    out[0] = (a & 0xFFFF) | b << 16;
    out[1] = a >> 16 | (b & 0xFFFF0000);
}

// Makes the four panels' lines out of a line's four rows.
INLINE void transpose_rows(const uint8_t *rows, uint8_t *line, size_t panel_bytes) {
    UNROLLED (v, PER_PANEL) {
        Words w[4], even[2], odd[2];
        UNROLLED (i, 4) w[i] = (Words)load_ints(rows + i * LINE + v * sizeof *w);
        interleave_halves(w[0], w[2], even), interleave_halves(w[1], w[3], odd);
        UNROLLED (i, 2) {
            w[2 * i] = (even[i] & 0x00FF00FF) | (odd[i] << 8 & 0xFF00FF00);
            w[2 * i + 1] = (even[i] >> 8 & 0x00FF00FF) | (odd[i] & 0xFF00FF00);
        }
        UNROLLED (p, 4) store(line + p * panel_bytes + v * sizeof *w, (Floats)w[p]);
    }
}

// Where more than `sixteenths` of its rows are live, the matrix is laid out in panels, a piece at a time.
static void multiply_by_rows(const Product *product, Part part, int sixteenths, Multiply *multiply_live,
                             Multiply *multiply_panels) {
    if (is_sparse_enough(product, part, sixteenths * (part.rows + PIECE_ROWS)))
        return multiply_live(product, part);
    _Alignas(LINE) uint8_t panels[STRIP / PANEL][PIECE_LINES][LINE];
    const uint8_t *rows = first_row_of(product->matrix, part);
    Matrix matrix = *product->matrix;
    matrix.is_by_rows = false, matrix.panel_bytes = sizeof *panels;
    Product piece = *product;
    piece.matrix = &matrix;
    for (int end = part.line + part.lines; part.line < end; part.line += PIECE_LINES) {
        part.lines = min(end - part.line, PIECE_LINES);
        for (int line = 0; line < part.lines; line++, rows += 4 * LINE) {
            UNROLLED (i, 4) prefetch(rows, sizeof panels + i * LINE);
            transpose_rows(rows, panels[0][line], sizeof *panels);
        }
        // Only this piece of it is read.
        matrix.panels =
            (uint8_t *)((uintptr_t)panels - part.column / PANEL * sizeof *panels - (size_t)part.line * LINE);
        multiply_panels(&piece, part);
    }
}
