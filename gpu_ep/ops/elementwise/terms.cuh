// The parts of a chain that passes through views, gathers and pads. terms.py is the other side.
//
// Each term acts as a tensor in memory: `at` gives LANES elements from an offset on, or one element LANES times unless
// `moves`. So a reader applies views to it through strides alone. `base` is the offset at which its view starts.
#include "fault.cuh"
#include "input.cuh"

// An element may pass through many walks, so they divide by multiplying. `inverse` is (2^64 - 1) / size.
struct Extent {
    i64 size;
    u64 inverse;

    // As `peel`. The estimate is short by 1 at most.
    DEVICE i64 split(i64& index) const {
        i64 quotient = __umul64hi(index, inverse), remainder = index - quotient * size;
        bool is_short = remainder >= size;
        index = quotient + is_short;
        return is_short ? remainder - size : remainder;
    }
};

// As a Layout, for a term that has RANK axes before they are merged.
template <int N, int RANK> struct TermWalk {
    i64 rank;
    struct { Extent extent; i64 strides[N]; } axes[RANK];  // innermost first

    DEVICE void locate(i64 index, i64 (&offsets)[N]) const {
#pragma unroll
        for (int n = 0; n < N; n++) offsets[n] = 0;
#pragma unroll
        for (int axis = 0; axis < RANK; axis++) {
            bool is_last = axis + 1 == RANK || axis + 1 == int(rank);
            i64 coordinate = is_last ? index : axes[axis].extent.split(index);
#pragma unroll
            for (int n = 0; n < N; n++) offsets[n] += coordinate * axes[axis].strides[n];
            if (is_last) break;
        }
    }
};

// What `at` gives for memory. It is waited for only once all of a formula's loads are under way.
template <class T, int LANES> struct Pending {
    Input<LANES, T> input;
    bool moves;
};

template <class T, int LANES> DEVICE Vector<T, LANES> arrived(Pending<T, LANES> x) { return x.input.lanes(x.moves); }
template <class T, int LANES> DEVICE Vector<T, LANES> arrived(Vector<T, LANES> x) { return x; }

template <class T> struct Stored {
    using Type = T;
    const T* x;
    i64 source;

    template <int LANES> DEVICE Pending<T, LANES> at(i64 offset, bool moves, Fault*) const {
        return {Input<LANES, T>(x, offset, moves, int(source)), moves};
    }
};

// A formula's operands. Each one's `apply` adds its elements to those of the earlier ones.
template <class First, class... Rest> struct Terms {
    First first;
    Terms<Rest...> rest;

    template <int LANES, class Formula, class... Earlier>
    DEVICE auto apply(const Formula& formula, const i64* offsets, const i64* strides, bool moves, Fault* fault,
                      Earlier... x) const {
        auto own = first.template at<LANES>(*offsets, moves && *strides, fault);
        return rest.template apply<LANES>(formula, offsets + 1, strides + 1, moves, fault, x..., own);
    }
};

template <class Last> struct Terms<Last> {
    Last last;

    template <int LANES, class Formula, class... Earlier>
    DEVICE auto apply(const Formula& formula, const i64* offsets, const i64* strides, bool moves, Fault* fault,
                      Earlier... x) const {
        auto own = last.template at<LANES>(*offsets, moves && *strides, fault);
        return formula.template of<LANES>(fault, arrived(x)..., arrived(own));
    }
};

// Follows the code of formula.py, in a namespace of its own.
#define FORMULA_OF_TYPE(T) \
    struct Formula { \
        using Type = T; \
        i64 check; \
        Numbers<NUMBERS> numbers; \
        template <int LANES, class... X> DEVICE Vector<T, LANES> of(Fault* fault, const X&... x) const { \
            Vector<T, LANES> y; \
            bool faulted = false; \
            _Pragma("unroll") \
            for (int i = 0; i < LANES; i++) y.lane[i] = convert<T>(formula(faulted, numbers, widen(x.lane[i])...)); \
            if (faulted) report(fault, check); \
            return y; \
        } \
    };

template <int RANK, class Formula, class... Operands> struct Computed {
    using Type = typename Formula::Type;
    i64 base;
    TermWalk<sizeof...(Operands), RANK> walk;
    Formula formula;
    Terms<Operands...> operands;

    template <int LANES> DEVICE Vector<Type, LANES> at(i64 offset, bool moves, Fault* fault) const {
        i64 offsets[sizeof...(Operands)];
        walk.locate(base + offset, offsets);
        return operands.template apply<LANES>(formula, offsets, walk.axes[0].strides, moves, fault);
    }
};

struct PickedAxis { i64 extent, stride; };

// A gather along DEPTH axes, for which the data's strides in the walk are 0. An index out of range gives zeros.
template <int RANK, int DEPTH, class Indices, class Data> struct Picked {
    using Type = typename Data::Type;
    i64 base;
    TermWalk<2, RANK> walk;  // the indices, then the data
    i64 check, index_stride;
    PickedAxis axes[DEPTH];
    Indices indices;
    Data data;

    template <int LANES> DEVICE Vector<Type, LANES> at(i64 offset, bool moves, Fault* fault) const {
        i64 offsets[2];
        walk.locate(base + offset, offsets);
#pragma unroll
        for (int n = 0; n < DEPTH; n++) {
            i64 index = arrived(indices.template at<1>(offsets[0] + n * index_stride, false, fault)).lane[0];
            if (index < -axes[n].extent || index >= axes[n].extent) {
                report(fault, check, index, axes[n].extent);
                return {};
            }
            offsets[1] += (index < 0 ? index + axes[n].extent : index) * axes[n].stride;
        }
        return arrived(data.template at<LANES>(offsets[1], moves && walk.axes[0].strides[1], fault));
    }
};

// Of `outputs` positions, the inner term has `extent`, which lie `step` apart from `before` on.
struct PlacedAxis {
    Extent outputs, step;
    i64 before, extent, inner_stride, around_stride;
};

// One term in a window of another: a Pad, or an Assign. Without STEPS, each is 1.
template <int RANK, bool STEPS, class Inner, class Around> struct Placed {
    using Type = typename Inner::Type;
    i64 base, rank;
    PlacedAxis axes[RANK];  // innermost first
    Inner inner;
    Around around;

    template <int LANES> DEVICE Vector<Type, LANES> at(i64 offset, bool moves, Fault* fault) const {
        i64 rest = base + offset, inner_offset = 0, around_offset = 0;
        bool inside = true;
#pragma unroll
        for (int n = 0; n < RANK; n++) {
            bool is_last = n + 1 == RANK || n + 1 == int(rank);
            const PlacedAxis& axis = axes[n];
            i64 position = is_last ? rest : axis.outputs.split(rest), index = position - axis.before;
            if (STEPS && axis.step.size != 1 && index > 0) inside &= !axis.step.split(index);
            inside &= u64(index) < u64(axis.extent);
            inner_offset += index * axis.inner_stride;
            around_offset += position * axis.around_stride;
            if (is_last) break;
        }
        if (inside) return arrived(inner.template at<LANES>(inner_offset, moves && axes[0].inner_stride, fault));
        return arrived(around.template at<LANES>(around_offset, moves && axes[0].around_stride, fault));
    }
};
