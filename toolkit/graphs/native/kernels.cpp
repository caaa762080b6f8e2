// Runs a table of tensor operations. `instructions.py` writes the table, and reads the two enums below.
// No header is included, so that it compiles in a second or two.

typedef long long i64;
typedef unsigned char u8;

enum Type { FLOAT32, FLOAT64, INT64, INT32, BOOL, UINT8 };
enum Operation {
    COPY,
    ADD,
    SUB,
    MUL,
    DIV,
    MAX,
    MIN,
    POW,
    EQ,
    NE,
    LT,
    LE,
    WHERE,
    LERP,
    ABS,
    SQRT,
    EXP,
    EXPM1,
    TANH,
    SIGMOID,
    LOG,
    LOG1P,
    TANH_SLOPE,
    IF_ABOVE,
    PAIR,
    GATHER,
    SCATTER,
    SCATTER_ADD,
    MATMUL,
    MATMUL_OF_PAIRS,
    STANDARDIZE,
    STANDARDIZE_SLOPE,
};

struct Operand {
    i64 slot, offset, type, stride[4];
};  // the offset and strides are in bytes
struct Instruction {
    i64 operation, type, count, limit, step, size[4];
    Operand operand[4];
};  // output first

#if defined(__AVX512F__)
constexpr int LANES = 16, MOST_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, MOST_VECTORS = 2;
#else
constexpr int LANES = 4, MOST_VECTORS = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Bits __attribute__((vector_size(4 * LANES), aligned(4)));
constexpr int BLOCK = 512;
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

// Elementwise operations

INLINE Vector splat(float x) { return x - Vector{}; }
template <class T>
INLINE T pick(bool yes, T a, T b) {
    return yes ? a : b;
}
INLINE Vector pick(Bits yes, Vector a, Vector b) { return (Vector)((yes & (Bits)a) | (~yes & (Bits)b)); }
template <class T>
INLINE T larger(T a, T b) {
    return pick(a > b, a, pick(a != a, a, b));
}  // NaN wins
template <class T>
INLINE T smaller(T a, T b) {
    return pick(a < b, a, pick(a != a, a, b));
}

// e^x is 2 * half * (1 + rest), where half is a power of two. The rest is a Taylor series within ±ln(2) / 2.
INLINE Vector exponential(Vector x, Vector &half) {
    x = pick(x > 89.f, splat(89.f), pick(x < -88.f, splat(-88.f), x));
    Vector rounded = x * 1.442695041f + 12582912.f, whole = rounded - 12582912.f;
    Vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Bits biased = (Bits)rounded - 0x4B400000 + 126;
    half = (Vector)((biased & (biased > 0)) << 23);
    Vector tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return r + r * r * (0.5f + r * (1.f / 6 + r * tail));
}
INLINE Vector exp_of(Vector x) {
    Vector half, rest = exponential(x, half);
    return half * (2.f + 2.f * rest);
}
INLINE Vector tanh_of(Vector x) {
    Vector half, rest = exponential(pick(x > 10.f, splat(20.f), x + x), half);
    Vector less_one = half * rest + (half - 0.5f);  // half of e^2x - 1
    return less_one / (less_one + 1.f);
}
INLINE double exp_of(double x) { return __builtin_exp(x); }
INLINE double tanh_of(double x) { return __builtin_tanh(x); }

// Two floats, rounded to bfloat16, in the bits of one.
INLINE Vector pair_of(Vector a, Vector b) {
    return (Vector)((((Bits)a + 0x8000) & ~0xFFFF) | ((((Bits)b + 0x8000) >> 16) & 0xFFFF));
}
INLINE double pair_of(double a, double) { return a; }  // never asked for

// Rows of `n` elements, in whole vectors. An operand moves by its `next` for each row, and stays if it is
// `one`.
template <class T>
struct Rows {
    i64 rows, n;
    T *at[4];
    i64 next[4];
    bool one[4];
};

// V is a vector of floats, or one number.
template <class V, class T, class F>
INLINE void each(const Rows<T> &given, F f) {
    constexpr i64 width = sizeof(V) / sizeof(T);
    Rows<T> r = given;
    for (int o = 2; o < 4; o++)
        if (!r.at[o]) r.at[o] = r.at[1], r.one[o] = true;  // not used
    for (i64 row = 0; row < r.rows; row++)
        for (i64 i = 0; i < r.n; i += width) {
            auto at = [&](int o) {
                V v;
                __builtin_memcpy(&v, r.at[o] + row * r.next[o] + (i & -i64(!r.one[o])), sizeof v);
                return v;
            };
            const V result = f(at(1), at(2), at(3));
            __builtin_memcpy(r.at[0] + row * r.next[0] + i, &result, sizeof result);
        }
}

