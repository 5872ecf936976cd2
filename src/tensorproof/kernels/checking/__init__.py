"""Looking into a computation: `tp.checked` for its values, and `tp.explain` for its kernels."""
