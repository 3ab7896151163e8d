// Gather and GatherND, which copy whole slices. An index out of range gives zeros and is reported.
#include "fault.cuh"
#include "layout.cuh"

// y is [outer, picks, slice] and x is [outer, axes..., slice]. Each pick has one index for each of the axes.
struct Picks {
    i64 count, picks, slice, outer_stride;  // sizes and strides are in units
    i64 index_bytes, indices_per_outer;     // the latter is 0 when every outer step shares the indices
    i64 depth;
    struct { i64 extent, stride; } axes[MAX_RANK];
};

template <class U>
DEVICE void gather(U* __restrict__ y, const U* __restrict__ x, const void* indices, const Picks& p, Fault* fault,
                   i64 check) {
    i64 at = thread_index(), outer = at;
    if (at >= p.count) return;
    i64 offset = peel(outer, p.slice);
    i64 pick = peel(outer, p.picks);
    i64 first = outer * p.indices_per_outer + pick * p.depth;
    bool valid = true;
#pragma unroll 1
    for (int axis = 0; axis < p.depth; axis++) {
        i64 index = read_index(indices, p.index_bytes, first + axis, p.axes[axis].extent, fault, check);
        valid &= index >= 0;
        offset += index * p.axes[axis].stride;
    }
    U value = {};
    if (valid) value = x[outer * p.outer_stride + offset];
    y[at] = value;
}

#define GATHER(N) \
    KERNEL(gather_##N, BLOCK, Unit<N>* __restrict__ y, const Unit<N>* __restrict__ x, const void* indices, \
           PARAMETER Picks picks, Fault* fault, i64 check) { \
        gather(y, x, indices, picks, fault, check); \
    }
FOR_EACH_UNIT(GATHER)
