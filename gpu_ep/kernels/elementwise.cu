// y = FORMULA(x0, x1, ...), over broadcast and strided inputs. ops/map_generator.py defines:
//   Out          the result's type
//   INPUTS(X)    X(number, type) for each input, and ARITY, their count
//   FORMULA      an expression in the widened inputs, which may set `fault`
//   MAX_LANES    how many elements of the widest type fill 16 bytes
#include "fault.cuh"
#include "formulas.cuh"
#include "layout.cuh"

using Walk = Layout<1 + ARITY>;  // y, then the inputs

#define POINTER(n, T) , const T* __restrict__ in##n
#define FORWARD(n, T) , in##n

// A scalar that the host knows arrives in place of its pointer.
template <int LANES, class T> DEVICE Pack<T, LANES> fetch(const T* x, i64 offset, i64 stride, bool by_value) {
    if (LANES > 1 && stride) return load<LANES>(x + offset);
    T scalar = by_value ? from_bits<T>(x) : x[offset];
    Pack<T, LANES> pack;
#pragma unroll
    for (int i = 0; i < LANES; i++) pack.lane[i] = scalar;
    return pack;
}

// Returns whether the formula faulted.
template <int LANES> DEVICE bool apply(i64 index, const Walk& walk, i64 by_value, Out* __restrict__ y INPUTS(POINTER)) {
    i64 offsets[1 + ARITY];
    walk.locate(index, offsets);
#define FETCH(n, T) auto pack##n = fetch<LANES>(in##n, offsets[1 + n], walk.axes[0].strides[1 + n], by_value >> n & 1);
    INPUTS(FETCH)
    Pack<Out, LANES> result;
    bool fault = false;
#pragma unroll
    for (int i = 0; i < LANES; i++) {
#define WIDEN(n, T) Wide<T> x##n = widen(pack##n.lane[i]);
        INPUTS(WIDEN)
        result.lane[i] = convert<Out>(FORMULA);
    }
    store(y + offsets[0], result);
    return fault;
}

#define PARAMETERS PARAMETER Walk walk, i64 by_value, Fault* fault, i64 check, Out* __restrict__ y INPUTS(POINTER)

KERNEL(map_scalar, BLOCK, PARAMETERS) {
    i64 index = thread_index();
    if (index < walk.count && apply<1>(index, walk, by_value, y INPUTS(FORWARD))) report(fault, check);
}

// Needs inner strides of 0 or 1, and rows that start on a pack. Only a walk of rank 1 has a tail.
KERNEL(map_packed, BLOCK, PARAMETERS) {
    i64 index = thread_index() * MAX_LANES;
    bool faulted = false;
    if (index + MAX_LANES <= walk.count) {
        faulted = apply<MAX_LANES>(index, walk, by_value, y INPUTS(FORWARD));
    } else {
#pragma unroll 1
        for (; index < walk.count; index++) faulted |= apply<1>(index, walk, by_value, y INPUTS(FORWARD));
    }
    if (faulted) report(fault, check);
}
