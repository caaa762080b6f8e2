// Matrix products, in blocks that suit the caches.

// For a left matrix that is dense down its columns: each tile's rows, side by side at each depth.
static void pack_columns(float *to, const Matrix left, i64 rows, i64 depth) {
    for (i64 k = 0; k < depth; k++) {
        i64 row = 0;
        for (; row + ROWS <= rows; row += ROWS)
            __builtin_memcpy(to + row * depth + k * ROWS, left.at(row, k), 4 * ROWS);
        for (i64 r = 0; row + r < rows; r++) to[row * depth + k * ROWS + r] = left(row + r, k);
    }
}

// One tile of `p`. What is ragged or not dense goes through a copy.
template <bool PAIRS>
INLINE void tile_at(const Product &p, Tile &tile, i64 row, i64 column, i64 rows, i64 columns) {
    const int vectors = vectors_for(columns), height = rows > FEW_ROWS ? ROWS : FEW_ROWS;
    const bool is_whole = rows == height && columns == vectors * LANES;
    alignas(64) float spare[3][ROWS * WIDTH];
    auto lines = [&](const Matrix &matrix, float *copy) __attribute__((always_inline)) -> Lines {
        if (is_whole && matrix.across == 4) return {matrix.at(row, column), matrix.down};
        if (!matrix.down) return {packed(copy, vectors * LANES, matrix.from(0, column), 1, columns).at, 0};
        __builtin_memset(copy, 0, sizeof spare[0]);
        return packed(copy, vectors * LANES, matrix.from(row, column), rows, columns);
    };
    const bool is_direct = is_whole && p.out.across == 4;
    tile.from = p.bias.first == (char *)ZEROS ? Lines{p.bias.first, 0} : lines(p.bias, spare[0]);
    if (p.finish > RELU) tile.beside = lines(p.beside, spare[1]);
    tile.to = is_direct ? Lines{p.out.at(row, column), p.out.down} : Lines{(char *)spare[2], 4 * WIDTH};
    height == ROWS ? multiply<ROWS, PAIRS>(tile, vectors) : multiply<FEW_ROWS, PAIRS>(tile, vectors);
    for (i64 r = 0; !is_direct && r < rows; r++)
        for (i64 c = 0; c < columns; c++) p.out(row + r, column + c) = spare[2][r * WIDTH + c];
}

// At most DEPTH deep. As much of `right` as fits the nearest cache is used for all rows before the next.
template <bool PAIRS>
static void shallow_product(const Product p, const float *packed_left) {
    alignas(64) float panels[DEPTH * WIDTH];
    const i64 together = DEPTH / p.depth * WIDTH;
    // With few rows, each number of `right` is read only once.
    const bool is_in_place = p.rows <= 2 * ROWS && p.right.across == 4;
    int evenly[DEPTH];
    for (i64 k = 0; k < p.depth; k++) evenly[k] = k * (packed_left ? 4 * ROWS : p.left.across);
    Tile tile = {{}, p.depth_at ? p.depth_at : evenly, p.depth};
    tile.finish = p.finish;
    for (i64 first = 0; first < p.columns; first += together) {
        const i64 end = smaller(first + together, p.columns);
        Lines right[DEPTH];
        for (i64 j = first, index = 0; j < end; j += WIDTH, index++) {
            const i64 n = smaller<i64>(WIDTH, end - j), width = vectors_for(n) * LANES;
            float *panel = panels + index * p.depth * WIDTH;
            right[index] = is_in_place && n == width ? Lines{p.right.at(0, j), p.right.down}
                                                     : packed(panel, width, p.right.from(0, j), p.depth, n);
        }
        for (i64 i = 0, rows; i < p.rows; i += rows) {
            rows = smaller<i64>(ROWS, p.rows - i);
            UNROLLED for (int r = 0; r < ROWS; r++) {
                const i64 own = smaller<i64>(r, rows - 1);
                if (packed_left)
                    tile.left[r] = (char *)(packed_left + i * p.depth + own);
                else
                    tile.left[r] = p.left_row(i + own);
            }
            for (i64 j = first, index = 0; j < end; j += WIDTH, index++) {
                tile.right = right[index];
                tile_at<PAIRS>(p, tile, i, j, rows, smaller<i64>(WIDTH, end - j));
            }
        }
    }
}

template <bool PAIRS>
static void matmul(const Instruction &it, Slots slots) {
    alignas(64) float packed_left[ROWS_AT_ONCE * DEPTH];
    for (i64 batch = 0; batch < it.size[0]; batch++) {
        const Product whole = product_in(it, slots, batch);
        // Columns that lie far apart would crowd into a few of the cache's sets.
        const bool packs = whole.left.down == 4 && whole.left.across > 256 && whole.columns > 4 * WIDTH;
        const bool has_rows = whole.left_offset(1 % whole.depth) - whole.left_offset(0) == 4;
        const i64 most_rows = packs || (it.may_be_sparse && !has_rows) ? ROWS_AT_ONCE : 2 * ROWS_AT_ONCE;
        for (i64 i = 0; i < whole.rows; i += most_rows)
            for (i64 k = 0; k < whole.depth; k += DEPTH) {
                const Product part = {
                    whole.out.from(i, 0),
                    whole.left.from(i, k),
                    whole.right.from(k, 0),
                    (k ? whole.out : whole.bias).from(i, 0),
                    whole.beside.from(i, 0),
                    smaller(most_rows, whole.rows - i),
                    whole.columns,
                    smaller<i64>(DEPTH, whole.depth - k),
                    k + DEPTH < whole.depth ? COPY : whole.finish,
                    whole.row_at ? whole.row_at + i : nullptr,
                    whole.row_at ? whole.depth_at + k : nullptr,
                };
                if (it.may_be_sparse && sparse_product(part, packed_left)) continue;
                if (packs) pack_columns(packed_left, part.left, part.rows, part.depth);
                shallow_product<PAIRS>(part, packs ? packed_left : nullptr);
            }
    }
}

// A product with a few columns, whose vectors lie along the depth. That is whole vectors, and dense on the
// left.
static void dots(const Instruction &it, Slots slots) {
    alignas(64) float columns[MOST_DOTTED];
    for (i64 batch = 0; batch < it.size[0]; batch++) {
        const Product p = product_in(it, slots, batch);
        const Lines right =
            packed(columns, p.depth, {p.right.first, p.right.across, p.right.down}, p.columns, p.depth);
        for (i64 i = 0; i < p.rows; i += 4)
            for (i64 j = 0; j < p.columns; j++) {
                const Vector *left[4], *column = right[j];
                Vector sums[4] = {};
                UNROLLED for (int r = 0; r < 4; r++) left[r] =
                    (Vector *)p.left.at(smaller(i + r, p.rows - 1), 0);
                for (i64 v = 0; v < p.depth / LANES; v++)
                    UNROLLED for (int r = 0; r < 4; r++) sums[r] += left[r][v] * column[v];
                Four square[4];
                UNROLLED for (int r = 0; r < 4; r++) square[r] = folded(sums[r]);
                transpose(square);
                const Four totals = (square[0] + square[1]) + (square[2] + square[3]);
                for (i64 r = 0; r < 4 && i + r < p.rows; r++)
                    p.out(i + r, j) = finished(p.finish, totals[r] + p.bias(i + r, j), p.beside(i + r, j));
            }
    }
}
