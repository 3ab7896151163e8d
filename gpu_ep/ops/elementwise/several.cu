// A chain with several results of one shape. Root (terms.cuh) gives them together, and several.py defines:
//   RESULTS(X)   X(number, type) for each result. One whose pointer is null is not written.
//   MAX_LANES    how many elements a thread takes where it can

#define POINTER(n, T) , T* __restrict__ y##n
#define FORWARD(n, T) , y##n
#define PARAMETERS(STRUCT) STRUCT(Root) root, i64 count RESULTS(POINTER)

template <int LANES> DEVICE void write_results(PARAMETERS(BY_REFERENCE)) {
    i64 index = thread_index() * LANES;
    if (index >= count) return;
    auto results = root.at<LANES>(index, true, nullptr);
#define WRITE(n, T) \
    Vector<T, LANES> vector##n; \
    _Pragma("unroll") \
    for (int i = 0; i < LANES; i++) vector##n.lane[i] = convert<T>(results.lane[i].result##n); \
    if (y##n) store(y##n + index, vector##n);
    RESULTS(WRITE)
}

KERNEL(several_scalar, BLOCK, PARAMETERS(BY_VALUE)) { write_results<1>(root, count RESULTS(FORWARD)); }
KERNEL(several_vectorized, BLOCK, PARAMETERS(BY_VALUE)) { write_results<MAX_LANES>(root, count RESULTS(FORWARD)); }
