// col2im, the transpose of unfold.cu: each element of the channels-last y sums the entries of `rows` that cover it.
// It gathers, so there are no atomics.
#include "window.cuh"

// Calls visit(tap, output) for each window that covers `at`.
template <class Visit> DEVICE void covering(const Sweep& sweep, i64 at, Visit visit) {
    i64 last = at + sweep.pad_begin, reach = peel(last, sweep.stride);
#pragma unroll 1
    for (i64 output = last; output >= 0 && reach <= (sweep.kernel - 1) * sweep.dilation; output--, reach += sweep.stride) {
        i64 tap = reach;
        if (output < sweep.outputs && (sweep.dilation == 1 || peel(tap, sweep.dilation) == 0)) visit(tap, output);
    }
}

struct Sizes { i64 count, groups, group_channels; };

template <int LANES>
DEVICE void fold(T* __restrict__ y, const T* __restrict__ rows, const Window& window, const Sizes& sizes) {
    const Sweep &depth = window.depth, &height = window.height, &width = window.width;
    i64 at = thread_index() * LANES, image = at;
    if (at >= sizes.count) return;
    i64 channel = peel(image, sizes.group_channels), group = peel(image, sizes.groups);
    i64 w = peel(image, width.extent), h = peel(image, height.extent), d = peel(image, depth.extent);

    Wide<T> sums[LANES] = {};
    covering(depth, d, [&](i64 kd, i64 od) {
        covering(height, h, [&](i64 kh, i64 oh) {
            covering(width, w, [&](i64 kw, i64 ow) {
                i64 row = ((image * depth.outputs + od) * height.outputs + oh) * width.outputs + ow;
                i64 tap = (((row * sizes.groups + group) * depth.kernel + kd) * height.kernel + kh) * width.kernel + kw;
                Pack<T, LANES> pack = load<LANES>(rows + tap * sizes.group_channels + channel);
#pragma unroll
                for (int i = 0; i < LANES; i++) sums[i] += widen(pack.lane[i]);
            });
        });
    });
    Pack<T, LANES> result;
#pragma unroll
    for (int i = 0; i < LANES; i++) result.lane[i] = convert<T>(sums[i]);
    store(y + at, result);
}

#define PARAMETERS T* __restrict__ y, const T* __restrict__ rows, PARAMETER Window window, PARAMETER Sizes sizes
KERNEL(fold_scalar, BLOCK, PARAMETERS) { fold<1>(y, rows, window, sizes); }
KERNEL(fold_packed, BLOCK, PARAMETERS) { fold<FULL_PACK<T>>(y, rows, window, sizes); }
