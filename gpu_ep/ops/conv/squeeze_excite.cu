// y = gate::formula(hidden::formula(mean(x) w1 + b1) w2 + b2), for x as [images, pixels, channels].
//
// The first layer is linear, so each block of `squeeze` applies it to its own piece of the mean. Both kernels thus
// spread the weights over many blocks, and read them once for each image. Sums have a fixed order.
#include "rows.cuh"

using Real = Wide<T>;
constexpr int MAX_HIDDEN = 512, ROW_THREADS = 8;

// An image has slabs * parts pieces: a slab is some channels, and a part some pixels.
struct Sizes { i64 pixels, channels, slabs, parts, hidden, outputs; };

// `shares` is [images, pieces, hidden]. The threads along x take a slab's vectors, and those along y share the pixels.
template <int LANES>
DEVICE void squeeze(Real* __restrict__ shares, const T* __restrict__ x, const T* __restrict__ w, const Sizes& sizes) {
    using Sums = Vector<Real, LANES>;
    __shared__ Sums shared[BLOCK];
    __shared__ Real means[ROW_THREADS * LANES];
    i64 image = blockIdx.x, first = peel(image, sizes.slabs) * blockDim.x * LANES, part = peel(image, sizes.parts);
    i64 channel = first + threadIdx.x * LANES, end = channel < sizes.channels ? sizes.pixels : 0;

    Sums sums = {};
#pragma unroll 4
    for (i64 pixel = part * blockDim.y + threadIdx.y; pixel < end; pixel += sizes.parts * blockDim.y) {
        Vector<T, LANES> vector = load<LANES>(x + (image * sizes.pixels + pixel) * sizes.channels + channel);
#pragma unroll
        for (int i = 0; i < LANES; i++) sums.lane[i] += widen(vector.lane[i]);
    }
    sums = across_groups(sums, shared, [](Sums a, Sums b) {
#pragma unroll
        for (int i = 0; i < LANES; i++) a.lane[i] += b.lane[i];
        return a;
    });
    if (threadIdx.y == 0) {
#pragma unroll
        for (int i = 0; i < LANES; i++) means[threadIdx.x * LANES + i] = sums.lane[i] / Real(sizes.pixels);
    }
    __syncthreads();

    int width = smaller<i64>(blockDim.x * LANES, sizes.channels - first);
    for (int unit = threadIdx.y * blockDim.x + threadIdx.x; unit < sizes.hidden; unit += BLOCK) {
        Real share = 0;
#pragma unroll 16
        for (int at = 0; at < width; at++) share += means[at] * widen(w[(first + at) * sizes.hidden + unit]);
        shares[blockIdx.x * sizes.hidden + unit] = share;
    }
}

#define SQUEEZE Real* __restrict__ shares, const T* __restrict__ x, const T* __restrict__ w, PARAMETER Sizes sizes
KERNEL(squeeze_scalar, BLOCK, SQUEEZE) { squeeze<1>(shares, x, w, sizes); }
KERNEL(squeeze_vectorized, BLOCK, SQUEEZE) { squeeze<FULL_VECTOR<T>>(shares, x, w, sizes); }

// A block finishes its image's hidden layer, and then makes blockDim.x outputs, each shared by the threads along y.
KERNEL(excite, MAX_HIDDEN, T* __restrict__ y, const Real* __restrict__ shares, const T* __restrict__ b1,
       const T* __restrict__ w, const T* __restrict__ b2, PARAMETER Sizes sizes,
       PARAMETER Numbers<hidden::NUMBERS> hidden_numbers, PARAMETER Numbers<gate::NUMBERS> gate_numbers) {
    __shared__ Real shared[MAX_HIDDEN], units[MAX_HIDDEN];
    i64 image = blockIdx.x, pieces = sizes.slabs * sizes.parts;
    i64 output = peel(image, (sizes.outputs + blockDim.x - 1) / blockDim.x) * blockDim.x + threadIdx.x;
    int own = threadIdx.y * blockDim.x + threadIdx.x, width = sizes.hidden, teams = MAX_HIDDEN / width;
    bool fault = false;  // no formula that can fault is fused

    Real sum = 0;
#pragma unroll 8
    for (i64 at = own; own < teams * width && at < pieces * width; at += teams * width)
        sum += shares[image * pieces * width + at];
    shared[own] = sum;
    __syncthreads();
    if (own < width) {
        for (int team = 1; team < smaller<i64>(teams, pieces); team++) sum += shared[team * width + own];
        units[own] = hidden::formula(fault, hidden_numbers, sum + widen(b1[own]));
    }
    __syncthreads();

    sum = 0;
#pragma unroll 8
    for (int unit = threadIdx.y; output < sizes.outputs && unit < width; unit += blockDim.y)
        sum += units[unit] * widen(w[unit * sizes.outputs + output]);
    sum = across_groups(sum, shared, [](Real a, Real b) { return a + b; });
    if (threadIdx.y == 0 && output < sizes.outputs)
        y[image * sizes.outputs + output] = convert<T>(gate::formula(fault, gate_numbers, sum + widen(b2[output])));
}