#define BY_LIBM(NAME, ARGUMENTS)                                                       \
    INLINE double NAME##_of(double a, double b) { return __builtin_##NAME ARGUMENTS; } \
    INLINE Vector NAME##_of(Vector all_a, Vector all_b) {                              \
        Vector all;                                                                    \
        _Pragma("omp simd") for (int i = 0; i < LANES; i++) {                          \
            const float a = all_a[i], b = all_b[i];                                    \
            all[i] = __builtin_##NAME##f ARGUMENTS;                                    \
        }                                                                              \
        return all;                                                                    \
    }
BY_LIBM(sqrt, (a))
BY_LIBM(log, (a))
BY_LIBM(log1p, (a))
BY_LIBM(expm1, (a))
BY_LIBM(pow, (a, b))

template <class V, class T>
static void apply(i64 operation, const Rows<T> &rows) {
    const V zero = {}, one = zero + 1;
#define CASE(NAME, VALUE) \
    case NAME: return each<V>(rows, [&](V a, V b, V c) -> V { return VALUE; });
    switch (operation) {
        CASE(COPY, a)
        CASE(ADD, a + b)
        CASE(SUB, a - b)
        CASE(MUL, a * b)
        CASE(MAX, larger(a, b))
        CASE(MIN, smaller(a, b))
        CASE(ABS, pick(a <= zero, zero - a, a))
        CASE(EQ, pick(a == b, one, zero))
        CASE(NE, pick(a != b, one, zero))
        CASE(LT, pick(a < b, one, zero))
        CASE(LE, pick(a <= b, one, zero))
        CASE(WHERE, pick(a != zero, b, c))
    }
    if constexpr (T(0.5) != 0) switch (operation) {
            CASE(DIV, a / b)
            CASE(LERP, pick(c + c < one, a + c * (b - a), b - (one - c) * (b - a)))
            CASE(EXP, exp_of(a))
            CASE(TANH, tanh_of(a))
            CASE(SIGMOID, one / (one + exp_of(-a)))
            CASE(SQRT, sqrt_of(a, b))
            CASE(POW, pow_of(a, b))
            CASE(EXPM1, expm1_of(a, b))
            CASE(LOG, log_of(a, b))
            CASE(LOG1P, log1p_of(a, b))
            CASE(TANH_SLOPE, a * (one - b * b))
            CASE(IF_ABOVE, pick(b <= c, zero, a))
            CASE(PAIR, pair_of(a, b))
        }
}

template <class T>
static void load(T *to, const char *from, i64 type, i64 stride, i64 n) {
    if (sizeof(T) == 4 && type == FLOAT32 && stride == 4 && n >= LANES)
        return (void)__builtin_memcpy(to, from, 4 * n);
#define LOAD(NAME, S)                                                           \
    case NAME:                                                                  \
        for (i64 i = 0; i < n; i++) to[i] = T(*(const S *)(from + i * stride)); \
        break;
    switch (type) {
        LOAD(FLOAT32, float)
        LOAD(FLOAT64, double)
        LOAD(INT64, i64)
        LOAD(INT32, int)
        LOAD(BOOL, u8)
        LOAD(UINT8, u8)
    }
}

template <class T>
static void store(const T *from, char *to, i64 type, i64 stride, i64 n) {
#define STORE(NAME, S)                                                    \
    case NAME:                                                            \
        for (i64 i = 0; i < n; i++) *(S *)(to + i * stride) = S(from[i]); \
        break;
    switch (type) {
        STORE(FLOAT32, float)
        STORE(FLOAT64, double)
        STORE(INT64, i64)
        STORE(INT32, int)
        STORE(BOOL, bool)
        STORE(UINT8, u8)
    }
}

// Calls `f` with where each operand begins, for each place along the first two of the four dimensions.
template <class F>
INLINE void each_plane(const Instruction &it, char *const *slots, F f) {
    char *plane[4];
    for (i64 i = 0; i < it.size[0]; i++)
        for (i64 j = 0; j < it.size[1]; j++) {
            for (int o = 0; o < it.count; o++) {
                const Operand &own = it.operand[o];
                plane[o] = slots[own.slot] + own.offset + i * own.stride[0] + j * own.stride[1];
            }
            f(plane);
        }
}

