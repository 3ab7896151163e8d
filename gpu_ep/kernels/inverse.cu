// Inverses of matrices of T, by elimination with partial pivoting. The threads of a row (rows.cuh) share one matrix.
#include "rows.cuh"

using Real = Wide<T>;
struct Pivot { Real size; int row; };

// No pivot is a NaN while there is a choice. A NaN spreads from its row either way, since no step skips a zero.
DEVICE Pivot better(Pivot a, Pivot b) { return a.size > b.size || (a.size == b.size && a.row < b.row) ? a : b; }

// `work` has room for each matrix with the identity beside it. Threads beyond the last matrix only meet the barriers.
KERNEL(inverse, MAX_ROW_THREADS, T* __restrict__ y, Real* work, const T* __restrict__ x, i64 matrices, i64 side) {
    i64 matrix = row_index(), n = matrix < matrices ? side : 0, width = 2 * n;
    Real* a = work + matrix * n * width;
    for (i64 at = threadIdx.x; at < n * n; at += blockDim.x) {
        i64 row = at, column = peel(row, n);
        a[row * width + column] = widen(x[matrix * n * n + at]);
        a[row * width + n + column] = row == column;
    }
    for (int k = 0; k < side; k++) {
        __syncthreads();
        Pivot best = {-1, k};
        for (int row = k + threadIdx.x; row < n; row += blockDim.x) best = better({fabs(a[row * width + k]), row}, best);
        best = across_row(best, [](Pivot a, Pivot b) { return better(a, b); });
        __syncthreads();
        for (i64 column = k + threadIdx.x; column < width; column += blockDim.x) {
            Real moved = a[best.row * width + column];
            a[best.row * width + column] = a[k * width + column];
            a[k * width + column] = moved;
        }
        __syncthreads();
        Real pivot = n ? a[k * width + k] : 0;
        if (pivot == 0) pivot = 1;  // only zeros lie below it; the division at the end gives the infinities
        i64 below = n ? n - k - 1 : 0, right = below + n;
        for (i64 at = threadIdx.x; at < below * right; at += blockDim.x) {
            i64 row = at, column = k + 1 + peel(row, right);
            row += k + 1;
            a[row * width + column] -= a[row * width + k] / pivot * a[k * width + column];
        }
    }
    __syncthreads();
    // Each thread solves whole columns, from the last row up.
    for (i64 column = threadIdx.x; column < n; column += blockDim.x) {
        Real* solution = a + n + column;
#pragma unroll 1
        for (i64 row = n - 1; row >= 0; row--) {
            Real rest = solution[row * width];
            for (i64 k = row + 1; k < n; k++) rest -= a[row * width + k] * solution[k * width];
            solution[row * width] = rest /= a[row * width + row];
            y[(matrix * n + row) * n + column] = convert<T>(rest);
        }
    }
}
