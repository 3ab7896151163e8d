// Attention's two products, for a warp's 16 rows, KEYS keys and WIDTH elements of a head; and the tiles that they read.
//
// Scores and sums are tensor-core fragments: lane l holds two columns of the rows l / 4 and 8 further. Without tensor
// cores, plain multiply-adds fill the same registers.
#include "attention_instructions.cuh"
#include "rows.cuh"

enum Method { HALVES, TF32, THREE_TF32, MULTIPLY_ADDS };
#ifdef EMULATED  // where three products would take far longer
constexpr Method EXACT_METHOD = MULTIPLY_ADDS;
#else
constexpr Method EXACT_METHOD = HAS_TF32 ? THREE_TF32 : MULTIPLY_ADDS;
#endif
constexpr Method METHOD = has_tensor_cores<T> ? HALVES : ALLOWS_TF32 && HAS_TF32 ? TF32 : EXACT_METHOD;

using Shared = Either<METHOD == HALVES, T, float>;  // the type of a tile
constexpr int PITCH = HEAD + FULL_VECTOR<Shared>;   // one vector of padding spreads rows over the banks

template <int N> constexpr int POWER_OF_TWO_ABOVE = 2 * POWER_OF_TWO_ABOVE<(N + 1) / 2>;
template <> constexpr int POWER_OF_TWO_ABOVE<1> = 1;

// Adds half a unit of TF32's last place, so that tensor cores round where they would truncate. cvt.rna takes longer.
DEVICE float for_tf32(float x) { return from_bits<float>(from_bits<u32>(x) & 0xff800000) * 0x1p-11f + x; }

template <int N> struct alignas(N < 4 ? 4 * N : 16) Words { u32 word[N]; };

// This thread's share of some keys or values, on its way to shared memory. What lies beyond the matrix is 0, and is
// not read. A tile that must be converted passes through registers.
template <int KEYS, class Stored> struct Tile {
    static constexpr int LANES = FULL_VECTOR<Stored>, ACROSS = POWER_OF_TWO_ABOVE<HEAD / LANES>;
    static constexpr int DOWN = THREADS / ACROSS, VECTORS = (KEYS + DOWN - 1) / DOWN;
    static constexpr bool IS_DIRECT = COPIES_ASYNCHRONOUSLY && same<Stored, Shared> && METHOD != TF32;
    Words<4> held[VECTORS];

    DEVICE static int row() { return threadIdx.x / ACROSS; }
    DEVICE static int column() { return threadIdx.x % ACROSS * LANES; }
    DEVICE static bool has_part() { return column() < HEAD && (DOWN <= KEYS || row() < KEYS); }

    DEVICE void fetch(Shared* to, const Stored* x, int rows, int stride, int width) {
        if (!has_part()) return;
        to += row() * PITCH + column();
        x += row() * stride + column();
        int below = column() < width ? rows - row() : 0;
#pragma unroll
        for (int i = 0; i < VECTORS; i++, x += DOWN * stride) {
            if constexpr (IS_DIRECT) start_copy_or_clear(to, i * DOWN * PITCH * sizeof(Shared), x, i * DOWN < below);
            else held[i] = i * DOWN < below ? *reinterpret_cast<const Words<4>*>(x) : Words<4>{};
        }
    }

    // A barrier must follow.
    DEVICE void land(Shared* to) const {
        if constexpr (IS_DIRECT) return await_copies();
        if (!has_part()) return;
        to += row() * PITCH + column();
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            auto x = from_bits<Vector<Stored, LANES>>(held[i]);
            Words<LANES * sizeof(Shared) / 4> y;
#pragma unroll
            for (int n = 0; n < sizeof(y) / 4; n++) {
                if constexpr (METHOD == TF32) y.word[n] = from_bits<u32>(for_tf32(widen(x.lane[n])));
                else if constexpr (same<Stored, Shared>) y.word[n] = held[i].word[n];
                else if constexpr (METHOD != HALVES) y.word[n] = from_bits<u32>(widen(x.lane[n]));
                else y.word[n] = rounded_pair<T>(widen(x.lane[2 * n]), widen(x.lane[2 * n + 1]));
            }
            *reinterpret_cast<decltype(y)*>(to + i * DOWN * PITCH) = y;
        }
    }
};

// A lane's two rows of q, from the warp's first column on. A row that does not exist has no width.
struct QueryRows {
    const Query* starts[2];
    int widths[2];

    template <int LANES> DEVICE Vector<Query, LANES> at(int half, int column) const {
        return column < widths[half] ? load<LANES>(starts[half] + column) : Vector<Query, LANES>{};
    }
};

template <int N> DEVICE void fade(float (&sums)[N][4], const float (&fades)[2]) {
#pragma unroll
    for (int n = 0; n < 4 * N; n++) sums[n / 4][n % 4] *= fades[n % 4 / 2];
}

template <Method, int KEYS, int WIDTH> struct Products;

