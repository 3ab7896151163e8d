// GridSample, with a grid of type G. The walk finds each pixel's place in the grid.
#include "interpolation.cuh"

struct Grid { Image image; i64 coordinate_stride; };

template <int LANES>
DEVICE void grid_sample(T* y, const T* __restrict__ x, const i64 (&found)[2], const Grid& grid, const Others& others) {
    const G* coordinates = static_cast<const G*>(others.tensor[0]) + found[1];
    auto position = [&](int axis) {
        return grid.image.position(axis, Real(widen(coordinates[axis * grid.coordinate_stride])));
    };
    if (grid.image.taps == 1) {  // copied, since a Real cannot hold every integer
        Vector<T, LANES> nearest = {};
        grid.image.each(position, [&](i64 offset, Real) { nearest = load<LANES>(x + offset); });
        return store(y, nearest);
    }
    Blend<LANES> blend;
    grid.image.each(position, [&](i64 offset, Real weight) { blend.add(x + offset, weight); });
    blend.write(y);
}
SAMPLER(grid_sample, 2, Grid)
