"""The matmul kernels of vLLM and SGLang, and the files that configure them."""
