// Instance and group norm, as stages (stages.cuh), in two launches of one geometry. A slab is some whole groups of one
// image, and gridDim.y blocks share it, so that a few large groups fill the card. The first launch leaves each block's
// moments in `partials`, [slabs, parts, groups of a slab]. In the second, every block joins those of its own slab.
// group_norm_generator.py defines:
//   OPERANDS(X)    X(number, type, spread)
//   Parameter      the type of the scale and the bias
//   MEASURED       the stage that is normalised, with its EPSILON, of STAGE_COUNT
//   RESUMED        the last stage up to that one that is stored, or -1. The second launch reads it: a Saved* SAVED.
//   BATCH          how many vectors a thread loads before it waits
#include "rows.cuh"
#include "stages.cuh"

struct Moments { Real count, mean, squares; };  // the squares are those of the distances from the mean

DEVICE Moments join(Moments a, Moments b) {
    Real count = a.count + b.count, share = count ? b.count / count : 0, gap = b.mean - a.mean;
    return {count, a.mean + gap * share, a.squares + b.squares + gap * (gap * (a.count * share))};
}

// A thread's sums are of distances from its first element, so that a large mean does not cancel the variance.
struct Sums {
    Real origin = 0, plain = 0, squared = 0;

    DEVICE void add(Real x, bool first) {
        if (first) origin = x;
        plain += x - origin;
        squared += (x - origin) * (x - origin);
    }

    DEVICE Moments moments(Real count) const {
        Real mean = count ? plain / count : 0;
        return {count, origin + mean, larger<Real>(squared - plain * mean, 0)};
    }
};

enum Spread { BY_ELEMENT, BY_CHANNEL, BY_PIXEL };  // along what an operand may vary, besides the images
enum Along { NO_AXIS, CHANNELS, PIXELS };          // a thread's vector

// A group has `members` channels, and a slab `groups`. `sharing` neighbouring channels have one scale and one bias.
// A block has `across` threads for the channels, by `along` for the pixels. Its shape is that in which it joins
// moments: a column for each group. If a slab has several, each thread keeps to one vector of channels.
struct Slabs { i64 channels, pixels, members, groups, per_image, sharing, across, along, pixel_parts, channels_last; };
struct Steps { struct { i64 image, channel, pixel; } of[OPERAND_COUNT + 1]; };  // the operands', then the results'

#define POINTER(n, T, spread) , const T* __restrict__ x##n
#define PARAMETERS(STRUCT) \
    STRUCT(Slabs) slabs, STRUCT(Steps) steps, i64 sources, Moments* partials, const Parameter* __restrict__ scale, \
    const Parameter* __restrict__ bias STAGES(STAGE_PARAMETERS) OPERANDS(POINTER)
#define FORWARD(n, ...) , x##n
#define ARGUMENTS slabs, steps, sources, partials, scale, bias STAGES(STAGE_ARGUMENTS) OPERANDS(FORWARD)

template <Along ALONG> struct Tile {
    static constexpr int CHANNEL_LANES = ALONG == CHANNELS ? MAX_LANES : 1, PIXEL_LANES = ALONG == PIXELS ? MAX_LANES : 1;

    int row, column;  // of this thread
    i64 image, start, channel, end, channel_step, pixel, pixel_step;

    DEVICE Tile(const Slabs& slabs) {
        int thread = threadIdx.y * blockDim.x + threadIdx.x, across = slabs.across, along = slabs.along;
        row = slabs.channels_last ? thread / across : thread % along;
        column = slabs.channels_last ? thread % across : thread / along;
        u32 pixel_parts = slabs.pixel_parts;
        image = blockIdx.x;
        start = peel(image, slabs.per_image) * slabs.groups * slabs.members;
        end = thread < across * along ? smaller(start + slabs.groups * slabs.members, slabs.channels) : 0;
        channel = start + (i64(blockIdx.y / pixel_parts) * across + column) * CHANNEL_LANES;
        channel_step = i64(gridDim.y / pixel_parts) * across * CHANNEL_LANES;
        pixel = (i64(blockIdx.y % pixel_parts) * along + row) * PIXEL_LANES;
        pixel_step = i64(pixel_parts) * along * PIXEL_LANES;
    }
};

