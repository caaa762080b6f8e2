// The innermost loop of a matrix product: a few rows by a few vectors, summed in registers.

constexpr int ROWS = 6, FEW_ROWS = 4;

// Some rows of floats. `next` is the bytes from one to the next.
struct Lines {
    char *at;
    i64 next;
    Vector *operator[](i64 row) const { return (Vector *)(at + row * next); }
};

// `to = finish(from + left @ right, beside)`.
struct Tile {
    const char *left[ROWS];
    const int *left_at;  // the bytes from a row's start, for each depth
    i64 depth;
    Lines right, from, beside, to;
    int finish;
};

template <class V>
INLINE V finished(int finish, V sum, V beside) {
    if (finish == RELU) return relu(sum);
    if (finish == RELU_SLOPE) return relu_slope(sum, beside);
    return finish == TANH_SLOPE ? tanh_slope(sum, beside) : sum;
}

// `sum + left * right`. Each of PAIRS is two numbers, whose products are both added.
template <bool PAIRS>
INLINE Vector multiply_add(Vector sum, const char *left, Vector right) {
    if constexpr (PAIRS) {
        const Bits all = *(const int *)left + Bits{}, other = (Bits)right;
#ifdef __AVX512BF16__
        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(all), "v"(other));
        return sum;
#else
        return sum + (Vector)(all & ~0xFFFF) * (Vector)(other & ~0xFFFF) +
               (Vector)(all << 16) * (Vector)(other << 16);
#endif
    } else
        return sum + *(const float *)left * right;
}

#define EACH_SUM UNROLLED for (int r = 0; r < HEIGHT; r++) UNROLLED for (int v = 0; v < VECTORS; v++)

template <int HEIGHT, int VECTORS, bool PAIRS>
__attribute__((noinline)) static void multiply(const Tile &tile) {  // it needs every register
    Vector sums[HEIGHT][VECTORS], loaded[VECTORS];
    const Lines from = tile.from;
    EACH_SUM sums[r][v] = from[r][v];
    const char *left[HEIGHT], *right = tile.right.at;
    UNROLLED for (int r = 0; r < HEIGHT; r++) left[r] = tile.left[r];
    const i64 right_step = tile.right.next;
    for (const int *k = tile.left_at, *end = k + tile.depth; k != end; k++, right += right_step) {
        const i64 at = *k;
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            loaded[v] = ((const Vector *)right)[v];
#ifdef __AVX__
            asm("" : "+v"(loaded[v]));  // or GCC loads it again for each row
#endif
        }
        EACH_SUM sums[r][v] = multiply_add<PAIRS>(sums[r][v], left[r] + at, loaded[v]);
    }
    const Lines to = tile.to, beside = tile.beside;
    if (tile.finish == COPY)
        EACH_SUM to[r][v] = sums[r][v];
    else if (tile.finish == RELU)
        EACH_SUM to[r][v] = relu(sums[r][v]);
    else if (tile.finish == RELU_SLOPE)
        EACH_SUM to[r][v] = relu_slope(sums[r][v], beside[r][v]);
    else
        EACH_SUM to[r][v] = tanh_slope(sums[r][v], beside[r][v]);
}

template <int HEIGHT, bool PAIRS>
INLINE void multiply(const Tile &tile, int vectors) {
    if (vectors == 1) return multiply<HEIGHT, 1, PAIRS>(tile);
    if (vectors == 2) return multiply<HEIGHT, 2, PAIRS>(tile);
    multiply<HEIGHT, MOST_VECTORS, PAIRS>(tile);
}
