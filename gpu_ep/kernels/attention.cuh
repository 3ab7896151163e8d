// What the attention kernels share: y = softmax(formula(q k', operands)) v, with no score ever stored.
//
// ops/attention.py defines T, and through ops/formula.py the formula, whose input 0 is the raw score;
// OPERANDS(X) lists its other inputs. Rows of q, k, v and y are contiguous, aligned, and a whole number of packs.
// Steps from key to key, and from row to row of q, are small enough for 32-bit offsets within a tile.
#include "layout.cuh"

constexpr int LANES = FULL_PACK<T>;

enum { Y, Q, K, V };  // operand n follows as V + n
using Walk = Layout<V + ARITY>;  // over the batch axes

struct Problem {
    i64 queries, keys, head, value_head;
    i64 zero_nan_rows;  // a row whose softmax is NaN, as a fully masked one is, gives zeros
    i64 sources;
    i64 row_strides[V + ARITY], column_strides[V + ARITY];
};

#define POINTER(n, U) , const U* __restrict__ in##n
#define PARAMETERS(STRUCT) \
    STRUCT(Walk) walk, STRUCT(Problem) p, STRUCT(Numbers<NUMBERS>) numbers, T* __restrict__ y, \
    const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v OPERANDS(POINTER)
#define FORWARD(n, U) , in##n
#define ARGUMENTS walk, p, numbers, y, q, k, v OPERANDS(FORWARD)

#define OPERAND(n, U) \
    , widen(element(in##n, offsets[V + n] + query * p.row_strides[V + n] + start * p.column_strides[V + n] + \
                               key * int(p.column_strides[V + n]), source_of(p.sources, n - 1)))

// `key` counts from `start`, so that each score's address costs one 32-bit multiply-add.
DEVICE float score(float product, i64 query, i64 start, int key, const i64 (&offsets)[V + ARITY], PARAMETERS(BY_REFERENCE)) {
    bool fault = false;
    return formula(fault, numbers, product OPERANDS(OPERAND));
}

// What is subtracted from the scores. While all have been -inf, that must not be -inf too.
DEVICE float shift_for(float peak) { return peak == lowest<float>() ? 0 : peak; }

// The subtraction comes first: a mask's -3.4e38 would overflow if it were scaled.
DEVICE float weight(float score, float shift) { return exp2((score - shift) * 1.4426950408889634f); }

DEVICE T normalized(float sum, float inverse_total, const Problem& p) {
    bool undefined = !(inverse_total < highest<float>());
    return convert<T>(undefined && p.zero_nan_rows ? 0.f : sum * inverse_total);
}
