// LayerNormalization over rows of T.
#include "rows.cuh"

using Real = Wide<T>;

// `bias`, `means` and `inverse_deviations` may be null. A stride is 0 when all rows share the gain or the bias.
#define PARAMETERS \
    T* __restrict__ y, float* means, float* inverse_deviations, const T* __restrict__ x, const T* __restrict__ gain, \
    i64 gain_stride, const T* __restrict__ bias, i64 bias_stride, i64 rows, i64 width, double epsilon
#define ARGUMENTS y, means, inverse_deviations, x, gain, gain_stride, bias, bias_stride, rows, width, epsilon

template <int LANES> DEVICE void layer_norm(PARAMETERS) {
    i64 index = row_index();
    Row<T, LANES> row(x + index * width, index < rows ? width : 0);
    // Two passes, over registers: the one-pass variance cancels when the mean is large.
    Real mean = sum_across_row(row.fold(0, [](Real sum, Real value) { return sum + value; })) / Real(width);
    Real squares = sum_across_row(row.fold(0, [=](Real sum, Real value) {
        return sum + (value - mean) * (value - mean);
    }));
    Real inverse_deviation = 1 / sqrt(squares / Real(width) + Real(epsilon));

    row.each([&](const Real (&values)[LANES], i64 column) {
        Pack<T, LANES> gains = load<LANES>(gain + index * gain_stride + column), biases = {}, result;
        if (bias) biases = load<LANES>(bias + index * bias_stride + column);
#pragma unroll
        for (int i = 0; i < LANES; i++) {
            Real unit = (values[i] - mean) * inverse_deviation;
            result.lane[i] = convert<T>(unit * widen(gains.lane[i]) + widen(biases.lane[i]));
        }
        store(y + index * width + column, result);
    });
    if (threadIdx.x == 0 && index < rows) {
        if (means) means[index] = mean;
        if (inverse_deviations) inverse_deviations[index] = inverse_deviation;
    }
}

KERNEL(layer_norm_scalar, MAX_ROW_THREADS, PARAMETERS) { layer_norm<1>(ARGUMENTS); }
KERNEL(layer_norm_packed, MAX_ROW_THREADS, PARAMETERS) { layer_norm<FULL_PACK<T>>(ARGUMENTS); }
