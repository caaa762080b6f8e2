// Layer norm, over dense rows of whole vectors. The sizes are the last two.

INLINE float mean_of(Vector sums, i64 n) {
    float total = 0;
    for (int i = 0; i < LANES; i++) total += sums[i];
    return total / n;
}

template <class F>
INLINE void each_row(const Instruction &it, Slots slots, F f) {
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
