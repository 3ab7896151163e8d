"""Reads the counters of softgpu, a software CUDA device, when the process runs under it."""

# What a replayed run does.
REPLAY = {
    "h2d_copies": 1,
    "graph_launches": 1,
    "d2h_copies": 1,
    "host_syncs": 1,
    "kernel_launches": 0,
    "memsets": 0,
    "mallocs": 0,
    "host_allocs": 0,
    "modules_loaded": 0,
}


def counted_run(session, feeds):
    import softgpu

    softgpu.reset_stats()
    outputs = session.run(None, feeds)
    return outputs, softgpu.stats()


def mismatches(last_run, seen):
    """The fields of `last_run` that differ from the device's counts, with both values."""
    counted = {
        "uploads": seen["h2d_copies"],
        "downloads": seen["d2h_copies"],
        "device_copies": seen["d2d_copies"],
        "upload_bytes": seen["h2d_bytes"],
        "download_bytes": seen["d2h_bytes"],
        "launches": seen["kernels_executed"] + seen["library_calls"],
        "graph_launches": seen["graph_launches"],
    }
    return {
        name: (getattr(last_run, name), count) for name, count in counted.items() if getattr(last_run, name) != count
    }
