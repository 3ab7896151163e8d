// Gather and GatherND, which copy whole slices. An index out of range gives zeros and is reported.
#include "indexed.cuh"

// y is [outer, picks, slice] and x is [outer, axes..., slice]. Each pick has one index for each of the axes.
struct Picks {
    i64 count, picks, slice, outer_stride;  // sizes and strides are in units
    i64 indices_per_outer;                  // 0 when every outer step shares the indices
    i64 indices_per_pick, index_step;       // the latter from one axis's index to the next
    Indexed indexed;
};

template <class U>
DEVICE void gather(U* __restrict__ y, const U* __restrict__ x, const void* indices, const Picks& p, Fault* fault,
                   i64 check) {
    i64 at = thread_index(), outer = at;
    if (at >= p.count) return;
    i64 column = peel(outer, p.slice);
    i64 pick = peel(outer, p.picks);
    i64 first = outer * p.indices_per_outer + pick * p.indices_per_pick;
    i64 place = p.indexed.place(indices, first, p.index_step, fault, check);
    U value = {};
    if (place >= 0) value = x[outer * p.outer_stride + place * p.slice + column];
    y[at] = value;
}

#define GATHER(N) \
    KERNEL(gather_##N, BLOCK, Unit<N>* __restrict__ y, const Unit<N>* __restrict__ x, const void* indices, \
           PARAMETER Picks picks, Fault* fault, i64 check) { \
        gather(y, x, indices, picks, fault, check); \
    }
FOR_EACH_UNIT(GATHER)
