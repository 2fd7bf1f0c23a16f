"""Matrix products that are known to be symmetric, so that half of their tiles suffice."""

from pallas_kernels.symmetric_matmul.api import symmetric_matmul

__all__ = ["symmetric_matmul"]
