// The table of instructions. `table.py` writes it, and reads the enums and constants here.

typedef long long i64;
typedef unsigned char u8;
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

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
    RELU,
    RELU_SLOPE,
    TANH_SLOPE,
    PAIR,
    GATHER,
    SCATTER,
    SCATTER_ADD,
    MATMUL,
    MATMUL_OF_PAIRS,
    MATMUL_OF_WINDOWS,
    DOTS,
    STANDARDIZE,
    STANDARDIZE_SLOPE,
    CHAIN,
};
constexpr int DIMENSIONS = 4;
constexpr int OPERANDS = 6;
constexpr int MOST_DOTTED = 16384;  // numbers in the right matrix of DOTS
constexpr int MOST_LOCALS = 32;     // results that exist only inside a chain

// The offset and strides are in bytes. A negative slot names one of a chain's locals.
struct Operand {
    i64 offset;
    int slot, type, stride[DIMENSIONS];
};

// It visits every place within `size`. The first operand is its output.
struct Instruction {
    int operation, type, count, size[DIMENSIONS];
    int limit, step;    // of an index
    int finish;         // what a product does to its results: COPY, RELU, RELU_SLOPE or TANH_SLOPE
    int may_be_sparse;  // whether a ReLU made its left matrix
    int members;        // of a chain: how many of the instructions that follow are its own
    int start;          // of a member: where along its chain it begins
    int most_parts;     // that are worth a thread each
    int free_axes;      // as bits: those along which parts do not depend on each other
    Operand operand[OPERANDS];
};

typedef char *const *Slots;
INLINE char *address(const Operand &own, Slots slots) { return slots[own.slot] + own.offset; }

// Calls `f` with where each operand begins, for each place along the first two dimensions.
template <class F>
INLINE void each_plane(const Instruction &it, Slots slots, F f) {
    char *plane[OPERANDS];
    for (i64 i = 0; i < it.size[0]; i++)
        for (i64 j = 0; j < it.size[1]; j++) {
            for (int o = 0; o < it.count; o++) {
                const Operand &own = it.operand[o];
                plane[o] = address(own, slots) + i * own.stride[0] + j * own.stride[1];
            }
            f(plane);
        }
}
