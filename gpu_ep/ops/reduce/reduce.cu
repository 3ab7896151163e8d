// Reduces the middle axis of x, [outer, width, inner], of type T to Out, with the struct that REDUCER names.
//
// When there are too few outputs to fill the card, gridDim.y blocks share each. They leave their states in
// `partials`, [outputs, gridDim.y], for reduce_partials. No atomics are used, so results repeat exactly.
#include "ends.cuh"
#include "reducers.cuh"
#include "rows.cuh"

using Reducer = REDUCER;
using State = Reducer::State;
static_assert(sizeof(State) <= 16);

DEVICE void deliver(TOTALS(BY_REFERENCE) y, State* partials, i64 output, State state, i64 width) {
    if (partials) partials[output * gridDim.y + blockIdx.y] = state;
    else put(y, output, convert<Out>(Reducer::finish(state, width)));
}

DEVICE State join_row(State state) {
    return across_row(state, [](State a, State b) { return Reducer::join(a, b); });
}

#define ROWS(STRUCT) TOTALS(STRUCT) y, State* partials, ELEMENTS(STRUCT) x, i64 rows, i64 width

template <int LANES> DEVICE void reduce_rows(ROWS(BY_REFERENCE)) {
    i64 row = row_index(), end = row < rows ? width : 0, step = i64(gridDim.y) * blockDim.x * LANES;
    State state = Reducer::none();
#pragma unroll 2
    for (i64 at = (i64(blockIdx.y) * blockDim.x + threadIdx.x) * LANES; at < end; at += step) {
        Vector<T, LANES> vector = fetch<LANES>(x, row * width + at);
#pragma unroll
        for (int i = 0; i < LANES; i++) state = Reducer::join(state, Reducer::of(widen(vector.lane[i]), at + i));
    }
    state = join_row(state);
    if (threadIdx.x == 0 && row < rows) deliver(y, partials, row, state, width);
}

KERNEL(reduce_scalar, MAX_ROW_THREADS, ROWS(BY_VALUE)) { reduce_rows<1>(y, partials, x, rows, width); }
KERNEL(reduce_vectorized, MAX_ROW_THREADS, ROWS(BY_VALUE)) { reduce_rows<MAX_LANES>(y, partials, x, rows, width); }

// Threads along x take neighbouring outputs, so that their loads coalesce; those along y share the reduced axis.
KERNEL(reduce_columns, BLOCK, TOTALS(BY_VALUE) y, State* partials, ELEMENTS(BY_VALUE) x, i64 outputs, i64 width,
       i64 inner) {
    __shared__ State states[BLOCK];
    i64 output = thread_index(), outer = output, end = output < outputs ? width : 0;
    i64 column = peel(outer, inner);
    State state = Reducer::none();
#pragma unroll 4
    for (i64 at = i64(blockIdx.y) * blockDim.y + threadIdx.y; at < end; at += i64(gridDim.y) * blockDim.y)
        state = Reducer::join(state, Reducer::of(widen(fetch<1>(x, (outer * width + at) * inner + column).lane[0]), at));
    state = across_groups(state, states, [](State a, State b) { return Reducer::join(a, b); });
    if (threadIdx.y == 0 && output < outputs) deliver(y, partials, output, state, width);
}

KERNEL(reduce_partials, MAX_ROW_THREADS, TOTALS(BY_VALUE) y, const State* __restrict__ partials, i64 outputs,
       i64 parts, i64 width) {
    i64 output = row_index(), end = output < outputs ? parts : 0;
    State state = Reducer::none();
    for (i64 at = threadIdx.x; at < end; at += blockDim.x) state = Reducer::join(state, partials[output * parts + at]);
    state = join_row(state);
    if (threadIdx.x == 0 && output < outputs) deliver(y, nullptr, output, state, width);
}