template <int KEYS, int WIDTH> struct Products<HALVES, KEYS, WIDTH> {
    int lane;
    u32 queries[WIDTH / 16][4];

    DEVICE void take(const QueryRows& q) {
#pragma unroll
        for (int n = 0; n < WIDTH / 4; n++) {
            auto pair = q.at<2>(n % 2, n / 2 * 8 + lane % 4 * 2);
            queries[n / 4][n % 4] =
                same<Query, T> ? from_bits<u32>(pair) : rounded_pair<T>(widen(pair.lane[0]), widen(pair.lane[1]));
        }
    }

    DEVICE void multiply_keys(float (&scores)[KEYS / 8][4], const Shared* k) const {
        k += (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
#pragma unroll
        for (int d = 0; d < WIDTH / 16; d++)
#pragma unroll
            for (int j = 0; j < KEYS / 8; j += 2) {
                u32 b[4];
                load_matrices<false>(b, k + 8 * j * PITCH + 16 * d);
                multiply_add<T>(scores[j], queries[d], b[0], b[1]);
                multiply_add<T>(scores[j + 1], queries[d], b[2], b[3]);
            }
    }

    DEVICE void multiply_values(float (&sums)[WIDTH / 8][4], const float (&fades)[2], const float (&w)[KEYS / 8][4],
                                const Shared* v) const {
        fade(sums, fades);
        v += lane % 16 * PITCH + lane / 16 * 8;
#pragma unroll
        for (int j = 0; j < KEYS / 8; j += 2) {
            u32 a[4] = {rounded_pair<T>(w[j][0], w[j][1]), rounded_pair<T>(w[j][2], w[j][3]),
                        rounded_pair<T>(w[j + 1][0], w[j + 1][1]), rounded_pair<T>(w[j + 1][2], w[j + 1][3])};
#pragma unroll
            for (int d = 0; d < WIDTH / 8; d += 2) {
                u32 b[4];
                load_matrices<true>(b, v + 8 * j * PITCH + 8 * d);
                multiply_add<T>(sums[d], a, b[0], b[1]);
                multiply_add<T>(sums[d + 1], a, b[2], b[3]);
            }
        }
    }

    DEVICE int column(int fragment, int side) const { return 8 * fragment + lane % 4 * 2 + side; }
};

// What tensor cores take of a float32 fragment, and the rest of it.
struct Tf32Fragment {
    u32 high[4], low[4];

    // The sum would overflow for a NaN with all bits set. Queries have none, and a NaN weight spoils its total anyway.
    DEVICE void set(int at, float x) {
        u32 raised = from_bits<u32>(x) + 0x1000;
        high[at] = METHOD == TF32 ? raised : raised & TF32_BITS;
        low[at] = from_bits<u32>(x - from_bits<float>(high[at]));
    }

    // The two small products have a sum of their own: tensor cores truncate as they add, which would lose them.
    DEVICE void multiply(float (&sums)[4], float (&rests)[4], u32 b_low, u32 b_high) const {
        u32 x = b_low & TF32_BITS, y = b_high & TF32_BITS;
        auto rest = [](u32 whole, u32 top) { return from_bits<u32>(from_bits<float>(whole) - from_bits<float>(top)); };
        multiply_add_tf32(rests, low, x, y);
        multiply_add_tf32(sums, high, x, y);
        multiply_add_tf32(rests, high, rest(b_low, x), rest(b_high, y));
    }

    // The rest of an infinity is NaN, which must not replace it.
    DEVICE static float joined(float sum, float rest) { return sum + fmax(rest, -3e38f); }
};

// TF32 and THREE_TF32.
template <Method HOW, int KEYS, int WIDTH> struct Products {
    int lane;
    float queries[WIDTH / 8][4];

    DEVICE void take(const QueryRows& q) {
#pragma unroll
        for (int n = 0; n < WIDTH / 2; n++) {
            float x = widen(q.at<1>(n % 2, n / 2 * 4 + lane % 4).lane[0]);
            queries[n / 4][n % 4] = HOW == TF32 ? for_tf32(x) : x != x ? from_bits<float>(0x7fc00000) : x;
        }
    }

    DEVICE void multiply_keys(float (&scores)[KEYS / 8][4], const Shared* k) const {
        float rests[KEYS / 8][4] = {};
        k += lane % 8 * PITCH + lane / 8 * 4;
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d += 2) {
            Tf32Fragment a[2];
#pragma unroll
            for (int n = 0; n < 8; n++) {
                if constexpr (HOW == TF32) a[n / 4].high[n % 4] = from_bits<u32>(queries[d + n / 4][n % 4]);
                else a[n / 4].set(n % 4, from_bits<float>(recomputed(from_bits<u32>(queries[d + n / 4][n % 4]))));
            }
#pragma unroll
            for (int j = 0; j < KEYS / 8; j++) {
                u32 b[4];
                load_matrices<false>(b, k + 8 * j * PITCH + 8 * d);
#pragma unroll
                for (int n = 0; n < 2; n++) {
                    if constexpr (HOW == TF32) multiply_add_tf32(scores[j], a[n].high, b[2 * n], b[2 * n + 1]);
                    else a[n].multiply(scores[j], rests[j], b[2 * n], b[2 * n + 1]);
                }
            }
        }
#pragma unroll
        for (int n = 0; HOW == THREE_TF32 && n < KEYS / 2; n++)
            scores[n / 4][n % 4] = Tf32Fragment::joined(scores[n / 4][n % 4], rests[n / 4][n % 4]);
    }

    // A fragment's keys may come in any order, so the weights need no shuffle.
    DEVICE void multiply_values(float (&sums)[WIDTH / 8][4], const float (&fades)[2], const float (&w)[KEYS / 8][4],
                                const Shared* v) const {
        Tf32Fragment a[KEYS / 8];
#pragma unroll
        for (int n = 0; n < KEYS / 2; n++) a[n / 4].set(n % 4, w[n / 4][n % 2 * 2 + n % 4 / 2]);
        if constexpr (HOW == TF32) fade(sums, fades);
        const u32* own = reinterpret_cast<const u32*>(v) + lane % 4 * 2 * PITCH + lane / 4;
#pragma unroll
        for (int d = 0; d < WIDTH / 8; d++) {
            float tile_sums[4] = {}, rests[4] = {};  // from 0, so that truncation does not build up
#pragma unroll
            for (int j = 0; j < KEYS / 8; j++) {
                u32 even = own[8 * j * PITCH + 8 * d], odd = own[(8 * j + 1) * PITCH + 8 * d];
                if constexpr (HOW == TF32) multiply_add_tf32(sums[d], a[j].high, even, odd);
                else a[j].multiply(tile_sums, rests, even, odd);
            }
#pragma unroll
            for (int i = 0; HOW == THREE_TF32 && i < 4; i++)
                sums[d][i] = sums[d][i] * fades[i / 2] + Tf32Fragment::joined(tile_sums[i], rests[i]);
        }
    }

    DEVICE int column(int fragment, int side) const { return 8 * fragment + lane % 4 * 2 + side; }
};

