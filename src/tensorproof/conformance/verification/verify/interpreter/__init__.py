"""Triton kernels without a GPU. Only `session` and `errors` can be imported without Triton."""
