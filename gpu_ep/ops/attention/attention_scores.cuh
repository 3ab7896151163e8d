// What attention knows about a score besides its product: the formula's operands, and which keys a query sees.
//
// The formula (lowering/formula.py) has the product as its input 0. OPERANDS(X) lists the others as
// X(n, type, kind, held type, the operand that has its indices or else n). What follows from one BY_ROW or BY_KEY
// operand alone is computed as that is read, by `own##n::formula`, and gives the held type.
// A row is one query of one of the heads that share their keys. Steps from key to key fit 32-bit offsets within a tile.
#include "layout.cuh"
#include "rows.cuh"

enum { Y, Q, K, V, LENGTHS, SINKS };  // operand n follows as SINKS + n
constexpr int TENSORS = SINKS + ARITY;
using Offsets = i64[TENSORS];

// What an operand varies with. From BY_SCORE on, it is read from memory for each score: BY_GRID has its queries and
// its keys each along two axes, and of a TABLE's row a score takes the element that another operand names.
enum Kind { BY_ROW, BY_KEY, BY_SCORE, BY_GRID, TABLE };

// Along a grid's queries or keys, each run of `across` is `jump` further on than the stride alone would make it.
struct Run {
    i64 across, jump;

    DEVICE i64 extra(int index) const { return u32(index) / u32(across) * jump; }
};

struct Grid { Run queries, keys; };

// Which rows get zeros for their weights: those whose softmax is NaN, or only those whose every key is masked.
enum ZeroRows { NO_ROWS, NAN_ROWS, MASKED_ROWS };

// Where the queries stand among the keys, as in cpu_ep/shapes/seen_keys.py.
enum Origin { UNBOUNDED, FIRST, LAST_KEY, KEY_COUNT };
constexpr Origin ORIGIN = Origin(ORIGIN_NUMBER);

struct Problem {
    Layout<TENSORS> walk;  // over the batch axes, less that of the group
    i64 group, queries, keys, head, value_head;
    i64 first, before, after, last_sees_all;
    double fill;  // the score of a live key that a query's position hides
    i64 zero_rows;
    i64 skips, masks_by_member, least_keys;
    float* parts;
    u32* counters;
    i64 sources;
    void* tensors[TENSORS];
    i64 member_strides[TENSORS], row_strides[TENSORS], column_strides[TENSORS];
    Numbers<NUMBERS> numbers;
    Numbers<OWN_NUMBERS> own_numbers;  // those of each operand's own formula in turn
    Grid grids[HAS_GRIDS ? ARITY : 1];  // by the number of the formula's input

    template <class U> DEVICE U* tensor(int n) const { return static_cast<U*>(tensors[n]); }

    template <class U> DEVICE Wide<U> read(int n, i64 offset) const {
        return widen(element(tensor<const U>(n), offset, source_of(sources, n - LENGTHS)));
    }

    DEVICE int rows() const { return int(group) * int(queries); }
    DEVICE int query_of(int row) const { return u32(row) / u32(group); }

    DEVICE i64 row_offset(int n, int row) const {
        int query = query_of(row);
        return query * row_strides[n] + (row - query * int(group)) * member_strides[n];
    }
};

struct Range {
    int begin, end;

    DEVICE bool has(int key) const { return key >= begin && key < end; }
};

// One sample's. Any length is safe: a bad one has only been reported by now.
struct Positions {
    i64 first;
    int length;

    DEVICE Positions(const Problem& p, const Offsets& offsets) : first(p.first), length(p.keys) {
        if constexpr (ORIGIN == LAST_KEY || ORIGIN == KEY_COUNT) {
            int lane = threadIdx.x % WARP;  // the first reads for all
            Length read = exchange<Length>(lane ? 0 : p.read<Length>(LENGTHS, offsets[LENGTHS]), lane);
            i64 given = clip<i64>(read, -(1ll << 60), 1ll << 60);
            first = ORIGIN == KEY_COUNT ? given - p.queries : larger<i64>(given + 1 - p.queries, 0);
            length = clip<i64>(given + (ORIGIN == LAST_KEY), 0, p.keys);
        }
    }

    DEVICE Range seen_by(const Problem& p, int query) const {
        if constexpr (ORIGIN == UNBOUNDED) return {0, length};
        bool sees_all = p.last_sees_all && query == p.queries - 1;
        int end = sees_all ? length : clip<i64>(first + query + p.after + 1, 0, length);
        return {int(clip<i64>(first + query - p.before, 0, length)), end};
    }

    DEVICE Range seen_by_any(const Problem& p, int first_query, int last_query) const {
        return {seen_by(p, first_query).begin, seen_by(p, last_query).end};
    }
};

#define OWN_FORMULA(n, U) \
    [&](Wide<U> x) { \
        bool fault = false; \
        auto numbers = reinterpret_cast<const Numbers<own##n::NUMBERS>*>(p.own_numbers.bits + own##n::FIRST_NUMBER); \
        return own##n::formula(fault, *numbers, x); \
    }

template <Kind KIND, class Held> using RowEntry = Either<KIND >= BY_SCORE, i64, Wide<Held>>;

