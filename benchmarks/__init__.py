"""Benchmarks, run from the checkout after `pip install -e '.[bench]'`. Each takes `--help`.

python -m benchmarks                whole models beside ONNX Runtime
python -m benchmarks.sizes          a stream of inputs whose sizes never repeat
python -m benchmarks.operators      each convolution strategy on a table of shapes
python -m benchmarks.composition    vmap, grad and jit around a model, beside hand-written JAX
python -m benchmarks.pytorch        gradients and training time beside PyTorch
"""
