// What a compiled module and the scheduler in runtime.cpp share.

struct Triple { unsigned x, y, z; };

struct Context {
    Triple thread, block, block_size, grid_size;
    void (*sync_threads)();
    unsigned (*shuffle_xor)(unsigned value, int lane_mask);
};

// Runs one thread of a kernel, whose arguments lie one after another.
using Entry = void (*)(const Context*, const char* arguments);
