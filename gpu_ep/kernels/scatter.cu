// Where each update of a scatter goes, and the scatter without a reduction. y is [slots, slice] and the updates are
// [picks, slice]. Of the picks that name one slot, the last wins, whatever the order in which threads run.
#include "fault.cuh"
#include "layout.cuh"

// A pick has one index for each of these axes of y.
struct Indexed {
    i64 index_bytes, index_stride, depth;
    struct { i64 extent, stride; } axes[MAX_RANK];
};

// The walk is over the picks: their first indices, and their slots along the other axes. A bad index gives -1.
KERNEL(find_targets, BLOCK, i64* __restrict__ targets, u32* winners, const void* indices, PARAMETER Layout<2> walk,
       PARAMETER Indexed indexed, Fault* fault, i64 check) {
    i64 pick = thread_index(), offsets[2];
    if (pick >= walk.count) return;
    walk.locate(pick, offsets);
    i64 slot = offsets[1];
    bool valid = true;
#pragma unroll 1
    for (int axis = 0; axis < indexed.depth; axis++) {
        i64 at = offsets[0] + axis * indexed.index_stride;
        i64 index = read_index(indices, indexed.index_bytes, at, indexed.axes[axis].extent, fault, check);
        valid &= index >= 0;
        slot += index * indexed.axes[axis].stride;
    }
    targets[pick] = valid ? slot : -1;
    if (valid && winners) winners[slot] = 0;
}

KERNEL(claim_targets, BLOCK, u32* winners, const i64* __restrict__ targets, i64 picks) {
    i64 pick = thread_index();
    if (pick < picks && targets[pick] >= 0) atomicMax(&winners[targets[pick]], u32(pick));
}

// Sizes are in units. A single pick needs no `winners`.
#define SCATTER(N) \
    KERNEL(scatter_##N, BLOCK, Unit<N>* __restrict__ y, const Unit<N>* __restrict__ updates, \
           const i64* __restrict__ targets, const u32* __restrict__ winners, i64 count, i64 slice) { \
        i64 at = thread_index(), pick = at; \
        if (at >= count) return; \
        i64 column = peel(pick, slice), slot = targets[pick]; \
        if (slot >= 0 && (!winners || winners[slot] == pick)) y[slot * slice + column] = updates[at]; \
    }
FOR_EACH_UNIT(SCATTER)
