// The matrices of a product. Its sizes are batch, rows, columns and depth. The operands are the output, left,
// right, any two tables of offsets, and a bias or what a slope reads. Each result is summed in order of
// depth, however the work is divided.

constexpr int DEPTH = 256, WIDTH = MOST_VECTORS * LANES, ROWS_AT_ONCE = 22 * ROWS;
alignas(64) static const float ZEROS[64] = {};  // for an operand that is left out

// These are passed by value, or the compiler would read their fields again after each store.
struct Matrix {
    char *first;
    i64 down, across;
    char *at(i64 row, i64 column) const { return first + row * down + column * across; }
    float &operator()(i64 row, i64 column) const { return *(float *)at(row, column); }
    Matrix from(i64 row, i64 column) const { return {at(row, column), down, across}; }
};

struct Product {
    Matrix out, left, right, bias, beside;
    i64 rows, columns, depth;
    int finish;
    const int *row_at, *depth_at;  // for MATMUL_OF_WINDOWS: left's offsets, in place of strides

    const char *left_row(i64 row) const { return left.first + (row_at ? row_at[row] : row * left.down); }
    i64 left_offset(i64 k) const { return depth_at ? depth_at[k] : k * left.across; }
};

static Product product_in(const Instruction &it, Slots slots, i64 batch) {
    auto matrix = [&](int o, int down, int across) -> Matrix {
        const Operand &own = it.operand[o];
        return {address(own, slots) + batch * own.stride[0], own.stride[down], own.stride[across]};
    };
    const int needed = it.operation == MATMUL_OF_WINDOWS ? 5 : 3;
    const Matrix none = {(char *)ZEROS, 0, 0}, last = it.count > needed ? matrix(needed, 1, 2) : none;
    auto table = [&](int o) { return o < needed ? (const int *)address(it.operand[o], slots) : nullptr; };
    const bool is_bias = it.finish <= RELU;
    return {matrix(0, 1, 2),
            matrix(1, 1, 3),
            matrix(2, 3, 2),
            is_bias ? last : none,
            is_bias ? none : last,
            it.size[1],
            it.size[2],
            it.size[3],
            it.finish,
            table(3),
            table(4)};
}

INLINE int vectors_for(i64 columns) { return columns > 2 * LANES ? MOST_VECTORS : columns > LANES ? 2 : 1; }

// A dense copy, whose rows are padded with zeros to `width` floats.
static Lines packed(float *to, i64 width, const Matrix from, i64 rows, i64 columns) {
    i64 row = 0;
    if (columns < width) __builtin_memset(to, 0, 4 * rows * width);
    if (from.across == 4 && columns == width)
        for (; row < rows; row++)
            for (i64 c = 0; c < width; c += LANES)
                *(Vector *)&to[row * width + c] = *(Vector *)from.at(row, c);
    if (from.down == 4 && columns % 4 == 0)
        for (; row + 4 <= rows; row += 4)
            for (i64 c = 0; c < columns; c += 4) {
                Four square[4];
                UNROLLED for (int i = 0; i < 4; i++) square[i] = *(Four *)from.at(row, c + i);
                transpose(square);
                UNROLLED for (int i = 0; i < 4; i++) * (Four *)&to[(row + i) * width + c] = square[i];
            }
    for (; row < rows; row++)
        for (i64 c = 0; c < columns; c++) to[row * width + c] = from(row, c);
    return {(char *)to, 4 * width};
}
