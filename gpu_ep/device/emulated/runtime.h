// What a compiled module and the scheduler in runtime.cpp share.

struct Triple { unsigned x, y, z; };

// What a lane shows to the rest of its warp.
struct Offer { unsigned words[6]; };

struct Context {
    Triple thread, block, block_size, grid_size;
    void (*sync_threads)();
    const Offer* (*share)(const Offer& own);  // waits for the warp, and returns the offers of its 32 lanes
    int lane;
};

// Runs one thread of a kernel, whose arguments lie one after another.
using Entry = void (*)(const Context*, const char* arguments);