// A thread's vectors of one operand, for one vector of channels and a batch of pixels.
template <class T, Along ALONG, Spread SPREAD> struct ImageOperand {
    static constexpr int LANES = ALONG == NO_AXIS ? 1 : MAX_LANES;
    static constexpr int LOADED = SPREAD == BY_PIXEL && ALONG == CHANNELS ? 1 : LANES;
    using Bits = typename LoadedRow<T, LOADED, true>::Bits;

    const T* row;
    i64 pixel_step;
    Vector<T, LANES> fixed;
    Bits held[BATCH];

    template <class Step> DEVICE ImageOperand(const T* x, const Step& step, i64 image, i64 channel, int source) {
        i64 offset = image * step.image + channel * step.channel;
        row = x + offset, pixel_step = step.pixel;
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if constexpr (SPREAD == BY_CHANNEL) fixed.lane[i] = element(x, offset + (ALONG == CHANNELS) * i * step.channel, source);
    }

    DEVICE void fetch(int slot, i64 pixel) {
        if constexpr (SPREAD != BY_CHANNEL) held[slot] = *reinterpret_cast<const Bits*>(row + pixel * pixel_step);
    }

    DEVICE Vector<T, LANES> operator[](int slot) const {
        if constexpr (SPREAD == BY_CHANNEL) return fixed;
        else if constexpr (LOADED < LANES) return in_every_lane<LANES>(from_bits<T>(held[slot]));
        else return from_bits<Vector<T, LANES>>(held[slot]);
    }
};

