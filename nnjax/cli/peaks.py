"""The makers' figures for dense bfloat16 products, against which training's utilisation is shown."""

_TERAFLOPS = {
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA A100": 312,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6": 920,
}


def peak_flops(device_kind: str) -> float | None:
    """None for an unknown device, and for a slice of one."""
    known = (1e12 * peak for name, peak in _TERAFLOPS.items() if device_kind.startswith(name))
    return None if "MIG" in device_kind else next(known, None)
