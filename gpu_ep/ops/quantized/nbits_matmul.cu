// y[m, n] = a[m, k] weights[n, k]' + bias[n], for activations of T and weights of Packed<Code, S, Z>. The bias is S.
#include "nbits_stream.cuh"
#include "tile_sums.cuh"

using Weights = Packed<Code, S, Z>;
constexpr int SMALLEST_BLOCK = 16;

struct Sizes { i64 m, n, k, blocks, block_shift, depth; };  // the blocks along y share k, and each takes `depth` of it

DEVICE int first_k(const Sizes& s) { return blockIdx.y * s.depth; }
DEVICE int last_k(const Sizes& s) { return smaller<i64>((blockIdx.y + 1) * s.depth, s.k); }

struct Result {
    T* y;
    const S* bias;
    float* parts;   // [gridDim.y, m, n]
    u32* arrivals;  // for each blockIdx.x; zero between launches

    DEVICE void finish(const Sizes& s, i64 row, i64 column, float sum) const {
        y[row * s.n + column] = convert<T>(bias ? sum + widen(bias[column]) : sum);
    }

    DEVICE void put(const Sizes& s, i64 row, i64 column, float sum) const {
        if (gridDim.y == 1) finish(s, row, column, sum);
        else parts[(blockIdx.y * s.m + row) * s.n + column] = sum;
    }

    // The last block of a tile to arrive adds its parts, always in the same order.
    template <int COLUMNS> DEVICE void merge(const Sizes& s, i64 top, i64 left, int rows) const {
        if (gridDim.y == 1) return;
        __shared__ bool is_last;
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) {
            is_last = atomicAdd(arrivals + blockIdx.x, 1u) == gridDim.y - 1;
            if (is_last) arrivals[blockIdx.x] = 0;
            __threadfence();
        }
        __syncthreads();
        if (!is_last) return;
#pragma unroll 1
        for (int i = threadIdx.x; i < rows * COLUMNS; i += blockDim.x) {
            i64 row = top + i / COLUMNS, column = left + i % COLUMNS;
            if (column >= s.n) continue;
            const volatile float* own = parts + row * s.n + column;
            float sum = 0;
#pragma unroll 4
            for (int part = 0; part < gridDim.y; part++) sum += own[part * s.m * s.n];
            finish(s, row, column, sum);
        }
    }
};

template <int ROWS> DEVICE void stream(Result y, const T* __restrict__ a, Weights w, const Sizes& s) {
    i64 left = i64(blockIdx.x) * STREAM_COLUMNS;
    auto row_at = [&](int row) { return a + row * s.k; };
    auto put = [&](int row, int column, float sum) { y.put(s, row, left + column, sum); };
    int columns = smaller<i64>(s.n - left, STREAM_COLUMNS);
    stream_product<ROWS, T>(s.m, row_at, columns, w.from(left), first_k(s), last_k(s), put);
    y.merge<STREAM_COLUMNS>(s, 0, left, s.m);
}

// Zeros stand beyond the row's end.
template <int LANES> DEVICE Vector<T, LANES> unaligned(const T* __restrict__ row, int start, int k) {
    Vector<T, LANES> vector = {};
#pragma unroll
    for (int i = 0; i < LANES; i++)
        if (start + i < k) vector.lane[i] = row[start + i];
    return vector;
}

// For few rows, with any k and any block. The threads along x share k, for one row and four columns.
DEVICE void narrow(Result y, const T* __restrict__ a, Weights w, const Sizes& s) {
    constexpr int COLUMNS = 4;
    using Sums = Vector<float, COLUMNS>;
    i64 group = blockIdx.x, row = peel(group, s.m), left = (group * blockDim.y + threadIdx.y) * COLUMNS;
    int columns = smaller<i64>(s.n - left, COLUMNS);
    w = w.from(left);
    Sums sums = {};
#pragma unroll 1
    for (int start = threadIdx.x * SMALLEST_BLOCK; start < s.k && columns > 0; start += blockDim.x * SMALLEST_BLOCK) {
        auto x = unaligned<SMALLEST_BLOCK>(a + row * s.k, start, s.k);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            auto run = w.from(smaller(c, columns - 1)).run<SMALLEST_BLOCK>(start);
            auto block = run.block<f16>();
            Steps steps[] = {block.steps(run.codes.lane[0]), block.steps(run.codes.lane[1])};
            float dot = 0;
#pragma unroll
            for (int i = 0; i < SMALLEST_BLOCK; i++) dot += widen(x.lane[i]) * steps[i / 8].lane[i % 8];
            sums.lane[c] += dot * block.scale;
        }
    }
    sums = across_row(sums, [](Sums left, const Sums& right) {
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) left.lane[c] += right.lane[c];
        return left;
    });
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
        if (threadIdx.x == 0 && c < columns) y.finish(s, row, left + c, sums.lane[c]);
}