template <Kind KIND, class U, class Held, class Prepare>
DEVICE RowEntry<KIND, Held> row_entry(const Problem& p, int n, i64 offset, int row, Prepare prepare) {
    if constexpr (KIND == BY_GRID) return offset + p.grids[n - SINKS].queries.extra(p.query_of(row));
    else if constexpr (KIND >= BY_SCORE) return offset;
    else if constexpr (KIND == BY_ROW) return prepare(p.read<U>(n, offset));
    else return {};
}

// All that is read or worked out once for a row.
struct RowOperands {
    i64 y;
    Range seen;
    float sink;
#define FIELD(n, U, KIND, Held, ...) RowEntry<KIND, Held> in##n;
    OPERANDS(FIELD)
#undef FIELD

    DEVICE static RowOperands at(const Problem& p, const Offsets& offsets, const Positions& positions, int row) {
        auto offset = [&](int n) { return offsets[n] + p.row_offset(n, row); };
        float sink = HAS_SINKS ? p.read<Sink>(SINKS, offset(SINKS)) : 0;
#define FIELD(n, U, KIND, Held, ...) , row_entry<KIND, U, Held>(p, SINKS + n, offset(SINKS + n), row, OWN_FORMULA(n, U))
        return {offset(Y), positions.seen_by(p, p.query_of(row)), sink OPERANDS(FIELD)};
#undef FIELD
    }
};

// A grid's is the key's offset.
template <Kind KIND, class Held> using KeyEntry = Either<KIND == BY_GRID, int, Wide<Held>>;
template <Kind KIND> constexpr bool HAS_KEY_ENTRY = KIND == BY_KEY || KIND == BY_GRID;

template <Kind KIND, class U, class Held, class Prepare>
DEVICE KeyEntry<KIND, Held> key_entry(const Problem& p, int n, i64 offset, int key, Prepare prepare) {
    if constexpr (KIND == BY_KEY) return prepare(p.read<U>(n, offset + key * p.column_strides[n]));
    else if constexpr (KIND == BY_GRID) return key * p.column_strides[n] + p.grids[n - SINKS].keys.extra(key);
    else return {};
}

// All that is read or worked out once for a key.
struct KeyOperands {
#define FIELD(n, U, KIND, Held, ...) KeyEntry<KIND, Held> in##n;
    OPERANDS(FIELD)
#undef FIELD

    DEVICE static KeyOperands at(const Problem& p, const Offsets& offsets, int key) {
#define FIELD(n, U, KIND, Held, ...) key_entry<KIND, U, Held>(p, SINKS + n, offsets[SINKS + n], key, OWN_FORMULA(n, U)),
        return {OPERANDS(FIELD)};
#undef FIELD
    }
};

// Those of a tile, in shared memory.
template <int KEYS> struct KeyTable {
#define FIELD(n, U, KIND, Held, ...) alignas(16) KeyEntry<KIND, Held> in##n[HAS_KEY_ENTRY<KIND> ? KEYS : 1];
    OPERANDS(FIELD)
#undef FIELD

    DEVICE void put(int key, const KeyOperands& operands) {
#define FIELD(n, U, KIND, ...) if (HAS_KEY_ENTRY<KIND>) in##n[key] = operands.in##n;
        OPERANDS(FIELD)
#undef FIELD
    }

    DEVICE KeyOperands at(int key) const {
#define FIELD(n, U, KIND, Held, ...) HAS_KEY_ENTRY<KIND> ? in##n[key] : KeyEntry<KIND, Held>(),
        return {OPERANDS(FIELD)};
#undef FIELD
    }
};

// Its value for one score; or a TABLE's row.
template <Kind KIND, class U, class OfRow, class OfKey>
DEVICE auto operand(const Problem& p, int n, OfRow of_row, OfKey of_key, int start, int key) {
    int stride = p.column_strides[n];
    if constexpr (KIND == BY_ROW) return of_row;
    else if constexpr (KIND == BY_KEY) return of_key;
    else if constexpr (KIND == BY_GRID) return widen((p.tensor<const U>(n) + of_row)[of_key]);
    else if constexpr (KIND == TABLE) return p.tensor<const U>(n) + of_row + i64(start) * stride + key * stride;
    else return widen((p.tensor<const U>(n) + of_row + i64(start) * stride)[key * stride]);
}

// The plan has made sure that the index is within the row.
template <class U, class Index> DEVICE Wide<U> picked(const U* row, Index index) { return widen(row[u32(index)]); }
template <class U> DEVICE U picked(U value, U) { return value; }

// `key` counts from `start`, so that an address costs one 32-bit multiply-add.
DEVICE float score(const Problem& p, float product, const RowOperands& row, const KeyOperands& of_key, int start,
                   int key = 0) {
    bool fault = false;
#define READ(n, U, KIND, ...) auto in##n = operand<KIND, U>(p, SINKS + n, row.in##n, of_key.in##n, start, key);
#define OPERAND(n, U, KIND, Held, INDICES) , picked(in##n, in##INDICES)
    OPERANDS(READ)
    return formula(fault, p.numbers, product OPERANDS(OPERAND));
#undef READ
#undef OPERAND
}

#define COUNT(n, U, KIND, ...) +(KIND >= BY_SCORE)
constexpr int BY_SCORES = 0 OPERANDS(COUNT);
#undef COUNT
