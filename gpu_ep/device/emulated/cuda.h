// As much of CUDA C++ as the kernels use. It includes no standard header, which halves the time to compile.

#define EMULATED
#define DEVICE inline
#define __shared__ static
#define memcpy __builtin_memcpy

static const Context* context;
#define threadIdx (context->thread)
#define blockIdx (context->block)
#define blockDim (context->block_size)
#define gridDim (context->grid_size)

inline void __syncthreads() { context->sync_threads(); }
inline void __syncwarp() { context->share({}); }
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int mask) {
    const Offer* offers = context->share({{value}});
    return offers[context->lane ^ mask].words[0];
}

// Threads run one at a time.
inline void __threadfence() {}

template <class T> T atomicCAS(T* address, T expected, T value) {
    T old = *address;
    if (old == expected) *address = value;
    return old;
}

inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }

inline unsigned atomicMax(unsigned* address, unsigned value) {
    unsigned old = *address;
    if (value > old) *address = value;
    return old;
}

inline float __fmul_rn(float a, float b) {
    volatile float product = a * b;  // never fused with an addition
    return product;
}

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned word = 0;
    for (int i = 0; i < 4; i++) word |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return word;
}

inline unsigned mask_and_set(unsigned word, unsigned mask, unsigned set) { return word & mask | set; }

namespace emulated {
#define OF_ONE(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define OF_TWO(name) \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
OF_ONE(acos) OF_ONE(acosh) OF_ONE(asin) OF_ONE(asinh) OF_ONE(atan) OF_ONE(atanh) OF_ONE(ceil) OF_ONE(cos) OF_ONE(cosh)
OF_ONE(erf) OF_ONE(exp) OF_ONE(expm1) OF_ONE(fabs) OF_ONE(floor) OF_ONE(log) OF_ONE(log1p) OF_ONE(rint) OF_ONE(sin)
OF_ONE(sinh) OF_ONE(sqrt) OF_ONE(tan) OF_ONE(tanh) OF_ONE(exp2)
OF_TWO(copysign) OF_TWO(fmax) OF_TWO(fmin) OF_TWO(fmod) OF_TWO(pow)
}
using namespace emulated;

inline float half_to_float(unsigned short bits) {
    unsigned rest = bits & 0x7fff, word = rest << 13 | (rest >= 0x7c00 ? 0x7f800000 : 0);
    float x;
    memcpy(&x, &word, 4);
    return (bits & 0x8000 ? -x : x) * 0x1p112f;  // the difference of the exponents' biases
}

inline unsigned short float_to_half(float x) {
    unsigned word;
    memcpy(&word, &x, 4);
    unsigned sign = word >> 16 & 0x8000, rest = word & 0x7fffffff;
    if (x != x) return 0x7fff;
    if (fabs(x) >= 65520.f) return sign | 0x7c00;
    if (fabs(x) < 0x1p-14f) return sign | unsigned(rint(fabs(x) * 0x1p24f));  // subnormal
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

template <bool TRANSPOSED> void load_matrices(unsigned (&matrices)[4], const void* row) {
    Offer own;
    memcpy(own.words, row, 16);
    const Offer* rows = context->share(own);
    int group = context->lane / 4, pair = context->lane % 4;
    for (int m = 0; m < 4; m++, rows += 8) {
        auto entry = [&](int r) { return rows[r].words[group / 2] >> group % 2 * 16 & 0xffff; };
        matrices[m] = TRANSPOSED ? entry(2 * pair) | entry(2 * pair + 1) << 16 : rows[group].words[pair];
    }
}

template <class Widen>
void emulated_multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high, Widen widen) {
    const Offer* lanes = context->share({{a[0], a[1], a[2], a[3], b_low, b_high}});
    int row = context->lane / 4, column = context->lane % 4 * 2;
    for (int k = 0; k < 16; k++) {
        auto entry = [&](int group, int word) { return widen(lanes[4 * group + k % 8 / 2].words[word] >> k % 2 * 16); };
        float top = entry(row, k / 8 * 2), bottom = entry(row, k / 8 * 2 + 1);
        float left = entry(column, 4 + k / 8), right = entry(column + 1, 4 + k / 8);
        sums[0] += top * left, sums[1] += top * right, sums[2] += bottom * left, sums[3] += bottom * right;
    }
}

// The twins of byte_instructions.cuh.
inline unsigned long long load_or(bool present, const void* from, unsigned long long otherwise) {
    return present ? *static_cast<const unsigned long long*>(from) : otherwise;
}

template <class X> int dot_bytes(unsigned x, unsigned w, int sum) {
    using W = signed char;
    return sum + X(x) * W(w) + X(x >> 8) * W(w >> 8) + X(x >> 16) * W(w >> 16) + X(x >> 24) * W(w >> 24);
}

template <class X> void multiply_bytes(int* top, int* bottom, const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    const Offer* lanes = context->share({{a[0], a[1], a[2], a[3], b_low, b_high}});
    const Offer *row = lanes + context->lane / 4 * 4, *column = lanes + context->lane % 4 * 8;
    int sums[4] = {top[0], top[1], bottom[0], bottom[1]};
    for (int k = 0; k < 8; k++) {
        unsigned upper = row[k % 4].words[k / 4 * 2], lower = row[k % 4].words[k / 4 * 2 + 1];
        unsigned left = column[k % 4].words[4 + k / 4], right = column[4 + k % 4].words[4 + k / 4];
        sums[0] = dot_bytes<X>(upper, left, sums[0]), sums[1] = dot_bytes<X>(upper, right, sums[1]);
        sums[2] = dot_bytes<X>(lower, left, sums[2]), sums[3] = dot_bytes<X>(lower, right, sums[3]);
    }
    top[0] = sums[0], top[1] = sums[1], bottom[0] = sums[2], bottom[1] = sums[3];
}

template <class T> const T& next_argument(const char*& arguments) {
    static_assert(sizeof(T) % 8 == 0, "a parameter is a pointer, an i64, a double, or a struct of those");
    arguments += sizeof(T);
    return *reinterpret_cast<const T*>(arguments - sizeof(T));
}

// A braced list is evaluated from left to right, unlike a function's arguments.
template <auto KERNEL> struct Invocation {
    template <class... P> Invocation(const P&... arguments) { KERNEL(arguments...); }
};

template <auto KERNEL, class... P> void invoke(void (*)(P...), const char* arguments) {
    Invocation<KERNEL>{next_argument<P>(arguments)...};
}

template <class... P> constexpr int argument_bytes(void (*)(P...)) { return (sizeof(P) + ...); }

// Exports the kernel's entry, and the two limits that a launch is checked against.
#define CROWDED_KERNEL(name, threads, blocks, ...) \
    static void name(__VA_ARGS__); \
    extern "C" void name##_entry(const Context* current, const char* arguments) { \
        context = current; \
        invoke<name>(name, arguments); \
    } \
    extern "C" const int name##_limits[] = {threads, argument_bytes(name)}; \
    static void name(__VA_ARGS__)
