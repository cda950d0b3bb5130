"""The OpenMP setting that PyTorch's CPU kernels need for correct results."""

import ctypes

import torch

# A lookup through PyTorch's extension finds the OpenMP runtime that PyTorch links, if there is one.
_omp_set_dynamic = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_dynamic", None)


def disable_dynamic_threads() -> None:
    """Make OpenMP give each parallel region of the calling thread its requested thread count.

    Importing an OpenMP build of OpenCV, such as conda-forge's, enables dynamic adjustment, as does
    OMP_DYNAMIC=true. The runtime then starts fewer threads when the load average is high. oneDNN
    partitions a convolution's weight gradient for the requested count, so it leaves the missing
    threads' part uninitialized, or deadlocks at a barrier.
    """
    if _omp_set_dynamic is not None:
        _omp_set_dynamic(0)