// For more rows: square tiles, whose weights are widened into shared memory.
constexpr int TILE = 64, VECTOR = FULL_VECTOR<T>, DEPTH = SLICE_DEPTH<T>;
using Line = SliceLine<T>;

DEVICE void tiles(Result y, const T* __restrict__ a, Weights w, const Sizes& s) {
    constexpr int VECTORS_ALONG = DEPTH / VECTOR, VECTORS = TILE * VECTORS_ALONG / BLOCK;
    constexpr int RUNS_ALONG = BLOCK / TILE, COUNT = DEPTH / RUNS_ALONG;
    __shared__ Sixteen memory[2 * TILE * sizeof(Line) / 16];
    Line *a_tile = reinterpret_cast<Line*>(memory), *b_tile = a_tile + TILE;
    i64 left = blockIdx.x, top = peel(left, (s.m + TILE - 1) / TILE) * TILE;
    left *= TILE;
    int rows = smaller<i64>(s.m - top, TILE), columns = smaller<i64>(s.n - left, TILE);
    int first = first_k(s), end = last_k(s);
    int vector_k = threadIdx.x % VECTORS_ALONG * VECTOR, run_k = threadIdx.x % RUNS_ALONG * COUNT;
    int run_column = threadIdx.x / RUNS_ALONG;
    auto vector_row = [](int i) -> int { return (i * BLOCK + threadIdx.x) / VECTORS_ALONG; };
    a += top * s.k, w = w.from(left + run_column);

    TileSums<T, TILE, false> sums = {};
#pragma unroll 1
    for (int start = first;; start += DEPTH) {  // each step loads a slice, and meanwhile multiplies the one before
        Sixteen vectors[VECTORS] = {};          // as T, they would be taken apart as soon as they are loaded
        Weights::Run<COUNT> run = {};
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            if (vector_row(i) >= rows || start + vector_k >= end) continue;
            const T* row = a + vector_row(i) * s.k;
            if (s.k % VECTOR) vectors[i] = from_bits<Sixteen>(unaligned<VECTOR>(row, start + vector_k, end));
            else vectors[i] = *reinterpret_cast<const Sixteen*>(row + start + vector_k);
        }
        if (run_column < columns && start + run_k < end) run = w.run<COUNT>(start + run_k);
        if (start > first) sums.add(a_tile, b_tile, rows);
        if (start >= end) break;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < VECTORS; i++) *reinterpret_cast<Sixteen*>(&a_tile[vector_row(i)][vector_k]) = vectors[i];
#pragma unroll
        for (int i = 0; i < COUNT / 8; i++) store(&b_tile[run_column][run_k + 8 * i], run.weights<T>(i));
        __syncthreads();
    }
    sums.each([&](int row, int column, float sum) {
        if (row < rows && column < columns) y.put(s, top + row, left + column, sum);
    });
    y.merge<TILE>(s, top, left, rows);
}

#define WEIGHTS const u8* __restrict__ codes, const S* __restrict__ scales, const Z* __restrict__ zeros
#define MATMUL(name, crowd, ...) \
    CROWDED_KERNEL(nbits_##name, BLOCK, crowd, T* __restrict__ y, const T* __restrict__ a, WEIGHTS, \
                   const S* __restrict__ bias, float* parts, u32* arrivals, PARAMETER Sizes s) { \
        __VA_ARGS__({y, bias, parts, arrivals}, a, {codes, scales, zeros, u32(s.blocks), u32(s.block_shift)}, s); \
    }
#if FLOAT32
MATMUL(rows_1, 2, stream<1>)
#endif
MATMUL(rows_8, 2, stream<8>)
MATMUL(rows_16, is_half<T> ? 2 : 1, stream<16>)
MATMUL(narrow, 2, narrow)
MATMUL(tiles, 2, tiles)

// For a library's matmul: s.n columns from `first` on, each padded to whole eights, and their biases as T.
KERNEL(nbits_widen, BLOCK, T* __restrict__ wide, T* __restrict__ wide_bias, WEIGHTS, const S* __restrict__ bias,
       i64 first, PARAMETER Sizes s) {
    i64 at = thread_index(), column = at, eight = peel(column, (s.k + 7) / 8);
    if (column >= s.n) return;
    Weights w = {codes, scales, zeros, u32(s.blocks), u32(s.block_shift)};
    store(wide + 8 * at, w.from(first + column).run<8>(8 * eight).weights<T>(0));
    if (bias && !eight) wide_bias[column] = convert<T>(bias[first + column]);
}
