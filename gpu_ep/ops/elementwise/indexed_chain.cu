// Writes out the term Root (terms.cuh), through the strides of y. It has ROOT_RANK axes. MAX_LANES is how many
// elements a thread takes where it can.

using Target = TermWalk<1, ROOT_RANK>;

#define PARAMETERS(STRUCT) Root::Type* __restrict__ y, STRUCT(Target) walk, i64 count, STRUCT(Root) root, Fault* fault

template <int LANES> DEVICE void write_term(PARAMETERS(BY_REFERENCE)) {
    i64 index = thread_index() * LANES, offsets[1];
    if (index >= count) return;
    walk.locate(index, offsets);
    store(y + offsets[0], root.at<LANES>(index, true, fault));
}

KERNEL(chain_scalar, BLOCK, PARAMETERS(BY_VALUE)) { write_term<1>(y, walk, count, root, fault); }
KERNEL(chain_vectorized, BLOCK, PARAMETERS(BY_VALUE)) { write_term<MAX_LANES>(y, walk, count, root, fault); }