// An operand is used where it lies if it can be. Any other goes through `spare`, a block at a time.
template <class V, class T>
static void elementwise(const Instruction &it, char *const *slots) {
    constexpr i64 width = sizeof(V) / sizeof(T);
    alignas(64) T spare[4][BLOCK];
    auto is_one = [&](int o) { return o && !it.operand[o].stride[3] && !it.operand[o].stride[2]; };
    auto is_dense = [&](int o) {
        return it.operand[o].type == it.type && it.operand[o].stride[3] == sizeof(T);
    };
    bool all_direct = true;
    for (int o = 0; o < it.count; o++) all_direct &= is_one(o) || is_dense(o);
    each_plane(it, slots, [&](char **plane) {
        for (i64 done = 0, n; done < it.size[3]; done += n) {
            n = all_direct ? it.size[3] - done : smaller<i64>(it.size[3] - done, BLOCK);
            n -= n > width ? n % width : 0;
            const i64 padded = n < width ? width : n,
                      most = all_direct && n == padded ? it.size[2] : BLOCK / padded;
            for (i64 row = 0; row < it.size[2]; row += most) {
                Rows<T> r = {smaller(most, it.size[2] - row), n};
                auto first = [&](int o, i64 i) {
                    return plane[o] + (row + i) * it.operand[o].stride[2] + done * it.operand[o].stride[3];
                };
                for (int o = 0; o < it.count; o++) {
                    const Operand &own = it.operand[o];
                    const bool direct = is_dense(o) && n == padded;
                    r.at[o] = direct ? (T *)first(o, 0) : spare[o];
                    r.next[o] = direct ? own.stride[2] / i64(sizeof(T)) : is_one(o) ? 0 : padded;
                    if ((r.one[o] = is_one(o))) {
                        load(spare[o], plane[o], own.type, 0, 1);
                        const V all = spare[o][0] - V{};
                        __builtin_memcpy(spare[o], &all, sizeof all);
                    } else if (o && !direct)
                        for (i64 i = 0; i < r.rows; i++) {
                            if (n < width) __builtin_memset(spare[o] + i * padded, 0, sizeof(V));
                            load(spare[o] + i * padded, first(o, i), own.type, own.stride[3], n);
                        }
                }
                apply<V>(it.operation, r);
                if (r.at[0] == spare[0])
                    for (i64 i = 0; i < r.rows; i++)
                        store(spare[0] + i * padded, first(0, i), it.operand[0].type, it.operand[0].stride[3],
                              n);
            }
        }
    });
}

// The output, which does not move along some dimensions, takes in the last operand. It is also the first
// input.
template <class V, class T>
static void reduce(const Instruction &it, char *const *slots) {
    constexpr i64 width = sizeof(V) / sizeof(T);
    const Operand &out = it.operand[0], &in = it.operand[2];
    if (out.stride[3] && out.type == it.type && out.stride[3] == sizeof(T) && it.size[3] % width == 0)
        return elementwise<V, T>(it, slots);
    auto join = [&](T a, T b) {
        return it.operation == ADD ? a + b : it.operation == MAX ? larger(a, b) : smaller(a, b);
    };
    alignas(64) T values[BLOCK], totals[BLOCK];
    each_plane(it, slots, [&](char **plane) {
        for (i64 row = 0; row < it.size[2]; row++)
            for (i64 done = 0; done < it.size[3]; done += BLOCK) {
                char *to = plane[0] + row * out.stride[2] + done * out.stride[3];
                i64 n = smaller<i64>(it.size[3] - done, BLOCK);
                const i64 kept = out.stride[3] ? n : 1;
                load(values, plane[2] + row * in.stride[2] + done * in.stride[3], in.type, in.stride[3], n);
                load(totals, to, out.type, out.stride[3], kept);
                if (kept > 1)
                    for (i64 i = 0; i < n; i++) totals[i] = join(totals[i], values[i]);
                else {  // in pairs, which keeps a long sum precise
                    for (i64 half; (half = n / (2 * width) * width) >= 8; n -= half)
                        apply<V>(it.operation, Rows<T>{1, half, {values, values, values + n - half}});
                    for (i64 i = 1; i < n; i++) values[0] = join(values[0], values[i]);
                    totals[0] = join(totals[0], values[0]);
                }
                store(totals, to, out.type, out.stride[3], kept);
            }
    });
}

template <class V, class T>
static void arithmetic(const Instruction &it, char *const *slots) {
    bool reduces = false;
    for (int d = 0; d < 4; d++) reduces |= it.size[d] > 1 && !it.operand[0].stride[d];
    (reduces ? reduce<V, T> : elementwise<V, T>)(it, slots);
}

