// y = formula(conv(before::formula(x), w) + bias, vectors...), where each filter reads one channel. x and y are
// channels-last, w is [taps, filters] and `vectors` [count, filters]. Sums are kept as Sum; formulas come from formula.py.
// A thread takes neighbouring pixels of one row, which share each load of the weights.
#include "window.cuh"

constexpr int PIXELS = 2;

struct Sizes { i64 threads, filters, channels; };

template <int LANES>
DEVICE void depthwise(Out* __restrict__ y, const T* __restrict__ x, const T* __restrict__ w, const T* __restrict__ bias,
                      const T* __restrict__ vectors, const Window& window, const Sizes& sizes,
                      const Numbers<NUMBERS>& numbers, const Numbers<before::NUMBERS>& earlier_numbers) {
    const WindowAxis &depth = window.depth, &height = window.height, &width = window.width;
    i64 image = thread_index();
    if (image >= sizes.threads) return;
    i64 filter = peel(image, sizes.filters / LANES) * LANES;
    i64 column = peel(image, (width.outputs + PIXELS - 1) / PIXELS) * PIXELS, pixel = image * width.outputs + column;
    i64 left = column * width.stride - width.pad_begin, top = height.peel_start(image), front = depth.peel_start(image);
    x += LANES > 1 ? filter : filter * sizes.channels / sizes.filters;
    w += filter;

    bool fault = false;  // no formula that can fault is fused
    Sum sums[PIXELS][LANES] = {};
#pragma unroll 1
    for (i64 kd = 0, d = front; kd < depth.kernel; kd++, d += depth.dilation) {
#pragma unroll 1
        for (i64 kh = 0, h = top; kh < height.kernel; kh++, h += height.dilation, w += width.kernel * sizes.filters) {
            if (!depth.inside(d) || !height.inside(h)) continue;
            const T* row = x + window.pixel(image, d, h, 0) * sizes.channels;
#pragma unroll 3
            for (int kw = 0; kw < width.kernel; kw++) {
                Vector<T, LANES> weights = load<LANES>(w + kw * sizes.filters);
#pragma unroll
                for (int p = 0; p < PIXELS; p++) {
                    i64 at = left + p * width.stride + kw * width.dilation;
                    Vector<T, LANES> vector =
                        width.inside(at) ? load<LANES>(row + at * sizes.channels) : Vector<T, LANES>{};
#pragma unroll
                    for (int i = 0; i < LANES; i++) {
                        Sum element = before::formula(fault, earlier_numbers, Sum(widen(vector.lane[i])));
                        if (HAS_BEFORE && !width.inside(at)) element = 0;  // the padding comes after it
                        sums[p][i] += element * Sum(widen(weights.lane[i]));
                    }
                }
            }
        }
    }

    Vector<T, LANES> addend = bias ? load<LANES>(bias + filter) : Vector<T, LANES>{};
#define LOAD(n, Type) Vector<T, LANES> vector##n = load<LANES>(vectors + n * sizes.filters + filter);
#define PASS(n, Type) , Type(widen(vector##n.lane[i]))
    VECTORS(LOAD)
#pragma unroll
    for (int p = 0; p < PIXELS; p++) {
        Vector<Out, LANES> result;
#pragma unroll
        for (int i = 0; i < LANES; i++)
            result.lane[i] = convert<Out>(formula(fault, numbers, sums[p][i] + Sum(widen(addend.lane[i])) VECTORS(PASS)));
        if (column + p < width.outputs) store(y + (pixel + p) * sizes.filters + filter, result);
    }
}

#define PARAMETERS \
    Out* __restrict__ y, const T* __restrict__ x, const T* __restrict__ w, const T* __restrict__ bias, \
        const T* __restrict__ vectors, PARAMETER Window window, PARAMETER Sizes sizes, \
        PARAMETER Numbers<NUMBERS> numbers, PARAMETER Numbers<before::NUMBERS> earlier_numbers
#define ARGUMENTS y, x, w, bias, vectors, window, sizes, numbers, earlier_numbers
KERNEL(depthwise_scalar, BLOCK, PARAMETERS) { depthwise<1>(ARGUMENTS); }
KERNEL(depthwise_vectorized, BLOCK, PARAMETERS) { depthwise<FULL_VECTOR<T>>(ARGUMENTS); }
