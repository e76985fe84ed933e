"""The com.microsoft domain: the fused and quantized operators of ONNX Runtime."""
