// y = formula(inputs), over broadcast and strided inputs. formula.py and map_generator.py define:
//   formula()    a function of the widened inputs, which may set `fault`, and NUMBERS, the count of its scalars
//   INPUTS(X)    X(number, type) for each input, and ARITY, their count
//   Out          the result's type
//   MAX_LANES    how many elements a thread takes where it can
#include "fault.cuh"
#include "input.cuh"
#include "layout.cuh"

using Walk = Layout<1 + ARITY>;  // y, then the inputs

#define POINTER(n, T) , const T* __restrict__ in##n
#define PARAMETERS(STRUCT) \
    STRUCT(Walk) walk, i64 inverse_width, STRUCT(Numbers<NUMBERS>) numbers, i64 sources, Out* __restrict__ y INPUTS(POINTER)
#define FORWARD(n, T) , in##n
#define ARGUMENTS walk, inverse_width, numbers, sources, y INPUTS(FORWARD)

#define VECTOR(n, T) , const Vector<T, LANES>& vector##n
#define LANE(n, T) , widen(vector##n.lane[i])
#define PASS(n, T) , vector##n

// Returns whether the formula faulted.
template <int LANES> DEVICE bool compute(Out* y, const Numbers<NUMBERS>& numbers INPUTS(VECTOR)) {
    Vector<Out, LANES> result;
    bool fault = false;
#pragma unroll
    for (int i = 0; i < LANES; i++) result.lane[i] = convert<Out>(formula(fault, numbers INPUTS(LANE)));
    store(y, result);
    return fault;
}

template <int LANES> DEVICE bool apply(i64 index, PARAMETERS(BY_REFERENCE)) {
    i64 offsets[1 + ARITY];
    walk.locate(index, offsets);
#define FETCH(n, T) Input<LANES, T> input##n(in##n, offsets[1 + n], walk.axes[0].strides[1 + n], source_of(sources, n));
#define SPREAD(n, T) auto vector##n = input##n.lanes(walk.axes[0].strides[1 + n]);
    INPUTS(FETCH)
    INPUTS(SPREAD)
    return compute<LANES>(y + offsets[0], numbers INPUTS(PASS));
}

KERNEL(map_scalar, BLOCK, Fault* fault, i64 check, PARAMETERS(BY_VALUE)) {
    i64 index = thread_index();
    if (index < walk.count && apply<1>(index, ARGUMENTS)) report(fault, check);
}

// Needs inner strides of 0 or 1, and rows aligned for vector loads. Only a walk of rank 1 has a tail.
KERNEL(map_vectorized, BLOCK, Fault* fault, i64 check, PARAMETERS(BY_VALUE)) {
    i64 index = thread_index() * MAX_LANES;
    bool faulted = false;
    if (index + MAX_LANES <= walk.count) {
        faulted = apply<MAX_LANES>(index, ARGUMENTS);
    } else {
#pragma unroll 1
        for (; index < walk.count; index++) faulted |= apply<1>(index, ARGUMENTS);
    }
    if (faulted) report(fault, check);
}

// The usual case, in 32 bits: one row or several, of whole vectors in memory. `inverse_width` is 2^64 over the length
// of a row, rounded up, or 0 if there is only one.
KERNEL(map_rows, BLOCK, Fault* fault, i64 check, PARAMETERS(BY_VALUE)) {
    u32 index = (blockIdx.x * BLOCK + threadIdx.x) * MAX_LANES;
    if (index >= u32(walk.count)) return;
    u32 row = ((u64(inverse_width) >> 32) * index + (u64(u32(inverse_width)) * index >> 32)) >> 32;
    u32 column = index - row * u32(walk.axes[0].extent);
#define LOAD(n, T) auto vector##n = load<MAX_LANES>(in##n + (row * u32(walk.axes[1].strides[1 + n]) + column));
    INPUTS(LOAD)
    Out* to = y + (row * u32(walk.axes[1].strides[0]) + column);
    if (compute<MAX_LANES>(to, numbers INPUTS(PASS))) report(fault, check);
}
