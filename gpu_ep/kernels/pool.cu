// Max pooling of T, or average pooling if AVERAGE. x is [images, spatial axes, channels]: channels-first
// data is pooled as images of one channel.
#include "window.cuh"

using Value = Wide<T>;

// Taps in the padding count only when asked, and those that ceil_mode adds beyond it never do.
DEVICE int counted_taps(const Sweep& sweep, i64 start, bool include_pad) {
    int taps = 0;
#pragma unroll 1
    for (i64 k = 0, at = start; k < sweep.kernel; k++, at += sweep.dilation)
        taps += include_pad ? at < sweep.extent + sweep.pad_end : sweep.inside(at);
    return taps;
}

template <int LANES>
DEVICE void pool(T* __restrict__ y, const T* __restrict__ x, const Window& window, i64 count, i64 channels,
                 bool include_pad) {
    const Sweep &depth = window.depth, &height = window.height, &width = window.width;
    i64 at = thread_index() * LANES, image = at;
    if (at >= count) return;
    i64 channel = peel(image, channels);
    i64 left = width.peel_start(image), top = height.peel_start(image), front = depth.peel_start(image);

    Value pooled[LANES];
#pragma unroll
    for (int i = 0; i < LANES; i++) pooled[i] = AVERAGE ? Value(0) : lowest<Value>();
#pragma unroll 1
    for (i64 kd = 0, d = front; kd < depth.kernel; kd++, d += depth.dilation) {
#pragma unroll 1
        for (i64 kh = 0, h = top; kh < height.kernel; kh++, h += height.dilation) {
            if (!depth.inside(d) || !height.inside(h)) continue;
#pragma unroll 1
            for (i64 kw = 0, w = left; kw < width.kernel; kw++, w += width.dilation) {
                if (!width.inside(w)) continue;
                Pack<T, LANES> pack = load<LANES>(x + window.pixel(image, d, h, w) * channels + channel);
#pragma unroll
                for (int i = 0; i < LANES; i++)
                    pooled[i] = AVERAGE ? Value(pooled[i] + widen(pack.lane[i])) : larger(pooled[i], widen(pack.lane[i]));
            }
        }
    }

    Value taps = 1;
    if (AVERAGE)
        taps = larger(1, counted_taps(depth, front, include_pad) * counted_taps(height, top, include_pad) *
                             counted_taps(width, left, include_pad));
    Pack<T, LANES> result;
#pragma unroll
    for (int i = 0; i < LANES; i++) result.lane[i] = convert<T>(pooled[i] / taps);
    store(y + at, result);
}

#define PARAMETERS T* __restrict__ y, const T* __restrict__ x, PARAMETER Window window, i64 count, i64 channels, i64 pad
KERNEL(pool_scalar, BLOCK, PARAMETERS) { pool<1>(y, x, window, count, channels, pad); }
KERNEL(pool_packed, BLOCK, PARAMETERS) { pool<FULL_PACK<T>>(y, x, window, count, channels, pad); }
