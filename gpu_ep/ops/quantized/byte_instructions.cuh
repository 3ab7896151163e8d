// Instructions on 8-bit integers. Weights are i8; X is i8 or u8. Sums wrap.
#include "async_copies.cuh"
#include "tensor_cores.cuh"

#ifdef EMULATED  // its header has the twins
DEVICE void load_fragments(u32 (&m)[4], const void* row) { load_matrices<false>(m, row); }
#else
// The word at `from` if it is `present`. As a branch, it would keep the loads around it from being issued together.
DEVICE u64 load_or(bool present, const void* from, u64 otherwise) {
    asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u64 %0, [%1]; }"
        : "+l"(otherwise) : "l"(from), "r"(u32(present)));
    return otherwise;
}

// sum + the four products of x's bytes with w's
template <class X> DEVICE i32 dot_bytes(u32 x, u32 w, i32 sum) {
    if constexpr (__CUDA_ARCH__ < 610)
        for (int bit = 0; bit < 32; bit += 8) sum = u32(sum) + X(x >> bit) * i8(w >> bit);
    else if constexpr (is_signed<X>) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(w));
    else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(w));
    return sum;
}

#if __CUDA_ARCH__ >= 750
DEVICE void load_fragments(u32 (&m)[4], const void* row) { load_matrices<false>(m, row); }

// sums[16x8] += a[16x32] b[32x8]. Lane l has columns 2 * (l % 4) and the next, of rows l / 4 (top) and 8 further on.
template <class X> DEVICE void multiply_bytes(i32* top, i32* bottom, const u32 (&a)[4], u32 b_low, u32 b_high) {
#if __CUDA_ARCH__ >= 800
#define MULTIPLY_BYTES(type) \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+r"(top[0]), "+r"(top[1]), "+r"(bottom[0]), "+r"(bottom[1]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
#else
#define QUARTER(type, sums, a, b) \
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" \
                 : "+r"(sums[0]), "+r"(sums[1]) : "r"(a), "r"(b))
#define MULTIPLY_BYTES(type) \
    QUARTER(type, top, a[0], b_low); \
    QUARTER(type, bottom, a[1], b_low); \
    QUARTER(type, top, a[2], b_high); \
    QUARTER(type, bottom, a[3], b_high)
#endif
    if constexpr (is_signed<X>) {
        MULTIPLY_BYTES("s8");
    } else {
        MULTIPLY_BYTES("u8");
    }
}
#else  // GPUs without integer tensor cores pass the same fragments around by shuffles
DEVICE void load_fragments(u32 (&m)[4], const void* row) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int i = 0; i < 4; i++)
        m[i] = reinterpret_cast<const u32*>(__shfl_sync(WHOLE_WARP, u64(row), 8 * i + lane / 4))[lane % 4];
}

template <class X> DEVICE void multiply_bytes(i32* top, i32* bottom, const u32 (&a)[4], u32 b_low, u32 b_high) {
    int lane = threadIdx.x % WARP;
#pragma unroll
    for (int k = 0; k < 8; k++) {
        u32 upper = __shfl_sync(WHOLE_WARP, a[k / 4 * 2], k % 4, 4);
        u32 lower = __shfl_sync(WHOLE_WARP, a[k / 4 * 2 + 1], k % 4, 4);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            u32 b = __shfl_sync(WHOLE_WARP, k < 4 ? b_low : b_high, lane % 4 * 8 + 4 * i + k % 4);
            top[i] = dot_bytes<X>(upper, b, top[i]);
            bottom[i] = dot_bytes<X>(lower, b, bottom[i]);
        }
    }
}
#endif
#endif
