// Where each update of a scatter goes, and the scatter without a reduction. y is [slots, slice] and the updates are
// [picks, slice]. Of the picks that name one slot, the last wins, whatever the order in which threads run.
#include "indexed.cuh"

// The walk is over the picks: their first indices, and their slots along the other axes, counted from `first_slot`.
// The innermost indexed axis has a stride of `slot_step`. A bad index gives -1.
KERNEL(find_targets, BLOCK, i64* __restrict__ targets, u32* winners, const void* indices, PARAMETER Indexed indexed,
       PARAMETER Layout<2> walk, i64 index_step, i64 first_slot, i64 slot_step, Fault* fault, i64 check) {
    i64 pick = thread_index(), offsets[2];
    if (pick >= walk.count) return;
    walk.locate(pick, offsets);
    i64 place = indexed.place(indices, offsets[0], index_step, fault, check);
    i64 slot = place < 0 ? -1 : first_slot + offsets[1] + place * slot_step;
    targets[pick] = slot;
    if (slot >= 0 && winners) winners[slot] = 0;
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

// For indices, [picks, depth], of which no two are equal.
#define SCATTER_DISTINCT(N) \
    KERNEL(scatter_distinct_##N, BLOCK, Unit<N>* __restrict__ y, const Unit<N>* __restrict__ updates, \
           const void* indices, PARAMETER Indexed indexed, i64 pick_step, i64 index_step, i64 count, i64 slice, \
           Fault* fault, i64 check) { \
        i64 at = thread_index(), pick = at; \
        if (at >= count) return; \
        i64 column = peel(pick, slice), slot = indexed.place(indices, pick * pick_step, index_step, fault, check); \
        if (slot >= 0) y[slot * slice + column] = updates[at]; \
    }
FOR_EACH_UNIT(SCATTER_DISTINCT)
