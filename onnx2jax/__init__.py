"""Run ONNX models in JAX."""
