// Runs a launch: one block at a time, whose threads are fibers that switch at barriers and shuffles.
// A fiber that finishes a thread goes straight on to the next, so a kernel without either never switches.

#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 << 10;

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

// ucontext only starts a fiber: swapcontext makes a system call, and is nine times slower than _longjmp.
struct Fiber { jmp_buf resume; };

struct Thread {
    Triple index;
    State state;
    Fiber* fiber;
    unsigned shuffles;
};

Context context;
Entry entry;
const char* arguments;
Thread threads[MAX_THREADS];
Offer offers[2][MAX_THREADS];  // used alternately, since a neighbour may not have read the last one yet
int thread_count, started, current;
Fiber scheduler, *idle[MAX_THREADS];
int idle_count;

__attribute__((noinline)) void jump(Fiber* from, Fiber* to) {
    if (!_setjmp(from->resume)) _longjmp(to->resume, 1);
}

void enter(int thread) {
    current = thread;
    context.thread = threads[thread].index;
    context.lane = thread % WARP;
}

void work() {
    Fiber self;
    for (;;) {
        while (started < thread_count) {
            Thread& thread = threads[started];
            thread.state = READY;
            thread.fiber = &self;
            thread.shuffles = 0;
            enter(started++);
            entry(&context, arguments);
            thread.state = DONE;
        }
        idle[idle_count++] = &self;
        jump(&self, &scheduler);
    }
}

// Runs threads that have not started, until one of them waits.
__attribute__((noinline)) void start_threads() {
    if (idle_count) return jump(&scheduler, idle[--idle_count]);
    static ucontext_t fresh;
    getcontext(&fresh);
    fresh.uc_stack.ss_sp = malloc(STACK_BYTES);
    fresh.uc_stack.ss_size = STACK_BYTES;
    makecontext(&fresh, work, 0);
    if (!_setjmp(scheduler.resume)) setcontext(&fresh);
}

void wait_in(State state) {
    threads[current].state = state;
    jump(threads[current].fiber, &scheduler);
}

void sync_threads() { wait_in(AT_BARRIER); }

const Offer* share(const Offer& own) {
    int self = current, turn = threads[self].shuffles++ % 2;
    offers[turn][self] = own;
    wait_in(AT_SHUFFLE);
    return &offers[turn][self - self % WARP];
}

// Resumes the threads in [first, end) that wait in `state`, and says whether there were any.
bool release(int first, int end, State state) {
    bool any = false;
    for (int i = first; i < end; i++) {
        if (threads[i].state != state) continue;
        any = true;
        enter(i);
        jump(&scheduler, threads[i].fiber);
    }
    return any;
}

void run_block() {
    for (started = 0; started < thread_count;) start_threads();
    do {
        for (int first = 0; first < thread_count; first += WARP)
            while (release(first, first + WARP < thread_count ? first + WARP : thread_count, AT_SHUFFLE)) {}
    } while (release(0, thread_count, AT_BARRIER));
}

}  // namespace

// `sizes` holds the grid's three sizes, then the block's.
extern "C" void launch(Entry kernel, const char* packed, const unsigned* sizes) {
    Triple grid = {sizes[0], sizes[1], sizes[2]}, block = {sizes[3], sizes[4], sizes[5]};
    context = {{}, {}, block, grid, sync_threads, share};
    entry = kernel;
    arguments = packed;
    thread_count = block.x * block.y * block.z;
    for (unsigned i = 0; i < unsigned(thread_count); i++)
        threads[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    for (unsigned z = 0; z < grid.z; z++)
        for (unsigned y = 0; y < grid.y; y++)
            for (unsigned x = 0; x < grid.x; x++) {
                context.block = {x, y, z};
                run_block();
            }
}
