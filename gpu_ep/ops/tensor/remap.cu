// Pad and nearest Resize, for any type: each coordinate of the result names one of the input, or none.
#include "layout.cuh"
#include "line.cuh"

// The modes of Pad, then Resize. An axis that does not change is CONSTANT, with nothing before it.
enum Rule { CONSTANT, EDGE, REFLECT, WRAP, NEAREST, NEAREST_INSIDE };

struct Axis {
    i64 outputs, extent, stride, rule, before;
    Line<float> line;
    float threshold, unused;  // a position rounds up if its fraction is above the threshold

    // Negative where the result is the filling.
    DEVICE i64 source(i64 output) const {
        i64 at = output - before;
        if (rule >= NEAREST) {
            float position = line.position(output), below = floor(position);
            if (rule == NEAREST_INSIDE && (position < 0 || position > float(extent - 1))) return -1;
            at = i64(below) + (position - below > threshold);
        }
        if (at >= 0 && at < extent) return at;
        if (rule == CONSTANT) return -1;
        if (rule != REFLECT && rule != WRAP) return at < 0 ? 0 : extent - 1;
        i64 period = rule == WRAP ? extent : larger<i64>(2 * extent - 2, 1), laps = magnitude(at);
        i64 phase = peel(laps, period);
        if (rule == WRAP) return at < 0 && phase ? extent - phase : phase;
        return phase < extent ? phase : period - phase;
    }
};

struct Walk {
    i64 threads, threads_per_row, row_stride, rank;  // the stride is the result's
    Axis axes[MAX_RANK];  // innermost first, in units
};

// One element of `bytes` bytes, at `address` if that is not null and else in `bits`, repeated to fill a unit.
template <class U> DEVICE U filling(const void* address, u64 bits, int bytes) {
    if (address)
        bits = bytes == 1   ? *static_cast<const u8*>(address)
               : bytes == 2 ? *static_cast<const u16*>(address)
               : bytes == 4 ? *static_cast<const u32*>(address)
                            : *static_cast<const u64*>(address);
    bits &= ~0ull >> (64 - 8 * bytes);
#pragma unroll
    for (int filled = 1; filled < 8; filled *= 2)
        if (filled >= bytes) bits |= bits << 8 * filled;
    return from_bits<U>(Sixteen{bits, bits});
}

// A thread that moves narrow units takes several of a row, so that it finds the row only once.
template <class U>
DEVICE void remap(U* __restrict__ y, const U* __restrict__ x, const Walk& walk, const void* value, i64 bits,
                  i64 bytes) {
    i64 row = thread_index();
    if (row >= walk.threads) return;
    const Axis& inner = walk.axes[0];
    i64 column = peel(row, walk.threads_per_row), start = row * walk.row_stride, offset = 0;
    bool inside = true;
#pragma unroll 1
    for (int n = 1; n < walk.rank; n++) {
        const Axis& axis = walk.axes[n];
        i64 at = axis.source(n + 1 < walk.rank ? peel(row, axis.outputs) : row);
        inside &= at >= 0;
        offset += at * axis.stride;
    }
#pragma unroll
    for (int i = 0; i < (sizeof(U) < 16 ? 4 : 1); i++, column += walk.threads_per_row) {
        if (column >= inner.outputs) break;
        i64 at = inner.source(column);
        y[start + column] = inside && at >= 0 ? x[offset + at * inner.stride] : filling<U>(value, bits, bytes);
    }
}

#define REMAP(N) \
    KERNEL(remap_##N, BLOCK, Unit<N>* __restrict__ y, const Unit<N>* __restrict__ x, PARAMETER Walk walk, \
           const void* value, i64 bits, i64 bytes) { \
        remap(y, x, walk, value, bits, bytes); \
    }
FOR_EACH_UNIT(REMAP)
