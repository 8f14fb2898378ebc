"""FP8 GEMMs with a scale for each 1 x 128 activations and each 128 x 128 weights, as DeepSeek-V3 has them."""

from fabricsim_kernels.blockscaled.activations import add_norm, gather, norm, quantize, swiglu
from fabricsim_kernels.blockscaled.definition import Activations, Weights, quantize_weights, reference
from fabricsim_kernels.blockscaled.products import gemm, grouped_gemm

__all__ = [
    "Activations",
    "Weights",
    "add_norm",
    "gather",
    "gemm",
    "grouped_gemm",
    "norm",
    "quantize",
    "quantize_weights",
    "reference",
    "swiglu",
]
