"""A GPU's fast way through Llama-like layers: four matrix products a layer, and Triton kernels between them."""
