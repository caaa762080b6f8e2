// Runs a table of tensor operations. No header of the C++ library is included, so that it compiles in
// seconds.

#include "table.h"
#include "vectors.h"
#include "elementwise.h"
#include "reductions.h"
#include "chains.h"
#include "indexed.h"
#include "layer_norm.h"
#include "tiles.h"
#include "matrices.h"
#include "sparse.h"
#include "products.h"
#include "pool.h"

// Returns whether every index was within its tensor.
static bool perform(const Instruction &it, Slots slots, bool is_whole) {
    switch (it.operation) {
        case CHAIN:
            chain(&it + 1, it.members, slots, 0, it.size[3]);
            return true;
        case MATMUL:
        case MATMUL_OF_WINDOWS:
            matmul<false>(it, slots);
            return true;
        case MATMUL_OF_PAIRS:
            matmul<true>(it, slots);
            return true;
        case DOTS:
            dots(it, slots);
            return true;
        case STANDARDIZE:
            each_row(it, slots, standardize);
            return true;
        case STANDARDIZE_SLOPE:
            each_row(it, slots, standardize_slope);
            return true;
        case GATHER:
        case SCATTER:
        case SCATTER_ADD:
            return indexed(it, slots);
    }
    if (is_whole && summed_row(it, slots)) return true;  // a part must sum as it does within the whole
    if (is_one_row(it)) {
        char *at[4];
        for (int o = 0; o < it.count; o++) at[o] = address(it.operand[o], slots);
        one_row(it, at, it.size[3]);
    } else if (it.type == FLOAT32)
        arithmetic<Vector, float>(it, slots);
    else if (it.type == FLOAT64)
        arithmetic<double, double>(it, slots);
    else
        arithmetic<i64, i64>(it, slots);
    return true;
}

// The first free axis that divides evenly enough, or else the longest.
static int axis_to_divide(const Instruction &it, int parts) {
    int longest = -1;
    for (int axis = 0; axis < DIMENSIONS; axis++) {
        if (!(it.free_axes >> axis & 1)) continue;
        if (it.size[axis] % parts == 0 || it.size[axis] >= 8 * parts) return axis;
        if (longest < 0 || it.size[axis] > it.size[longest]) longest = axis;
    }
    return longest;
}

struct Job {
    const Instruction &it;
    Slots slots;
};

// No sum is divided, so the results are the same to the bit with any number of parts.
static void perform_part(const void *given, int part, int parts) {
    const auto &[it, slots] = *(const Job *)given;
    const int axis = axis_to_divide(it, parts);
    const i64 grain = it.operation == CHAIN ? BLOCK : it.operand[0].stride[axis] < 64 ? WIDTH : 1;
    const i64 grains = (it.size[axis] + grain - 1) / grain;
    const i64 first = grains * part / parts * grain;
    const i64 end = smaller<i64>(grains * (part + 1) / parts * grain, it.size[axis]);
    if (first >= end) return;
    if (it.operation == CHAIN) return chain(&it + 1, it.members, slots, first, end);
    Instruction own = it;
    own.size[axis] = end - first;
    for (int o = 0; o < own.count; o++) own.operand[o].offset += first * own.operand[o].stride[axis];
    perform(own, slots, false);
}

extern "C" bool run(const Instruction *table, i64 count, Slots slots, int threads) {
    const WithoutSubnormals mode;
    const Team team(threads);
    for (const Instruction *it = table; it < table + count; it += 1 + it->members) {
        const Job job = {*it, slots};
        if (const int parts = smaller(it->most_parts, team.threads); parts > 1)
            team.share({perform_part, &job, parts});
        else if (!perform(*it, slots, true))
            return false;
    }
    return true;
}
