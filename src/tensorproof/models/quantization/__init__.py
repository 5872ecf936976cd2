"""Writing a checkpoint again, quantized or in another dtype."""
