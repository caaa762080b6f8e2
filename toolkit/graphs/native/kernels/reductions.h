// Sums, maxima and minima along some dimensions.

// The output, which does not move along some dimensions, takes in the last operand. It is also the first
// input.
template <class V, class T>
static void reduce(const Instruction &it, Slots slots) {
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

// The commonest reduction: the sum of one dense row of floats, as for a mean or a norm.
static bool summed_row(const Instruction &it, Slots slots) {
    const Operand &out = it.operand[0], &in = it.operand[2];
    const bool is_one = it.size[0] == 1 && it.size[1] == 1 && it.size[2] == 1 && it.size[3] > 1;
    if (!is_one || it.operation != ADD || out.stride[3] || in.stride[3] != 4) return false;
    if (out.type != FLOAT32 || in.type != FLOAT32) return false;
    const float *values = (float *)address(in, slots);
    double total = *(float *)address(out, slots);  // of blocks, which keeps a long sum precise
    for (i64 i = 0, n = it.size[3]; i < n;) {
        Vector sums[4] = {};
        for (const i64 end = smaller<i64>(n, i + BLOCK); i + 4 * LANES <= end; i += 4 * LANES)
            UNROLLED for (int v = 0; v < 4; v++) sums[v] += ((Vector *)(values + i))[v];
        const Four parts = folded((sums[0] + sums[1]) + (sums[2] + sums[3]));
        total += (parts[0] + parts[1]) + (parts[2] + parts[3]);
        for (const bool is_last = n - i < 4 * LANES; is_last && i < n; i++) total += values[i];
    }
    *(float *)address(out, slots) = total;
    return true;
}

template <class V, class T>
static void arithmetic(const Instruction &it, Slots slots) {
    bool reduces = false;
    for (int d = 0; d < 4; d++) reduces |= it.size[d] > 1 && !it.operand[0].stride[d];
    (reduces ? reduce<V, T> : elementwise<V, T>)(it, slots);
}
