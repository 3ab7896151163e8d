// The PTX that attention needs beyond tensor_cores.cuh, and its twins for the emulated device.
#include "async_copies.cuh"
#include "tensor_cores.cuh"

constexpr u32 TF32_BITS = 0xffffe000;  // tensor cores ignore the others

#ifdef EMULATED
constexpr bool HAS_TF32 = true;

DEVICE u32 recomputed(u32 x) { return x; }

template <class U> DEVICE u32 rounded_pair(float low, float high) { return pair_of<U>(low, high); }

DEVICE void multiply_add_tf32(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    const Offer* lanes = context->share({{a[0], a[1], a[2], a[3], b_low, b_high}});
    int row = context->lane / 4, column = context->lane % 4 * 2;
    for (int k = 0; k < 8; k++) {
        auto entry = [&](int group, int word) {
            return from_bits<float>(lanes[4 * group + k % 4].words[word] & TF32_BITS);
        };
        float top = entry(row, k / 4 * 2), bottom = entry(row, k / 4 * 2 + 1);
        float left = entry(column, 4 + k / 4), right = entry(column + 1, 4 + k / 4);
        sums[0] += top * left, sums[1] += top * right, sums[2] += bottom * left, sums[3] += bottom * right;
    }
}
#else
constexpr bool HAS_TF32 = __CUDA_ARCH__ >= 800;

// What is made of the result is made again in each trip of a loop, and takes no registers meanwhile.
DEVICE u32 recomputed(u32 x) {
    asm volatile("" : "+r"(x));
    return x;
}

template <class U> DEVICE u32 rounded_pair(float low, float high) {
    u32 pair;
    if constexpr (__CUDA_ARCH__ < 800) pair = pair_of<U>(low, high);
    else if constexpr (same<U, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// sums[16x8] += a[16x8] b[8x8]. Lane l holds columns l % 4 and 4 further of a, and those rows of b.
DEVICE void multiply_add_tf32(float (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}
#endif
