"""Each ONNX operator as a function over core values, in a folder per subject and a file per family.

The registry imports a file, which registers its operators, once a model needs one that it does not know.
"""
