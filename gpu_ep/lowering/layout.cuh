// A walk over N strided tensors of one shape. lowering/strides.py builds it.

constexpr int MAX_RANK = 8;
constexpr int MAX_COORDINATES = 32;  // of one element, whose axes cannot be merged

template <int N> struct Layout {
    i64 count, rank;
    struct { i64 extent, strides[N]; } axes[MAX_RANK];  // innermost first

    DEVICE void locate(i64 index, i64 (&offsets)[N]) const {
#pragma unroll
        for (int n = 0; n < N; n++) offsets[n] = 0;
#pragma unroll 1
        for (int axis = 0; axis < rank; axis++) {
            i64 coordinate = axis + 1 < rank ? peel(index, axes[axis].extent) : index;
#pragma unroll
            for (int n = 0; n < N; n++) offsets[n] += coordinate * axes[axis].strides[n];
        }
    }
};
