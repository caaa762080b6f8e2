// Gathers and scatters.

// The operands are the output, the values and the indices. Each index is below `limit`, and moves by `step`.
static bool indexed(const Instruction &it, Slots slots) {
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
