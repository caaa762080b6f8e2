// Elementwise instructions that all run on one block before the next, which so stays in the nearest cache.

static void chain(const Instruction *members, int count, Slots slots, i64 first, i64 end) {
    alignas(64) float locals[MOST_LOCALS][BLOCK];
    for (i64 block = first; block < end; block += BLOCK)
        for (const Instruction *it = members; it < members + count; it++) {
            const i64 from = larger<i64>(block, it->start);
            const i64 to = smaller<i64>(smaller(block + BLOCK, end), i64(it->start) + it->size[3]);
            if (from >= to) continue;
            char *at[4];
            for (int o = 0; o < it->count; o++) {
                const Operand &own = it->operand[o];
                if (own.slot < 0)
                    at[o] = (char *)&locals[-1 - own.slot][from - block];
                else
                    at[o] = address(own, slots) + (from - it->start) * own.stride[3];
            }
            one_row(*it, at, to - from);
        }
}
