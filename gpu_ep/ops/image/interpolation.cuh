// Reads an image between its pixels, along any number of axes.
#include "sampling.cuh"

constexpr int MAX_IMAGE_RANK = 6;
enum Padding { ZEROS, BORDER, REFLECTION };

struct Image {
    i64 rank, taps, padding, aligned;  // 1, 2 or 4 taps along each axis: nearest, linear or cubic
    struct { i64 extent, stride; } axes[MAX_IMAGE_RANK];  // innermost first

    struct Tap { i64 offset; Real weight; bool inside; };

    // In pixels, of a grid's coordinate, which is from -1 to 1 inside the image.
    DEVICE Real position(int axis, Real coordinate) const {
        Real unit = coordinate + 1, extent = axes[axis].extent;
        return aligned ? unit / 2 * (extent - 1) : (rounded_product(unit, extent) - 1) / 2;
    }

    DEVICE Tap tap(int axis, Real position, int number) const {
        position = clamped<Real>(position, -(1 << 30), 1 << 30);
        Real below = taps == 1 ? rint(position) : floor(position);
        int step = number - (taps == 4);
        i64 index = int(below) + step, extent = axes[axis].extent;
        bool inside = index >= 0 && index < extent;
        if (!inside && padding == REFLECTION) {
            i64 period = aligned ? larger<i64>(2 * extent - 2, 1) : 2 * extent;
            i64 laps = index < 0 ? -index - !aligned : index;
            index = peel(laps, period);
            if (index >= extent) index = period - index - !aligned;
        }
        Real distance = fabs(Real(step) - (position - below));
        Real weight = taps == 4 ? cubic_weight(distance, -0.75) : taps == 2 ? 1 - distance : 1;
        return {clamped<i64>(index, 0, extent - 1) * axes[axis].stride, weight, inside || padding != ZEROS};
    }

    // Calls visit(offset, weight) for each pixel that counts. position(axis) is in pixels.
    template <class Position, class Visit> DEVICE void each(Position position, Visit visit) const {
        Real innermost = position(0);
        Tap inner[4];
#pragma unroll
        for (int i = 0; i < 4; i++) inner[i] = i < taps ? tap(0, innermost, i) : Tap{0, 0, false};
        int bits = taps / 2;  // of a tap's number
#pragma unroll 1
        for (int corner = 0; corner < 1 << bits * (rank - 1); corner++) {
            Tap row = {0, 1, true};
#pragma unroll 1
            for (int axis = 1; axis < rank; axis++) {
                Tap next = tap(axis, position(axis), corner >> bits * (axis - 1) & (taps - 1));
                row = {row.offset + next.offset, row.weight * next.weight, row.inside && next.inside};
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (row.inside && inner[i].inside) visit(row.offset + inner[i].offset, row.weight * inner[i].weight);
        }
    }
};
