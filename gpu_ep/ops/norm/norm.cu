// Layer norm, RMS norm and L2 norm, as stages (stages.cuh) over a row that is kept in registers. norm_generator.py defines:
//   OPERANDS(X)    X(number, type, kind, bytes); those of an element of all that are read up to its stage
//   RESULTS        beforeN, for the number of stages
//   REPORTS        whether each block reports the range of its last results
#include "fault.cuh"
#include "layout.cuh"
#include "ranges.cuh"
#include "rows.cuh"
#include "stages.cuh"

enum Kind { ROW, LOOKED_UP, SINGLE };  // the last has one element for each row

// Over the rows: each operand, or its indices if it is looked up in a table.
using Walk = Layout<OPERAND_COUNT>;
struct Tables { struct { i64 index_bytes, rows, check; } of[OPERAND_COUNT]; };

// `means` and `inverse_deviations` may be null. A row whose squares are summed is there `repeats` times over.
#define POINTERS(n, T, ...) , const T* __restrict__ x##n, const void* indices##n
#define PARAMETERS(STRUCT) \
    STRUCT(Walk) walk, STRUCT(Tables) tables, i64 width, i64 repeats, i64 sources, Fault* fault, float* means, \
    float* inverse_deviations, Range* ranges STAGES(STAGE_PARAMETERS) OPERANDS(POINTERS)
#define FORWARD(n, ...) , x##n, indices##n
#define ARGUMENTS \
    walk, tables, width, repeats, sources, fault, means, inverse_deviations, ranges STAGES(STAGE_ARGUMENTS) \
    OPERANDS(FORWARD)

// Loads are issued together, stage by stage, as far as 64 registers hold them.
template <class T, int LANES, Kind KIND, int BYTES> struct RowOperand {
    LoadedRow<T, LANES, KIND != SINGLE && BYTES * KEPT_VECTORS * LANES <= 256> row;
    T single = {};

    DEVICE RowOperand(const T* x, i64 offset, int source, i64 width) : row(x + offset, width) {
        if (KIND == SINGLE && width) single = element(x, offset, source);
    }

    DEVICE Vector<T, LANES> operator[](RowPlace column) const {
        if constexpr (KIND == SINGLE) return in_every_lane<LANES>(single);
        else return row[column];
    }
};

struct Distances {
    Real plain, squared;

    DEVICE void add(Real distance) { plain += distance, squared += distance * distance; }
    DEVICE Distances operator+(Distances other) const { return {plain + other.plain, squared + other.squared}; }
};

// A stage's results, as the next one reads them. They are computed once, and kept while they are measured.
template <Measure MEASURE, int LANES, class Compute, class Store> struct Measured {
    Row<Real, LANES, Compute> row;
    Store store;
    Real mean = 0, squares = 0, inverse_deviation = 0;

    DEVICE Measured(Compute compute, Store store, i64 live, i64 width, i64 repeats, double epsilon)
        : row(live, compute), store(store) {
        // Two passes, over registers: the one-pass variance cancels when the mean is large.
        if constexpr (MEASURE == VARIANCE) {
            mean = sum_across_row(row.fold(0, [](Real sum, Real value) { return sum + value; })) / Real(width);
            // The distances add up to the mean's rounding error, which a row of equal values would magnify.
            Distances sums = {};
            row.each([&](const Real (&values)[LANES], i64) {
#pragma unroll
                for (int i = 0; i < LANES; i++) sums.add(values[i] - mean);
            });
            sums = sum_across_row(sums);
            Real error = sums.plain / Real(width);
            mean += error;
            squares = larger<Real>(sums.squared - sums.plain * error, 0);
        } else {
            squares = sum_across_row(row.fold(0, [](Real sum, Real value) { return sum + value * value; }));
        }
        if constexpr (MEASURE == SUM_OF_SQUARES) squares /= Real(repeats);
        else inverse_deviation = 1 / sqrt(squares / Real(width) + Real(epsilon));
    }

    DEVICE void operator()(Real (&values)[LANES], RowPlace column) const {
        if (column.slot == KEPT_VECTORS) row.read(values, column);
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if (column.slot < KEPT_VECTORS) values[i] = row.kept[column.slot][i];
        store(values, column);
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if constexpr (MEASURE != SUM_OF_SQUARES) values[i] = (values[i] - mean) * inverse_deviation;
    }
};

template <int LANES, class Compute, class Store> struct Measured<NOTHING, LANES, Compute, Store> {
    Compute compute;
    Store store;
    Real mean = 0, squares = 0, inverse_deviation = 0;

    DEVICE Measured(Compute compute, Store store, i64, i64, i64, double) : compute(compute), store(store) {}

    DEVICE void operator()(Real (&values)[LANES], RowPlace column) const {
        compute(values, column);
        store(values, column);
    }
};

template <int LANES> DEVICE void norm(PARAMETERS(BY_REFERENCE)) {
    using Values = Real[LANES];
    i64 index = row_index(), offsets[OPERAND_COUNT];
    bool valid = index < walk.count;
    walk.locate(index, offsets);
#define LOOK_UP(n, T, kind, bytes) \
    if (kind == LOOKED_UP && valid) { \
        i64 row = read_index(indices##n, tables.of[n].index_bytes, offsets[n], tables.of[n].rows, fault, \
                             tables.of[n].check); \
        valid = row >= 0; \
        offsets[n] = row * width; \
    }
    OPERANDS(LOOK_UP)
    i64 live = valid ? width : 0;
#define LOAD(n, T, kind, bytes) RowOperand<T, LANES, kind, bytes> operand##n(x##n, offsets[n], source_of(sources, n), live);
    OPERANDS(LOAD)

    // What registers do not hold of a long row is computed in each pass, and stored in the last.
    bool is_last_pass = false;
    auto nothing = [](Values& values, RowPlace) {
#pragma unroll
        for (int i = 0; i < LANES; i++) values[i] = 0;
    };
    Measured<NOTHING, LANES, decltype(nothing), decltype(nothing)> before0(nothing, nothing, 0, 0, 0, 0);
#define VECTOR(n, ...) auto vector##n = operand##n[column];
#define STAGE(n, next, T, stored, measure) \
    auto compute##n = [&](Values& values, RowPlace column) { \
        before##n(values, column); \
        OPERANDS(VECTOR) \
        RUN_STAGE(n, before##n.squares) \
    }; \
    auto store##n = [&, row = y##n + index * width](const Values& values, RowPlace column) { \
        if (stored && (column.slot < KEPT_VECTORS || is_last_pass)) write(row + column.at, values); \
    }; \
    Measured<measure, LANES, decltype(compute##n), decltype(store##n)> before##next( \
        compute##n, store##n, live, width, repeats, epsilon##n);
    STAGES(STAGE)

    is_last_pass = true;
    Range range = {};
    keep_row<Real, LANES>(live, RESULTS).each([&](const Values& values, i64) {
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if constexpr (REPORTS) range.add(float(values[i]));
    });
    if (threadIdx.x == 0 && valid) {
        if (means) means[index] = before1.mean;
        if (inverse_deviations) inverse_deviations[index] = before1.inverse_deviation;
    }
    if constexpr (REPORTS) {
        __shared__ Range of_warp[MAX_ROW_THREADS / WARP];
        report_range(ranges, range, of_warp);
    }
}

KERNEL(norm_scalar, MAX_ROW_THREADS, PARAMETERS(BY_VALUE)) { norm<1>(ARGUMENTS); }
KERNEL(norm_vectorized, MAX_ROW_THREADS, PARAMETERS(BY_VALUE)) { norm<MAX_LANES>(ARGUMENTS); }
