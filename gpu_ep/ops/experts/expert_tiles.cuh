// The product of up to 64 rows and 128 columns of one expert. Both are staged in shared memory, as T.
#include "expert_weights.cuh"
#include "tile_sums.cuh"

constexpr int TILE_ROWS = 64, TILE_COLUMNS = 128, DEPTH = SLICE_DEPTH<T>;
using Line = SliceLine<T>;

// It calls visit(row, column, sum, next_sum) for the even columns.
template <class RowAt, class Visit>
DEVICE void tile_product(int rows, RowAt row_at, const Matrices& w, int expert, int left, Visit visit) {
    // A thread loads eights of activations from several rows, and pieces of weights from one column.
    constexpr int ALONG = DEPTH / 8, ROWS_AT_ONCE = BLOCK / ALONG, TURNS = TILE_ROWS / ROWS_AT_ONCE;
    constexpr int SHARING = BLOCK / TILE_COLUMNS, COUNT = BITS && RUN == 32 ? DEPTH / SHARING : 8;
    constexpr int PIECES = DEPTH / SHARING / COUNT;
    using Eight = FloatColumn::Piece<8>;
    __shared__ Sixteen memory[(TILE_ROWS + TILE_COLUMNS) * sizeof(Line) / 16];
    Line *a_tile = reinterpret_cast<Line*>(memory), *b_tile = a_tile + TILE_ROWS;
    int k = w.k, own_row = threadIdx.x / ALONG, row_k = threadIdx.x % ALONG * 8, own_column = threadIdx.x / SHARING;
    auto piece_k = [](int i) -> int { return (i * SHARING + threadIdx.x % SHARING) * COUNT; };
    Column column(w, expert, smaller<int>(left + own_column, w.columns - 1));
    const T* sources[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; i++) sources[i] = row_at(smaller(own_row + i * ROWS_AT_ONCE, rows - 1));

    TileSums<T, TILE_COLUMNS, true> sums = {};
#pragma unroll 1
    for (int start = 0;; start += DEPTH) {  // each step loads a slice, and meanwhile multiplies the one before
        Eight eights[TURNS] = {};
        Column::Piece<COUNT> pieces[PIECES] = {};
#pragma unroll
        for (int i = 0; i < TURNS; i++)
            if (own_row + i * ROWS_AT_ONCE < rows && start + row_k < k)
                eights[i] = from_bits<Eight>(read_run<8>(sources[i], start + row_k, k));
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            if (start + piece_k(i) < k) pieces[i] = column.piece<COUNT>(start + piece_k(i), k);
        if (start) sums.add(a_tile, b_tile, rows);
        if (start >= k) break;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TURNS; i++)
            store(&a_tile[own_row + i * ROWS_AT_ONCE][row_k], eights[i].template weights<T>(0));
#pragma unroll
        for (int i = 0; i < PIECES; i++)
#pragma unroll
            for (int n = 0; n < COUNT / 8; n++)
                store(&b_tile[own_column][piece_k(i) + 8 * n], pieces[i].template weights<T>(n));
        __syncthreads();
    }
    sums.each(visit);
}
