// What a reduction or a scan reads, and where a reduction writes: plain memory, unless a chain has joined it.
// Then Root is the term that it reads (terms.cuh), and Finish the formula that follows a reduction.

#ifdef IN_A_CHAIN
struct Elements { Root root; Fault* fault; };
struct Totals { Finish::Type* y; Finish finish; };
#define ELEMENTS(STRUCT) STRUCT(Elements)
#define TOTALS(STRUCT) STRUCT(Totals)

template <int LANES> DEVICE Vector<T, LANES> fetch(const Elements& x, i64 at) {
    return x.root.at<LANES>(at, true, x.fault);
}

template <class U> DEVICE void put(const Totals& to, i64 at, U total) {
    to.y[at] = to.finish.of<1>(nullptr, Vector<U, 1>{{total}}).lane[0];
}
#else
#define ELEMENTS(STRUCT) const T* __restrict__
#define TOTALS(STRUCT) Out*
constexpr int MAX_LANES = FULL_VECTOR<T>;

template <int LANES> DEVICE Vector<T, LANES> fetch(const T* x, i64 at) {
    if constexpr (LANES == 1) return {{x[at]}};
    else return load<LANES>(x + at);
}

template <class U> DEVICE void put(U* y, i64 at, U total) { y[at] = total; }
#endif
