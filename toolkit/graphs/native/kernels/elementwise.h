// Operations on each element, over any types and strides.

constexpr int BLOCK = 512;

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
INLINE void each(const Rows<T> &r, F f) {
    constexpr i64 width = sizeof(V) / sizeof(T);
    const i64 rows = r.rows, n = r.n;
    for (i64 row = 0; row < rows; row++) {
        T *first[4];
        i64 moves[4];
        UNROLLED for (int o = 0; o < 4; o++) {
            const int own = r.at[o] ? o : 1;  // one that is not used
            first[o] = r.at[own] + row * r.next[own], moves[o] = -i64(!r.one[own]);
        }
        for (i64 i = 0; i < n; i += width) {
            auto at = [&](int o) {
                V v;
                __builtin_memcpy(&v, first[o] + (i & moves[o]), sizeof v);
                return v;
            };
            const V result = f(at(1), at(2), at(3));
            __builtin_memcpy(first[0] + i, &result, sizeof result);
        }
    }
}

template <class V, class T>
static void apply(i64 operation, const Rows<T> &rows) {
    const V zero = {}, one = zero + 1;
#define CASE(NAME, VALUE) \
    case NAME:            \
        return each<V>(rows, [&](V a, V b, V c) -> V { return VALUE; });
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
            CASE(LERP, lerp(a, b, c))
            CASE(EXP, exp_of(a))
            CASE(TANH, tanh_of(a))
            CASE(SIGMOID, one / (one + exp_of(-a)))
            CASE(SQRT, sqrt_of(a, b))
            CASE(POW, pow_of(a, b))
            CASE(EXPM1, expm1_of(a, b))
            CASE(LOG, log_of(a, b))
            CASE(LOG1P, log1p_of(a, b))
            CASE(RELU, relu(a))
            CASE(RELU_SLOPE, relu_slope(a, b))
            CASE(TANH_SLOPE, tanh_slope(a, b))
            CASE(PAIR, pair_of(a, b))
        }
}

template <class T>
static void load(T *to, const char *from, i64 type, i64 stride, i64 n) {
    if (sizeof(T) == 4 && type == FLOAT32 && stride == 4 && n >= LANES)
        return (void)__builtin_memcpy(to, from, 4 * n);
    if (sizeof(T) == 4 && type == UINT8 && stride == 1 && n % LANES == 0) {  // pixels
        for (i64 i = 0; i < n; i += LANES) *(Vector *)(to + i) = from_bytes(from + i);
        return;
    }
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

// An operand is used where it lies if it can be. Any other goes through `spare`, a block at a time.
template <class V, class T>
static void elementwise(const Instruction &it, Slots slots) {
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

// Whether it is one row of floats, with each input dense or one number. Most instructions are.
INLINE bool is_one_row(const Instruction &it) {
    bool is_so = it.type == FLOAT32 && it.size[0] == 1 && it.size[1] == 1 && it.size[2] == 1;
    for (int o = 0; o < it.count; o++) {
        const Operand &own = it.operand[o];
        is_so &= own.type == FLOAT32 && (own.stride[3] == 4 || it.size[3] == 1 || (o && !own.stride[3]));
    }
    return is_so;
}

// The commonest operations, four vectors at a time. An input that is one number stays on four copies of it.
INLINE bool in_fours(int operation, float *out, const float *const *in, const i64 *step, i64 n) {
    auto all = [&](auto f) {
        const float *a = in[0], *b = in[1], *c = in[2];
        const i64 a_step = step[0], b_step = step[1], c_step = step[2];
        for (Vector *to = (Vector *)out, *end = to + n / LANES; to < end; to += 4) {
            UNROLLED for (int v = 0; v < 4; v++) to[v] =
                f(((Vector *)a)[v], ((Vector *)b)[v], ((Vector *)c)[v]);
            a += a_step, b += b_step, c += c_step;
        }
        return true;
    };
#define IN_FOURS(NAME, VALUE) \
    case NAME:                \
        return all([](Vector a, Vector b, Vector c) { return VALUE; });
    switch (operation) {
        IN_FOURS(COPY, a)
        IN_FOURS(ADD, a + b)
        IN_FOURS(SUB, a - b)
        IN_FOURS(MUL, a * b)
        IN_FOURS(LERP, lerp(a, b, c))
    }
    return false;
}

// `n` elements of such an instruction, whose operands begin `at`.
static void one_row(const Instruction &it, char *const *at, i64 n) {
    alignas(64) Vector copies[3][4], last[4];
    const float *in[3];
    i64 step[3] = {};
    for (int o = 0; o < 3; o++) {
        in[o] = (float *)copies[o];
        if (o + 1 >= it.count) continue;
        if (it.operand[o + 1].stride[3])
            in[o] = (float *)at[o + 1], step[o] = 4 * LANES;
        else
            UNROLLED for (int v = 0; v < 4; v++) copies[o][v] = splat(*(float *)at[o + 1]);
    }
    float *const out = (float *)at[0];
    i64 done = n - n % (4 * LANES);
    if (!done || !in_fours(it.operation, out, in, step, done)) done = 0;
    if (done == n) return;
    const i64 rest = n % LANES, whole = n - rest;
    Rows<float> r = {1, whole - done, {out + done}};
    for (int o = 0; o < 3; o++) r.at[o + 1] = (float *)in[o] + (step[o] ? done : 0), r.one[o + 1] = !step[o];
    if (r.n) apply<Vector>(it.operation, r);
    if (!rest) return;
    for (int o = 0; o < 3; o++)
        if (step[o]) last[o + 1] = first_lanes(in[o] + whole, rest), r.at[o + 1] = (float *)&last[o + 1];
    r.n = LANES, r.at[0] = (float *)last;
    apply<Vector>(it.operation, r);
    store_lanes(out + whole, last[0], rest);
}
