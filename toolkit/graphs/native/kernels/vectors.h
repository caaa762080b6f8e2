// Vectors as wide as the processor has, and functions of them.

#if defined(__AVX512F__)
constexpr int LANES = 16, MOST_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, MOST_VECTORS = 2;
#else
constexpr int LANES = 4, MOST_VECTORS = 2;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Bits __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE Vector splat(float x) { return x - Vector{}; }
template <class T>
INLINE T pick(bool yes, T a, T b) {
    return yes ? a : b;
}
INLINE Vector pick(Bits yes, Vector a, Vector b) { return yes ? a : b; }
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

template <class V>
INLINE V lerp(V a, V b, V weight) {
    const auto is_near_a = weight < 0.5f;  // as in torch, so that both ends are exact
    return pick(is_near_a, a, b) + pick(is_near_a, weight, weight - 1) * (b - a);
}
template <class V>
INLINE V relu(V x) {
    return pick(x <= V{}, V{}, x);  // NaN stays
}
template <class V>
INLINE V relu_slope(V gradient, V y) {
    return pick(y <= V{}, V{}, gradient);
}
template <class V>
INLINE V tanh_slope(V gradient, V y) {
    return gradient * (1 - y * y);
}

// The loops are of one length, or the compiler would call memcpy for these few numbers.
INLINE Vector first_lanes(const float *from, i64 n) {
    Vector lanes = {};
    UNROLLED for (int i = 0; i < LANES; i++) if (i < n) lanes[i] = from[i];
    return lanes;
}
INLINE void store_lanes(float *to, Vector lanes, i64 n) {
    UNROLLED for (int i = 0; i < LANES; i++) if (i < n) to[i] = lanes[i];
}

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

#ifdef __clang__
#define SHUFFLED(A, B, ...) __builtin_shufflevector(A, B, __VA_ARGS__)
#else
typedef int FourPlaces __attribute__((vector_size(16)));
#define SHUFFLED(A, B, ...) __builtin_shuffle(A, B, FourPlaces{__VA_ARGS__})
#endif

INLINE void transpose(Four *rows) {
    const Four ab_low = SHUFFLED(rows[0], rows[1], 0, 4, 1, 5),
               ab_high = SHUFFLED(rows[0], rows[1], 2, 6, 3, 7);
    const Four cd_low = SHUFFLED(rows[2], rows[3], 0, 4, 1, 5),
               cd_high = SHUFFLED(rows[2], rows[3], 2, 6, 3, 7);
    rows[0] = SHUFFLED(ab_low, cd_low, 0, 1, 4, 5);
    rows[1] = SHUFFLED(ab_low, cd_low, 2, 3, 6, 7);
    rows[2] = SHUFFLED(ab_high, cd_high, 0, 1, 4, 5);
    rows[3] = SHUFFLED(ab_high, cd_high, 2, 3, 6, 7);
}

// Lanes that are four apart are added up.
INLINE Four folded(Vector all) {
    Four parts[LANES / 4];
    __builtin_memcpy(parts, &all, sizeof all);
    UNROLLED for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return parts[0];
}

INLINE Vector from_bytes(const char *from) {
    Bits whole;
    UNROLLED for (int i = 0; i < LANES; i++) whole[i] = u8(from[i]);
    return __builtin_convertvector(whole, Vector);
}
