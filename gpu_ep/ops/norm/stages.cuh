// The stages of a norm. stages.py defines:
//   STAGES(X)    X(number, next number, type in memory, whether it is stored, what is measured) for each
//   stageN       a namespace with its formula(), of the carried value, the sum of squares and all the operands
// and the norm's generator defines:
//   OPERANDS(X)  X(number, type, ...) for each, and OPERAND_COUNT
//   Real         the type of the carried values and of the statistics
//   MAX_LANES

enum Measure { NOTHING, VARIANCE, MEAN_SQUARE, SUM_OF_SQUARES };

#define STAGE_PARAMETERS(n, next, T, ...) , Numbers<stage##n::NUMBERS> numbers##n, double epsilon##n, T* __restrict__ y##n
#define STAGE_ARGUMENTS(n, ...) , numbers##n, epsilon##n, y##n

// Runs a stage on `values`, with each operand's lanes in vectorN. The compiler drops the loads of those it does not read.
#define OPERAND_LANE(n, ...) , widen(vector##n.lane[i])
#define RUN_STAGE(n, squares) \
    _Pragma("unroll") for (int i = 0; i < LANES; i++) { \
        bool never; \
        values[i] = stage##n::formula(never, numbers##n, values[i], squares OPERANDS(OPERAND_LANE)); \
    }

template <class T, int LANES> DEVICE void write(T* to, const Real (&values)[LANES]) {
    Vector<T, LANES> vector;
#pragma unroll
    for (int i = 0; i < LANES; i++) vector.lane[i] = convert<T>(values[i]);
    store(to, vector);
}

template <int LANES, class T> DEVICE Vector<T, LANES> in_every_lane(T x) {
    Vector<T, LANES> vector;
#pragma unroll
    for (int i = 0; i < LANES; i++) vector.lane[i] = x;
    return vector;
}
