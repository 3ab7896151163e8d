// As much of CUDA C as a custom operator's kernel can use here. It follows runtime.h, in the namespace `gpu_ep`.

#define __global__ __attribute__((visibility("hidden")))  // or libc's function of the same name would be called
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define threadIdx (gpu_ep::context->thread)
#define blockIdx (gpu_ep::context->block)
#define blockDim (gpu_ep::context->block_size)
#define gridDim (gpu_ep::context->grid_size)

namespace gpu_ep {
static const Context* context;

template <class To, class From> To bits(const From& from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

// A lane that names another outside its group of `width` keeps its own value.
template <class T> T shuffle(T value, int width, int within) {
    int lane = context->lane;
    const Offer* offers = context->share(bits<Offer>(value));
    return within < 0 || within >= width ? value : bits<T>(offers[lane - lane % width + within]);
}

// Each argument has eight bytes. A braced list is evaluated from left to right.
template <class T> T next(const char*& arguments) { return *reinterpret_cast<const T*>((arguments += 8) - 8); }
template <auto KERNEL> struct Invocation {
    template <class... P> Invocation(P... arguments) { KERNEL(arguments...); }
};
template <auto KERNEL, class... P> void invoke(void (*)(P...), const char* arguments) {
    Invocation<KERNEL>{next<P>(arguments)...};
}
template <class... P> constexpr int argument_bytes(void (*)(P...)) { return 8 * sizeof...(P); }

namespace builtins {
using size_t = __SIZE_TYPE__;
constexpr int warpSize = 32;
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

#ifdef __FLT16_MAX__
using __half = _Float16;
using half = __half;
inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return x; }
#endif

inline void __syncthreads() { context->sync_threads(); }
inline void __syncwarp(unsigned = ~0u) { context->share({}); }
template <class T> T __shfl_sync(unsigned, T x, int from, int width = 32) {
    return shuffle(x, width, from & (width - 1));
}
template <class T> T __shfl_up_sync(unsigned, T x, int by, int width = 32) {
    return shuffle(x, width, context->lane % width - by);
}
template <class T> T __shfl_down_sync(unsigned, T x, int by, int width = 32) {
    return shuffle(x, width, context->lane % width + by);
}
template <class T> T __shfl_xor_sync(unsigned, T x, int mask) { return shuffle(x, 32, context->lane ^ mask); }
template <class T> T __ldg(const T* address) { return *address; }
inline int __float_as_int(float x) { return bits<int>(x); }
inline float __int_as_float(int x) { return bits<float>(x); }

// Threads run one at a time.
#define GPU_EP_ATOMIC(name, result) \
    template <class T, class U> T atomic##name(T* address, U given) { \
        T old = *address, x = given; \
        *address = result; \
        return old; \
    }
GPU_EP_ATOMIC(Add, old + x) GPU_EP_ATOMIC(Sub, old - x) GPU_EP_ATOMIC(Exch, x) GPU_EP_ATOMIC(Or, old | x)
GPU_EP_ATOMIC(And, old & x) GPU_EP_ATOMIC(Max, x > old ? x : old) GPU_EP_ATOMIC(Min, x < old ? x : old)

#define GPU_EP_OF_ONE(name) \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define GPU_EP_OF_TWO(name) \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    template <class A, class B> auto name(A x, B y) -> decltype(x + y + 0.f) { return __builtin_##name(x, y); }
#define GPU_EP_OF_FIVE(a, b, c, d, e) \
    GPU_EP_OF_ONE(a) GPU_EP_OF_ONE(b) GPU_EP_OF_ONE(c) GPU_EP_OF_ONE(d) GPU_EP_OF_ONE(e)
GPU_EP_OF_FIVE(sin, cos, tan, asin, acos) GPU_EP_OF_FIVE(atan, sinh, cosh, tanh, asinh)
GPU_EP_OF_FIVE(acosh, atanh, exp, exp2, expm1) GPU_EP_OF_FIVE(log, log2, log10, log1p, sqrt)
GPU_EP_OF_FIVE(cbrt, erf, erfc, lgamma, tgamma) GPU_EP_OF_FIVE(ceil, floor, rint, round, trunc) GPU_EP_OF_ONE(fabs)
GPU_EP_OF_TWO(pow) GPU_EP_OF_TWO(fmax) GPU_EP_OF_TWO(fmin) GPU_EP_OF_TWO(fmod) GPU_EP_OF_TWO(atan2)
GPU_EP_OF_TWO(hypot) GPU_EP_OF_TWO(copysign)
inline float rsqrtf(float x) { return 1 / sqrt(x); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
inline float __expf(float x) { return exp(x); }
inline float __logf(float x) { return log(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a > b || b != b ? a : b; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return a < b || b != b ? a : b; }
}  // namespace builtins
}  // namespace gpu_ep
using namespace gpu_ep::builtins;

#define GPU_EP_EXPORT(name) \
    extern "C" void name##_entry(const gpu_ep::Context* current, const char* arguments) { \
        gpu_ep::context = current; \
        gpu_ep::invoke<::name>(::name, arguments); \
    } \
    extern "C" const int name##_limits[] = {1024, gpu_ep::argument_bytes(::name)};
