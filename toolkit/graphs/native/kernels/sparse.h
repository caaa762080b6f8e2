// A product that skips the zeros of its left matrix. After a ReLU, half or more of the numbers are zero.
// Adding zero changes no sum, so it gives what the dense product does, unless `right` has NaN or infinity.

#ifdef __AVX2__
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int SIDE = 64;  // of the square of `right` that is in use; also the bits of a mask
constexpr int ACROSS = SIDE / LANES;
constexpr float MOST_DENSITY = LANES == 8 ? 0.6f : 0.25f;  // past it, the dense product is as fast

INLINE unsigned long long nonzero_bits(const float *values, i64 n) {
    unsigned long long bits = 0;
    i64 i = 0;
    for (; i + 8 <= n; i += 8)
        bits |= (unsigned long long)__builtin_ia32_movmskps256((Eight)(*(Eight *)(values + i) != 0)) << i;
    for (; i < n; i++) bits |= (unsigned long long)(values[i] != 0) << i;
    return bits;
}

// Whether `left` is dense along each block of the depth.
static bool has_dense_rows(const Product &p) {
    if (!p.depth_at) return p.left.across == 4;
    bool is_so = true;
    for (i64 k = 1; k < p.depth; k++) is_so &= k % SIDE == 0 || p.depth_at[k] == p.depth_at[k - 1] + 4;
    return is_so;
}

// Copies `left` into rows of DEPTH floats, if it is dense down each four rows.
static bool transposed_left(float *to, const Product p) {
    if (p.rows % 4 || p.depth % 4 || p.rows > ROWS_AT_ONCE) return false;
    for (i64 row = 0; row < p.rows; row++)
        if (row % 4 && p.left_row(row) != p.left_row(row - 1) + 4) return false;
    for (i64 first = 0; first < p.rows; first += 16)  // one line of the cache
        for (i64 k = 0; k < p.depth; k += 4)
            for (i64 row = first; row < smaller(first + 16, p.rows); row += 4) {
                Four square[4];
                UNROLLED for (int i = 0; i < 4; i++) square[i] =
                    *(Four *)(p.left_row(row) + p.left_offset(k + i));
                transpose(square);
                UNROLLED for (int i = 0; i < 4; i++) * (Four *)&to[(row + i) * DEPTH + k] = square[i];
            }
    return true;
}

// Returns false, with nothing written, if `p` does not suit it. `spare` has room for a transposed left.
static bool sparse_product(const Product p, float *spare) {
    const bool has_bias = p.bias.first != (char *)ZEROS;
    if (p.columns % SIDE || p.out.across != 4 || (has_bias && p.bias.across != 4)) return false;
    if (p.finish > RELU && p.beside.across != 4) return false;
    const bool is_direct = has_dense_rows(p);
    if (!is_direct && !transposed_left(spare, p)) return false;
    auto left = [&](i64 row, i64 k) {
        return is_direct ? (const float *)(p.left_row(row) + p.left_offset(k)) : spare + row * DEPTH + k;
    };
    unsigned long long masks[DEPTH / SIDE][2 * ROWS_AT_ONCE];
    i64 nonzeros = 0;
    for (i64 row = 0; row < p.rows; row++)
        for (i64 k = 0; k < p.depth; k += SIDE) {
            masks[k / SIDE][row] = nonzero_bits(left(row, k), smaller<i64>(SIDE, p.depth - k));
            nonzeros += __builtin_popcountll(masks[k / SIDE][row]);
        }
    if (nonzeros > MOST_DENSITY * p.rows * p.depth) return false;
    alignas(64) float square[SIDE * SIDE];
    for (i64 j = 0; j < p.columns; j += SIDE)
        for (i64 k = 0; k < p.depth; k += SIDE) {
            packed(square, SIDE, p.right.from(k, j), smaller<i64>(SIDE, p.depth - k), SIDE);
            const Matrix from = k ? p.out : p.bias;
            const int finish = k + SIDE < p.depth ? COPY : p.finish;
            for (i64 row = 0; row < p.rows; row++) {
                const float *values = left(row, k);
                Vector sums[ACROSS], *to = (Vector *)p.out.at(row, j);
                const Vector *start = (Vector *)from.at(row, j), *beside = (Vector *)p.beside.at(row, j);
                UNROLLED for (int v = 0; v < ACROSS; v++) sums[v] = start[v];
                for (auto bits = masks[k / SIDE][row]; bits; bits &= bits - 1) {
                    const i64 at = __builtin_ctzll(bits);
                    const Vector *right = (Vector *)(square + at * SIDE);
                    asm("" : "+r"(right));  // Intel's processors split a load with an index in two
                    UNROLLED for (int v = 0; v < ACROSS; v++) sums[v] += values[at] * right[v];
                }
                if (finish == COPY)
                    UNROLLED for (int v = 0; v < ACROSS; v++) to[v] = sums[v];
                else
                    UNROLLED for (int v = 0; v < ACROSS; v++) to[v] = finished(finish, sums[v], beside[v]);
            }
        }
    return true;
}
#else
static bool sparse_product(const Product &, float *) { return false; }
#endif
