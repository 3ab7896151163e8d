// CumSum along rows of T. A warp takes a row, 32 elements at a time.
#include "rows.cuh"

KERNEL(cumulative_sum, BLOCK, T* __restrict__ y, const T* __restrict__ x, i64 rows, i64 width, i64 exclusive,
       i64 reverse) {
    i64 row = row_index();
    if (row >= rows) return;
    Total<T> carried = 0;
    for (i64 start = 0; start < width; start += WARP) {
        i64 step = start + threadIdx.x, at = row * width + (reverse ? width - 1 - step : step);
        Total<T> own = step < width ? Total<T>(widen(x[at])) : 0, total = own, before = carried;
#pragma unroll
        for (int mask = 1; mask < WARP; mask *= 2) {
            Total<T> other = exchange(total, mask);
            if (threadIdx.x & mask) before += other;
            total += other;
        }
        if (step < width) y[at] = convert<T>(exclusive ? before : before + own);
        carried += total;
    }
}