// The four lanes of a row each hold a quarter of its query and of its sums.
template <int KEYS, int WIDTH> struct Products<MULTIPLY_ADDS, KEYS, WIDTH> {
    int lane;
    float queries[WIDTH / 4][2];

    DEVICE void take(const QueryRows& q) {
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++) {
            auto x = q.at<4>(n % 2, n / 2 * 16 + lane % 4 * 4);
#pragma unroll
            for (int i = 0; i < 4; i++) queries[n / 2 * 4 + i][n % 2] = widen(x.lane[i]);
        }
    }

    // In each turn a lane multiplies its quarter for another's keys, and hands over the products.
    DEVICE void multiply_keys(float (&scores)[KEYS / 8][4], const Shared* k) const {
#pragma unroll 1
        for (int turn = 0; turn < 4; turn++)
#pragma unroll
            for (int n = 0; n < KEYS / 4; n++) {
                Vector<float, 2> products = {};
#pragma unroll
                for (int d = 0; d < WIDTH / 16; d++) {
                    auto key = load<4>(k + key_of(n, turn) * PITCH + 16 * d + lane % 4 * 4);
#pragma unroll
                    for (int i = 0; i < 8; i++)
                        products.lane[i % 2] += queries[4 * d + i / 2][i % 2] * widen(key.lane[i / 2]);
                }
                products = exchange(products, turn);
                scores[n / 2][n % 2] += products.lane[0];
                scores[n / 2][n % 2 + 2] += products.lane[1];
            }
    }

    // In each turn a lane borrows another's weights.
    DEVICE void multiply_values(float (&sums)[WIDTH / 8][4], const float (&fades)[2], const float (&w)[KEYS / 8][4],
                                const Shared* v) const {
        fade(sums, fades);
#pragma unroll 1
        for (int turn = 0; turn < 4; turn++)
#pragma unroll
            for (int n = 0; n < KEYS / 4; n++) {
                float top = exchange(w[n / 2][n % 2], turn), bottom = exchange(w[n / 2][n % 2 + 2], turn);
#pragma unroll
                for (int d = 0; d < WIDTH / 8; d += 2) {
                    auto value = load<4>(v + key_of(n, turn) * PITCH + column(d, 0));
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        sums[d + i / 2][i % 2] += top * widen(value.lane[i]);
                        sums[d + i / 2][i % 2 + 2] += bottom * widen(value.lane[i]);
                    }
                }
            }
    }

    DEVICE int key_of(int n, int turn) const { return n / 2 * 8 + (lane ^ turn) % 4 * 2 + n % 2; }
    DEVICE int column(int fragment, int side) const {
        return fragment / 2 * 16 + lane % 4 * 4 + fragment % 2 * 2 + side;
    }
};
