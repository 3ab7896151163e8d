"""Vision blocks as exporters spell them, for the rows and the fuzzer. Each takes a Graph and the names of values."""


def deformable_attention(g, value, locations, weights, levels, points, heads, spelling="stacked", **sampling):
    """`value` is [batch, pixels, heads, channels], `locations` [batch, queries, heads, points of all levels, 2].

    `weights` lacks their last axis. `levels` has each one's height and width. The result is [batch, queries, width].
    """

    def size(x, axis):
        return g.Slice(g.Shape(x), [axis], [axis + 1])

    def reshape(x, *sizes):
        return g.Reshape(x, g.Concat(*[n if isinstance(n, str) else [n] for n in sizes], axis=0), allowzero=1)

    def split(x, sizes, axis):
        return g.Split(x, list(sizes), axis=axis, outputs=len(sizes)) if len(sizes) > 1 else [x]

    batch, queries, channels = size(value, 0), size(locations, 1), size(value, 3)
    merged, width, areas = g.Mul(batch, heads), g.Mul(channels, heads), [h * w for h, w in levels]
    weights = reshape(g.Transpose(weights, perm=[0, 2, 1, 3]), merged, 1, queries, sum(points))
    locations = g.Transpose(locations, perm=[0, 2, 1, 3, 4])
    if spelling == "stacked":  # Deformable DETR: each level is cut out, and then merged with the heads
        parts = zip(split(value, areas, 1), areas)
        images = [g.Transpose(reshape(x, batch, area, width), perm=[0, 2, 1]) for x, area in parts]
        grids = [reshape(x, merged, queries, count, 2) for x, count in zip(split(locations, points, 3), points)]
    else:  # D-FINE: the other way round
        images = split(reshape(g.Transpose(value, perm=[0, 2, 3, 1]), merged, channels, sum(areas)), areas, 2)
        grids = split(reshape(locations, merged, queries, sum(points), 2), points, 2)
    samples = [
        g.GridSample(reshape(x, merged, channels, *sides), grid, **sampling)
        for x, sides, grid in zip(images, levels, grids)
    ]
    if spelling == "stacked":
        stack = g.Concat(*[g.Unsqueeze(x, [-2]) for x in samples], axis=-2)
        joined = reshape(stack, merged, channels, queries, sum(points))
    else:
        joined = g.Concat(*samples, axis=-1)
    y = g.ReduceSum(g.Mul(joined, weights), [-1], keepdims=0)
    return g.Transpose(reshape(y, batch, width, queries), perm=[0, 2, 1])


def excitation(g, x, w1, b1, w2, b2, spelling, hidden, gate):
    """The gate of an image x. The weights are arrays, [outputs, inputs]; `hidden` and `gate` are activations."""
    if spelling in ("GlobalAveragePool", "ReduceMean"):
        axes = ([[2, 3]], {}) if g.opset >= 18 else ([], {"axes": [2, 3]})
        means = g.GlobalAveragePool(x) if spelling == "GlobalAveragePool" else g.ReduceMean(x, *axes[0], **axes[1])
        return gate(g.Conv(hidden(g.Conv(means, w1[..., None, None], b1)), w2[..., None, None], b2))

    def layer(rows, w, b):
        return g.Gemm(rows, w, b, transB=1) if spelling == "Gemm" else g.Add(b, g.MatMul(rows, w.T))

    means = g.Flatten(g.GlobalAveragePool(x))
    return g.Unsqueeze(gate(layer(hidden(layer(means, w1, b1)), w2, b2)), [2, 3])
