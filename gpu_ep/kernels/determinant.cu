// Det of matrices of T, by elimination with partial pivoting. The threads of a row (rows.cuh) share one matrix.
#include "rows.cuh"

using Real = Wide<T>;
struct Pivot { Real size; int row; };

// A NaN wins, so that it reaches the result.
DEVICE Pivot better(Pivot a, Pivot b) {
    if (a.size != a.size || b.size != b.size) return a.size != a.size && (b.size == b.size || a.row < b.row) ? a : b;
    return a.size > b.size || (a.size == b.size && a.row < b.row) ? a : b;
}

// `work` has room for a copy of x. Threads beyond the last matrix only keep the others company at the barriers.
KERNEL(determinant, MAX_ROW_THREADS, T* __restrict__ y, Real* work, const T* __restrict__ x, i64 matrices, i64 side) {
    i64 matrix = row_index(), n = matrix < matrices ? side : 0;
    Real* a = work + matrix * n * n;
    for (i64 at = threadIdx.x; at < n * n; at += blockDim.x) a[at] = widen(x[matrix * n * n + at]);
    double product = 1;
    for (int k = 0; k < side; k++) {
        __syncthreads();
        Pivot best = {-1, k};
        for (int row = k + threadIdx.x; row < n; row += blockDim.x) best = better(best, {fabs(a[row * n + k]), row});
        best = across_row(best, [](Pivot a, Pivot b) { return better(a, b); });
        __syncthreads();
        for (i64 column = k + threadIdx.x; column < n; column += blockDim.x) {
            Real moved = a[best.row * n + column];
            a[best.row * n + column] = a[k * n + column];
            a[k * n + column] = moved;
        }
        __syncthreads();
        Real pivot = n ? a[k * n + k] : 0;
        product *= best.row == k ? pivot : -pivot;
        if (pivot == 0) pivot = 1;  // only zeros lie below it, but a NaN in its row must still spread
        i64 rest = n ? n - k - 1 : 0;
        for (i64 at = threadIdx.x; at < rest * rest; at += blockDim.x) {
            i64 row = at, column = k + 1 + peel(row, rest);
            row += k + 1;
            a[row * n + column] -= a[row * n + k] / pivot * a[k * n + column];
        }
    }
    if (matrix < matrices && threadIdx.x == 0) y[matrix] = convert<T>(product);
}
