// A block's sums for 64 rows and some columns of a product, whose operands it stages in shared memory a slice at a time.
// `each` calls visit(row, column, sum), or with PAIRS visit(row, column, sum, next_sum) for the even columns.
#include "tensor_cores.cuh"

template <class E> constexpr int SLICE_DEPTH = 8 * FULL_VECTOR<E>;
template <class E> using SliceLine = E[SLICE_DEPTH<E> + FULL_VECTOR<E>];  // the padding spreads rows over the banks

// Sixteen threads along each side.
template <class E, int COLUMNS, bool PAIRS> struct ScalarTileSums {
    static constexpr int SIDE = 16, DOWN = 64 / SIDE, ACROSS = COLUMNS / SIDE, RUN = 1 + PAIRS;
    float sums[DOWN][ACROSS];

    static DEVICE int row(int i) { return i * SIDE + threadIdx.x / SIDE; }
    static DEVICE int column(int j) { return j / RUN * RUN * SIDE + threadIdx.x % SIDE * RUN + j % RUN; }

    DEVICE void add(const SliceLine<E>* a, const SliceLine<E>* b, int rows) {
#pragma unroll 1
        for (int k = 0; k < SLICE_DEPTH<E>; k += 4) {
            Vector<E, 4> x[DOWN];
#pragma unroll
            for (int i = 0; i < DOWN; i++) x[i] = load<4>(&a[row(i)][k]);
#pragma unroll
            for (int j = 0; j < ACROSS; j++) {
                auto w = load<4>(&b[column(j)][k]);
#pragma unroll
                for (int i = 0; i < DOWN; i++)
#pragma unroll
                    for (int at = 0; at < 4; at++) sums[i][j] += widen(x[i].lane[at]) * widen(w.lane[at]);
            }
        }
    }

    template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < DOWN; i++)
#pragma unroll
            for (int j = 0; j < ACROSS; j += RUN) {
                if constexpr (PAIRS) visit(row(i), column(j), sums[i][j], sums[i][j + 1]);
                else visit(row(i), column(j), sums[i][j]);
            }
    }
};

// Two warps down and four across. One whose rows are all missing rests.
template <class E, int COLUMNS, bool PAIRS> struct TensorTileSums {
    static constexpr int ACROSS = COLUMNS / 4 / 8;
    float sums[2][ACROSS][4];

    static DEVICE int top() { return threadIdx.x / WARP / 4 * 32; }
    static DEVICE int left() { return threadIdx.x / WARP % 4 * (COLUMNS / 4); }

    DEVICE void add(const SliceLine<E>* a, const SliceLine<E>* b, int rows) {
        if (top() >= rows) return;
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int k = 0; k < SLICE_DEPTH<E>; k += 16) {
            u32 w[ACROSS / 2][4], x[4];
#pragma unroll
            for (int j = 0; j < ACROSS / 2; j++)
                load_matrices<false>(w[j], &b[left() + 16 * j + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                load_matrices<false>(x, &a[top() + 16 * i + lane % 16][k + lane / 16 * 8]);
#pragma unroll
                for (int j = 0; j < ACROSS; j++)
                    multiply_add<E>(sums[i][j], x, w[j / 2][j % 2 * 2], w[j / 2][j % 2 * 2 + 1]);
            }
        }
    }

    template <class Visit> DEVICE void each(Visit visit) const {
        int row = top() + threadIdx.x % WARP / 4, column = left() + threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int j = 0; j < ACROSS; j++) {
                float first = sums[i / 2][j][i % 2 * 2], second = sums[i / 2][j][i % 2 * 2 + 1];
                if constexpr (PAIRS) visit(row + 8 * i, column + 8 * j, first, second);
                else visit(row + 8 * i, column + 8 * j, first), visit(row + 8 * i, column + 8 * j + 1, second);
            }
    }
};

template <class E, int COLUMNS, bool PAIRS>
using TileSums = Either<has_tensor_cores<E>, TensorTileSums<E, COLUMNS, PAIRS>, ScalarTileSums<E, COLUMNS, PAIRS>>;
