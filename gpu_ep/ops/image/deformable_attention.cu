// A weighted sum of bilinear samples, over the points of several levels. G is the grids' type, and W the weights'.
// y is [batch, queries, heads, channels]. The threads along x make a vector of it each; those along y share its points.
#include "interpolation.cuh"
#include "rows.cuh"

constexpr int MAX_LEVELS = 6;

// Strides. An image's rows and columns are in the places of queries and points, and a grid's coordinates in that of
// channels.
struct Strides { i64 batch, head, channel, query, point; };

struct Level {
    const T* image;
    const G* grid;
    const W* weights;
    Strides in_image, in_grid, in_weights;
    i64 height, width, points;
};

struct Problem { i64 vectors, queries, heads, channels, padding, aligned, count; Level levels[MAX_LEVELS]; };

template <int LANES> DEVICE void deformable_attention(T* __restrict__ y, const Problem& problem) {
    using Sums = Vector<Real, LANES>;
    __shared__ Sums shared[BLOCK];
    i64 batch = thread_index();
    bool is_live = batch < problem.vectors;
    i64 channel = peel(batch, problem.channels / LANES) * LANES;
    i64 head = peel(batch, problem.heads), query = peel(batch, problem.queries);
    auto start = [&](const Strides& by) { return batch * by.batch + head * by.head; };

    Sums total = {};
#pragma unroll 1
    for (int number = 0; is_live && number < problem.count; number++) {
        const Level& level = problem.levels[number];
        const Strides &in_image = level.in_image, &in_grid = level.in_grid, &in_weights = level.in_weights;
        const Image image = {2, 2, problem.padding, problem.aligned,
                             {{level.width, in_image.point}, {level.height, in_image.query}}};
        const T* x = level.image + start(in_image) + channel * in_image.channel;
        const G* grid = level.grid + start(in_grid) + query * in_grid.query;
        const W* weights = level.weights + start(in_weights) + query * in_weights.query + channel * in_weights.channel;
#pragma unroll 1
        for (i64 point = threadIdx.y; point < level.points; point += blockDim.y) {
            Real column = image.position(0, Real(widen(grid[point * in_grid.point])));
            Real row = image.position(1, Real(widen(grid[point * in_grid.point + in_grid.channel])));
            Real weight = Real(widen(weights[point * in_weights.point]));
            // Every tap's offset is inside the image, so the four loads need no branch and wait together.
            Sums sample = {};
#pragma unroll
            for (int corner = 0; corner < 4; corner++) {
                Image::Tap across = image.tap(0, column, corner % 2), down = image.tap(1, row, corner / 2);
                Vector<T, LANES> pixel = load<LANES>(x + across.offset + down.offset);
#pragma unroll
                for (int i = 0; i < LANES; i++) {
                    Real counted = across.inside && down.inside ? Real(widen(pixel.lane[i])) : 0;
                    sample.lane[i] += across.weight * down.weight * counted;
                }
            }
#pragma unroll
            for (int i = 0; i < LANES; i++) total.lane[i] += weight * sample.lane[i];
        }
    }
    total = across_groups(total, shared, [](Sums a, Sums b) {
#pragma unroll
        for (int i = 0; i < LANES; i++) a.lane[i] += b.lane[i];
        return a;
    });
    Vector<T, LANES> result;
#pragma unroll
    for (int i = 0; i < LANES; i++) result.lane[i] = convert<T>(total.lane[i]);
    if (is_live && threadIdx.y == 0) store(y + thread_index() * LANES, result);
}

#define PARAMETERS T* __restrict__ y, PARAMETER Problem problem
KERNEL(deformable_attention_scalar, BLOCK, PARAMETERS) { deformable_attention<1>(y, problem); }
KERNEL(deformable_attention_vectorized, BLOCK, PARAMETERS) { deformable_attention<FULL_VECTOR<T>>(y, problem); }
