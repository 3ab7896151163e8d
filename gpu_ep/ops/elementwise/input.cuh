#include "operands.cuh"

// An input's elements. They are taken in two steps, so that all inputs' loads are under way before any is waited for.
template <int LANES, class T> struct Input {
    using Word = Unit<(sizeof(T) * LANES < 4 ? sizeof(T) * LANES : 4)>;  // narrow lanes are chosen together
    static constexpr int WORDS = sizeof(T) * LANES / sizeof(Word);

    Vector<Word, WORDS> words;
    T first;
    bool is_vector;

    DEVICE Input(const T* x, i64 offset, int stride, int source) : is_vector(LANES > 1 && stride && source == MEMORY) {
        if (is_vector) words = load<WORDS>(reinterpret_cast<const Word*>(x + offset));
        else first = element(x, offset, source);
    }

    DEVICE Vector<T, LANES> lanes(int stride) {
        if (!is_vector) {
            Vector<T, LANES> spread;
#pragma unroll
            for (int i = 0; i < LANES; i++) {
                spread.lane[i] = first;
                if constexpr (same<T, i64> || same<T, i32>) spread.lane[i] += i * stride;  // only a Range has one here
            }
            words = from_bits<Vector<Word, WORDS>>(spread);
        }
        return from_bits<Vector<T, LANES>>(words);
    }
};
