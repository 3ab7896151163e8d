// Softmax over rows of T into rows of Out, or LogSoftmax if LOGARITHM.
#include "rows.cuh"

using Real = Wide<T>;

template <int LANES> DEVICE void softmax(Out* __restrict__ y, const T* __restrict__ x, i64 rows, i64 width) {
    i64 start = row_index() * width;
    auto row = keep_row<Real, LANES>(row_index() < rows ? width : 0, [=](Real (&values)[LANES], i64 column) {
        Vector<T, LANES> vector = load<LANES>(x + start + column);
#pragma unroll
        for (int i = 0; i < LANES; i++) values[i] = widen(vector.lane[i]);
    });
    auto higher = [](Real a, Real b) { return fmax(a, b); };  // a NaN comes back through the sum
    Real peak = across_row(row.fold(lowest<Real>(), higher), higher);
    // For the logarithm the peaks are counted apart, since their 1 would swamp what is small.
    auto apart = [=](Real value) { return LOGARITHM && value - peak == 0; };
    auto add = [=](Real sum, Real value) { return apart(value) ? sum : sum + exp(value - peak); };
    Real total = sum_across_row(row.fold(0, add)), norm = 1 / total;
    if constexpr (LOGARITHM) {
        Real peaks = sum_across_row(row.fold(0, [=](Real count, Real value) { return count + apart(value); }));
        norm = log1p(total + (peaks - 1));
    }
    row.each([&](const Real (&values)[LANES], i64 column) {
        Vector<Out, LANES> result;
#pragma unroll
        for (int i = 0; i < LANES; i++)
            result.lane[i] = convert<Out>(LOGARITHM ? values[i] - peak - norm : exp(values[i] - peak) * norm);
        store(y + start + column, result);
    });
}

#define PARAMETERS Out* __restrict__ y, const T* __restrict__ x, i64 rows, i64 width
KERNEL(softmax_scalar, MAX_ROW_THREADS, PARAMETERS) { softmax<1>(y, x, rows, width); }
KERNEL(softmax_vectorized, MAX_ROW_THREADS, PARAMETERS) { softmax<FULL_VECTOR<T>>(y, x, rows, width); }