// Runs the stages from FIRST to LAST over this thread's elements, and stores those from STORED on. For each vector of
// channels, begin(channel) gives what to do with the values of the stage that is measured.
template <Along ALONG, int FIRST, int STORED, int LAST, class Begin>
DEVICE void run_stages(const Tile<ALONG>& tile, Begin begin, PARAMETERS(BY_REFERENCE)) {
    constexpr int LANES = ALONG == NO_AXIS ? 1 : MAX_LANES;
    const auto& own = steps.of[OPERAND_COUNT];
#pragma unroll 1
    for (i64 channel = tile.channel; channel < tile.end; channel += tile.channel_step) {
#define OPEN(n, T, spread) \
    ImageOperand<T, ALONG, spread> operand##n(x##n, steps.of[n], tile.image, channel, source_of(sources, n));
        OPERANDS(OPEN)
        ImageOperand<Saved, ALONG, BY_ELEMENT> saved(SAVED, own, tile.image, channel, MEMORY);
        auto measure = begin(channel);
#pragma unroll 1
        for (i64 first = tile.pixel; first < slabs.pixels; first += BATCH * tile.pixel_step) {
#pragma unroll
            for (int slot = 0; slot < BATCH; slot++) {
                i64 pixel = first + slot * tile.pixel_step;
                if (pixel >= slabs.pixels) continue;
#define FETCH(n, ...) operand##n.fetch(slot, pixel);
                OPERANDS(FETCH)
                if constexpr (FIRST > 0) saved.fetch(slot, pixel);
            }
#pragma unroll
            for (int slot = 0; slot < BATCH; slot++) {
                i64 pixel = first + slot * tile.pixel_step;
                if (pixel >= slabs.pixels) continue;
                i64 at = tile.image * own.image + channel * own.channel + pixel * own.pixel;
                Real values[LANES] = {};
#pragma unroll
                for (int i = 0; i < LANES; i++)
                    if constexpr (FIRST > 0) values[i] = widen(saved[slot].lane[i]);
#define VECTOR(n, ...) auto vector##n = operand##n[slot];
                OPERANDS(VECTOR)
#define STAGE(n, next, T, stored, ...) \
    if constexpr (n >= FIRST && n <= LAST) { \
        RUN_STAGE(n, 0) \
        if constexpr (stored && n >= STORED) write(y##n + at, values); \
    } \
    if constexpr (n == MEASURED) measure(values);
                STAGES(STAGE)
            }
        }
    }
}

// Joins the moments of each column of the block, into its first thread.
DEVICE Moments across_column(Moments moments) {
    __shared__ Moments shared[BLOCK];
    return across_groups(moments, shared, [](Moments a, Moments b) { return join(a, b); });
}

template <Along ALONG> DEVICE void find_moments(PARAMETERS(BY_REFERENCE)) {
    constexpr int CHANNEL_LANES = Tile<ALONG>::CHANNEL_LANES, PIXEL_LANES = Tile<ALONG>::PIXEL_LANES;
    Tile<ALONG> tile(slabs);
    Sums sums[CHANNEL_LANES];
    int count = 0;
    auto add = [&](const Real (&values)[CHANNEL_LANES * PIXEL_LANES]) {
#pragma unroll
        for (int i = 0; i < CHANNEL_LANES * PIXEL_LANES; i++)
            sums[i % CHANNEL_LANES].add(values[i], !count && i < CHANNEL_LANES);
        count += PIXEL_LANES;
    };
    run_stages<ALONG, 0, 0, MEASURED>(tile, [&](i64) { return add; }, ARGUMENTS);

    __shared__ Moments of_lane[BLOCK * CHANNEL_LANES];
    int width = slabs.across * CHANNEL_LANES, of_group = slabs.groups > 1 ? slabs.members : width;
#pragma unroll
    for (int i = 0; i < CHANNEL_LANES; i++)
        if (tile.end) of_lane[tile.row * width + tile.column * CHANNEL_LANES + i] = sums[i].moments(count);
    __syncthreads();
    Moments moments = {};
    int entries = threadIdx.x < slabs.groups ? slabs.along * of_group : 0;
    for (int at = threadIdx.y; at < entries; at += blockDim.y)
        moments = join(moments, of_lane[at / of_group * width + threadIdx.x * of_group + at % of_group]);
    moments = across_column(moments);
    if (!threadIdx.y && entries) partials[(i64(blockIdx.x) * gridDim.y + blockIdx.y) * slabs.groups + threadIdx.x] = moments;
}

template <Along ALONG> DEVICE void normalize(PARAMETERS(BY_REFERENCE)) {
    constexpr int CHANNEL_LANES = Tile<ALONG>::CHANNEL_LANES, PIXEL_LANES = Tile<ALONG>::PIXEL_LANES;
    Moments moments = {};
    int parts = threadIdx.x < slabs.groups ? gridDim.y : 0;
#pragma unroll 4
    for (int part = threadIdx.y; part < parts; part += blockDim.y)
        moments = join(moments, partials[(i64(blockIdx.x) * gridDim.y + part) * slabs.groups + threadIdx.x]);
    moments = across_column(moments);
    __shared__ Real means[BLOCK], inverse_deviations[BLOCK];
    if (!threadIdx.y) {
        means[threadIdx.x] = moments.mean;
        inverse_deviations[threadIdx.x] = 1 / sqrt(moments.squares / moments.count + Real(EPSILON));
    }
    __syncthreads();

    Tile<ALONG> tile(slabs);
    auto begin = [&](i64 channel) {
        Vector<Real, CHANNEL_LANES> mean, factor, shift;
#pragma unroll
        for (int i = 0; i < CHANNEL_LANES; i++) {
            int group = slabs.groups > 1 ? int(channel + i - tile.start) / int(slabs.members) : 0;
            i64 entry = channel + i;
            if (slabs.sharing > 1) peel(entry, slabs.sharing);
            mean.lane[i] = means[group];
            factor.lane[i] = widen(scale[entry]) * inverse_deviations[group];
            shift.lane[i] = widen(bias[entry]);
        }
        return [=](Real (&values)[CHANNEL_LANES * PIXEL_LANES]) {
#pragma unroll
            for (int i = 0; i < CHANNEL_LANES * PIXEL_LANES; i++) {
                int lane = i % CHANNEL_LANES;
                values[i] = (values[i] - mean.lane[lane]) * factor.lane[lane] + shift.lane[lane];
            }
        };
    };
    run_stages<ALONG, RESUMED + 1, MEASURED + 1, STAGE_COUNT - 1>(tile, begin, ARGUMENTS);
}

#define VARIANT(suffix, ALONG) \
    KERNEL(moments_##suffix, BLOCK, PARAMETERS(BY_VALUE)) { find_moments<ALONG>(ARGUMENTS); } \
    KERNEL(group_norm_##suffix, BLOCK, PARAMETERS(BY_VALUE)) { normalize<ALONG>(ARGUMENTS); }
VARIANT(scalar, NO_AXIS)
VARIANT(channels, CHANNELS)
VARIANT(pixels, PIXELS)