// The operands are the output, the values and the indices. Each index is below `limit`, and moves by `step`.
static bool indexed(const Instruction &it, char *const *slots) {
    bool is_within = true;
    each_plane(it, slots, [&](char **plane) {
        for (i64 row = 0; row < it.size[2]; row++)
            for (i64 i = 0; i < it.size[3]; i++) {
                auto at = [&](int o) {
                    return plane[o] + row * it.operand[o].stride[2] + i * it.operand[o].stride[3];
                };
                char *to = at(0), *from = at(1);
                const i64 index = *(i64 *)at(2);
                if (index < 0 || index >= it.limit)
                    is_within = false;
                else if (it.operation == GATHER)
                    *(float *)to = *(float *)(from + index * it.step);
                else if (it.operation == SCATTER)
                    *(float *)(to + index * it.step) = *(float *)from;
                else
                    *(float *)(to + index * it.step) += *(float *)from;
            }
    });
    return is_within;
}

// Matrix products. The sizes are batch, rows, columns and depth, and the operands output, left, right and
// bias.

constexpr int ROWS = 4, DEPTH = 256;
struct Panel {
    const char *left, *right;
    i64 left_row, left_step, right_step, depth;
};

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

// Some rows of the result, which begin as `from` and go `to`.
template <int VECTORS, bool PAIRS>
static void tile(const Panel &p, const i64 *row_of, const char *const *from, char *const *to) {
    Vector own[ROWS][VECTORS], loaded[VECTORS];
    const char *left[ROWS], *right = p.right;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        left[r] = p.left + row_of[r] * p.left_row;
        UNROLLED for (int v = 0; v < VECTORS; v++) own[r][v] = ((const Vector *)from[r])[v];
    }
    for (i64 k = 0, at = 0; k < p.depth; k++, at += p.left_step, right += p.right_step) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            loaded[v] = ((const Vector *)right)[v];
#ifdef __AVX__
            asm("" : "+v"(loaded[v]));  // or GCC loads it again for each row
#endif
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++)
                own[r][v] = multiply_add<PAIRS>(own[r][v], left[r] + at, loaded[v]);
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) ((Vector *)to[r])[v] = own[r][v];
    }
}

static void read_row(Vector *to, int vectors, const char *from, i64 stride, i64 n) {
    if (stride == 4 && n == vectors * LANES)
        for (int v = 0; v < vectors; v++) to[v] = ((const Vector *)from)[v];
    else {
        for (int v = 0; v < vectors; v++) to[v] = Vector{};
        for (i64 i = 0; i < n; i++) ((float *)to)[i] = *(const float *)(from + i * stride);
    }
}

template <bool PAIRS>
static void matmul(const Instruction &it, char *const *slots) {
    const Operand &out = it.operand[0], &left = it.operand[1], &right = it.operand[2];
    const i64 rows = it.size[1], columns = it.size[2], depth = it.size[3];
    alignas(64) Vector packed[DEPTH * MOST_VECTORS], sums[ROWS][MOST_VECTORS];
    for (i64 b = 0; b < it.size[0]; b++)
        for (i64 j = 0, n; j < columns; j += n)
            for (i64 k = 0; k < depth; k += DEPTH) {
                auto at = [&](const Operand &o, i64 row, i64 column) {
                    return slots[o.slot] + o.offset + b * o.stride[0] + row * o.stride[1] +
                           column * o.stride[2];
                };
                const int vectors = columns - j > 2 * LANES ? MOST_VECTORS : columns - j > LANES ? 2 : 1;
                n = columns - j < vectors * LANES ? columns - j : vectors * LANES;
                const bool is_whole = n == vectors * LANES;
                Panel p = {at(left, 0, k), at(right, k, j), left.stride[1],
                           left.stride[2], right.stride[1], smaller<i64>(depth - k, DEPTH)};
                // Rows that lie far apart would crowd into a few of the cache's sets.
                if (!is_whole || right.stride[2] != 4 || (rows >= 64 && right.stride[1] > 512)) {
                    for (i64 d = 0; d < p.depth; d++)
                        read_row(packed + d * vectors, vectors, at(right, k + d, j), right.stride[2], n);
                    p.right = (const char *)packed, p.right_step = vectors * sizeof(Vector);
                }
                const Operand &start = k ? out : it.operand[3];
                alignas(64) Vector shared[MOST_VECTORS];
                read_row(shared, vectors, at(start, 0, j), start.stride[2], n);
                const bool is_read = is_whole && start.stride[2] == 4;
                const bool is_written = is_whole && out.stride[2] == 4;
                const auto wide = vectors == 2 ? tile<2, PAIRS> : tile<MOST_VECTORS, PAIRS>;
                for (i64 i = 0; i < rows; i += ROWS) {
                    i64 row_of[ROWS];
                    char *from[ROWS], *to[ROWS];
                    UNROLLED for (int r = 0; r < ROWS; r++) {
                        row_of[r] = smaller(i + r, rows - 1);
                        from[r] = start.stride[1] ? at(start, row_of[r], j) : (char *)shared;
                        to[r] = is_written ? at(out, row_of[r], j) : (char *)sums[r];
                        if (start.stride[1] && !is_read) {
                            read_row(sums[r], vectors, from[r], start.stride[2], n);
                            from[r] = (char *)sums[r];
                        }
                    }
                    (vectors == 1 ? tile<1, PAIRS> : wide)(p, row_of, from, to);
                    for (int r = 0; !is_written && r < ROWS && i + r < rows; r++) {
                        char *row = at(out, i + r, j);
                        for (i64 c = 0; c < n; c++) *(float *)(row + c * out.stride[2]) = ((float *)sums[r])[c];
                    }
                }
            }
}

