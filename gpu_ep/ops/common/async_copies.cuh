// Copies from global to shared memory that run while the thread goes on. On the emulated device they are done at once.

#ifdef EMULATED
constexpr bool COPIES_ASYNCHRONOUSLY = true;

template <int BYTES> DEVICE void start_copy(void* to, const void* from) { memcpy(to, from, BYTES); }

DEVICE void start_copy_or_clear(void* to, int skipped_bytes, const void* from, bool is_present) {
    static_cast<Sixteen*>(to)[skipped_bytes / 16] = is_present ? *static_cast<const Sixteen*>(from) : Sixteen{};
}

DEVICE void commit_group() {}

template <int PENDING> DEVICE void await_groups() {}

DEVICE void await_copies() {}
#else
constexpr bool COPIES_ASYNCHRONOUSLY = __CUDA_ARCH__ >= 800;

template <int BYTES> DEVICE void start_copy(void* to, const void* from) {
    u32 address = __cvta_generic_to_shared(to);
    if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(BYTES));
}

// 16 bytes; or zeros, for which nothing is read.
DEVICE void start_copy_or_clear(void* to, int skipped_bytes, const void* from, bool is_present) {
    u32 address = u32(__cvta_generic_to_shared(to)) + skipped_bytes;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(from), "r"(is_present ? 16 : 0) : "memory");
}

// The copies that a thread starts between two commits are a group.
DEVICE void commit_group() {
    if constexpr (COPIES_ASYNCHRONOUSLY) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> DEVICE void await_groups() {
    if constexpr (COPIES_ASYNCHRONOUSLY) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif
