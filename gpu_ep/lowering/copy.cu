// Moves memory of any type: slices, broadcasts, transposes, concatenation, and values passed as arguments.
#include "layout.cuh"

constexpr int MAX_PARTS = 8;
constexpr int TILE = 32;
constexpr int MAX_PAYLOAD = 1024;

using Walk = Layout<2>;  // the destination, then the source, in units

template <class U> DEVICE void copy(U* __restrict__ to, const U* __restrict__ from, const Walk& walk, i64 index) {
    i64 offsets[2];
    if (index >= walk.count) return;
    walk.locate(index, offsets);
    to[offsets[0]] = from[offsets[1]];
}

// Several copies in one launch. Each has units of its own size, and the blocks from the last one's `end` to its own.
struct Part { void* to; const void* source; i64 unit, end; Layout<2> walk; };
struct Parts { Part part[MAX_PARTS]; };

KERNEL(copy_parts, BLOCK, PARAMETER Parts parts) {
    int i = 0;
    while (blockIdx.x >= parts.part[i].end) i++;
    const Part& part = parts.part[i];
    i64 index = thread_index() - (i ? parts.part[i - 1].end * BLOCK : 0);
#define COPY_PART(N) \
    if (part.unit == N) copy(static_cast<Unit<N>*>(part.to), static_cast<const Unit<N>*>(part.source), part.walk, index);
    FOR_EACH_UNIT(COPY_PART)
}

// The source is contiguous along `rows` and the destination along `columns`, so a tile turns in shared memory.
struct Plane { i64 rows, columns, to_row_stride, from_column_stride; };

template <class U>
DEVICE void transpose(U* __restrict__ to, const U* __restrict__ from, const Plane& plane, const Walk& batch) {
    __shared__ U tile[TILE][TILE + 1];
    i64 index = blockIdx.x, offsets[2];
    i64 column = peel(index, (plane.columns + TILE - 1) / TILE) * TILE;
    i64 row = peel(index, (plane.rows + TILE - 1) / TILE) * TILE;
    batch.locate(index, offsets);
    int x = threadIdx.x;
#pragma unroll
    for (int step = 0; step < TILE; step += BLOCK / TILE) {
        int y = step + threadIdx.y;
        if (row + x < plane.rows && column + y < plane.columns)
            tile[y][x] = from[offsets[1] + (column + y) * plane.from_column_stride + row + x];
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < TILE; step += BLOCK / TILE) {
        int y = step + threadIdx.y;
        if (row + y < plane.rows && column + x < plane.columns)
            to[offsets[0] + (row + y) * plane.to_row_stride + column + x] = tile[x][y];
    }
}

#define COPIES(N) \
    KERNEL(copy_##N, BLOCK, Unit<N>* __restrict__ to, const Unit<N>* __restrict__ from, PARAMETER Walk walk) { \
        copy(to, from, walk, thread_index()); \
    }
FOR_EACH_UNIT(COPIES)

#define TRANSPOSE(N) \
    KERNEL(transpose_##N, BLOCK, Unit<N>* __restrict__ to, const Unit<N>* __restrict__ from, PARAMETER Plane plane, \
           PARAMETER Walk batch) { \
        transpose(to, from, plane, batch); \
    }
TRANSPOSE(1) TRANSPOSE(2) TRANSPOSE(4) TRANSPOSE(8)

struct alignas(8) Payload { u8 bytes[MAX_PAYLOAD]; };

KERNEL(write_argument, BLOCK, u8* to, i64 count, PARAMETER Payload payload) {
    i64 index = thread_index();
    if (index < count) to[index] = payload.bytes[index];
}