// Layer norm, over dense rows of whole vectors. The sizes are the last two.

INLINE float mean_of(Vector sums, i64 n) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += sums[i];
    return total / n;
}

template <class F>
INLINE void each_row(const Instruction &it, char *const *slots, F f) {
    each_plane(it, slots, [&](char **plane) {
        for (i64 row = 0; row < it.size[2]; row++) {
            auto at = [&](int o) { return (Vector *)(plane[o] + row * it.operand[o].stride[2]); };
            f(at(0), at(1), at(2), at(3), it.size[3], it.size[3] / LANES);
        }
    });
}

// `scale` comes holding epsilon, and is given one over the standard deviation.
static void standardize(Vector *out, Vector *x, Vector *mean, Vector *scale, i64 n, i64 vectors) {
    Vector sums = {}, squares = {};
    for (i64 v = 0; v < vectors; v++) sums += x[v];
    const float middle = *(float *)mean = mean_of(sums, n);
    for (i64 v = 0; v < vectors; v++) squares += (x[v] - middle) * (x[v] - middle);
    const float factor = *(float *)scale = 1 / __builtin_sqrtf(mean_of(squares, n) + *(float *)scale);
    for (i64 v = 0; v < vectors; v++) out[v] = (x[v] - middle) * factor;
}

// `moments` are the row's mean and its scale, side by side.
static void standardize_slope(Vector *out, Vector *gradient, Vector *x, Vector *moments, i64 n, i64 vectors) {
    const float middle = ((float *)moments)[0], factor = ((float *)moments)[1];
    Vector sums = {}, products = {};
    for (i64 v = 0; v < vectors; v++) sums += gradient[v], products += gradient[v] * (x[v] - middle);
    const float shift = mean_of(sums, n), tilt = mean_of(products, n) * factor * factor;
    for (i64 v = 0; v < vectors; v++) out[v] = (gradient[v] - shift - (x[v] - middle) * tilt) * factor;
}

// Returns whether every index was within its tensor.
extern "C" bool run(const Instruction *table, i64 count, char *const *slots) {
#ifdef __SSE__
    // The averages of a dead unit's gradients decay into subnormal numbers, which are a hundred times slower.
    const unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040);
#endif
    bool is_within = true;
    for (const Instruction *it = table; it < table + count && is_within; it++) {
        if (it->operation == MATMUL)
            matmul<false>(*it, slots);
        else if (it->operation == MATMUL_OF_PAIRS)
            matmul<true>(*it, slots);
        else if (it->operation == STANDARDIZE)
            each_row(*it, slots, standardize);
        else if (it->operation == STANDARDIZE_SLOPE)
            each_row(*it, slots, standardize_slope);
        else if (it->operation >= GATHER)
            is_within = indexed(*it, slots);
        else if (it->type == FLOAT32)
            arithmetic<Vector, float>(*it, slots);
        else if (it->type == FLOAT64)
            arithmetic<double, double>(*it, slots);
        else
            arithmetic<i64, i64>(*it, slots);
    }
#ifdef __SSE__
    __builtin_ia32_ldmxcsr(mode);
#endif
    return is_within;
}
