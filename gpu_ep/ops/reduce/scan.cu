// Running totals along rows of T, by the REDUCER of reducers.cuh. A warp takes one part of a row.
// Where a row has several, scan_totals first reduces each, and a warp starts from the totals of those before its own.
#include "ends.cuh"
#include "reducers.cuh"
#include "scan.cuh"

using Reducer = REDUCER;
using State = Reducer::State;
constexpr int EACH = 4;  // neighbouring elements that a thread takes at a time

struct Scan {
    i64 rows, width, parts, part_width, exclusive, reverse;

    DEVICE i64 offset(i64 row, i64 step) const { return row * width + (reverse ? width - 1 - step : step); }
};

DEVICE State state_at(ELEMENTS(BY_REFERENCE) x, i64 at) { return Reducer::of(widen(fetch<1>(x, at).lane[0]), 0); }

struct Join {
    DEVICE State operator()(State a, State b) const { return Reducer::join(a, b); }
};

KERNEL(scan_totals, BLOCK, State* __restrict__ totals, ELEMENTS(BY_VALUE) x, PARAMETER Scan s) {
    i64 row = row_index(), part = peel(row, s.parts);
    if (row >= s.rows) return;
    i64 end = smaller(s.width, (part + 1) * s.part_width);
    State total = Reducer::none();
#pragma unroll 4
    for (i64 step = part * s.part_width + threadIdx.x; step < end; step += WARP)
        total = Reducer::join(total, state_at(x, s.offset(row, step)));
    total = across_lanes(total, Join());
    if (threadIdx.x == 0) totals[row_index()] = total;
}

KERNEL(scan, BLOCK, T* __restrict__ y, const State* __restrict__ totals, ELEMENTS(BY_VALUE) x, PARAMETER Scan s) {
    i64 row = row_index(), part = peel(row, s.parts);
    if (row >= s.rows) return;
    State carried = Reducer::none();
    if (part) {
        for (i64 earlier = threadIdx.x; earlier < part; earlier += WARP)
            carried = Reducer::join(carried, totals[row * s.parts + earlier]);
        carried = across_lanes(carried, Join());
    }
    i64 end = smaller(s.width, (part + 1) * s.part_width);
    for (i64 start = part * s.part_width; start < end; start += WARP * EACH) {
        i64 first = start + threadIdx.x * EACH;
        State own[EACH], together = Reducer::none();
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            own[i] = first + i < end ? state_at(x, s.offset(row, first + i)) : Reducer::none();
            together = Reducer::join(together, own[i]);
        }
        State before = before_lane(carried, together, Join());
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            State after = Reducer::join(before, own[i]);
            if (first + i < end)
                y[s.offset(row, first + i)] = convert<T>(Reducer::finish(s.exclusive ? before : after, 0));
            before = after;
        }
    }
}
