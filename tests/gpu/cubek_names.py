"""CubeK's 40 matmul and 18 convolution strategies, spelt out apart from our generated names."""

LOADERS = {
    "simple": ["cyclic", "strided", "tilewise", "async_cyclic", "async_strided", "tma"],
    "double": ["cyclic", "tilewise", "hybrid", "async_cyclic", "async_strided", "tma"],
    "specialized": ["cyclic", "strided", "tma"],
    "ordered": ["double"],
}
ACCELERATED = [
    f"matmul_{family}_{loader}_{instruction}"
    for family, loaders in LOADERS.items()
    for loader in loaders
    for instruction in ("cmma", "mma")
]
PLAIN = [
    "matmul_simple_unit",
    "matmul_double_unit",
    "matmul_simple_vecmat",
    "matmul_double_vecmat",
    "vecmat_plane_parallel",
    "vecmat_unit_perpendicular",
    "matmul_naive",
]
ALL = [*ACCELERATED, *PLAIN, "matmul_auto"]

CONV_LOADERS = {
    "simple_sync": ["cyclic", "strided", "tilewise"],
    "simple_async": ["cyclic", "strided", "tma"],
    "specialized": ["async_cyclic", "async_strided", "tma"],
}
CONVOLUTIONS = [
    f"{family}_{loader}_{instruction}"
    for family, loaders in CONV_LOADERS.items()
    for loader in loaders
    for instruction in ("cmma", "mma")
]
