"""The `triton` back end: programs printed as Triton kernels, for CUDA and ROCm."""
