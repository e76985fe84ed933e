"""Cases of matrix products, attention and the recurrent operators."""

import numpy as np

from tests.differential.case import exclude

_ACTIVATIONS = ("Sigmoid", "Tanh", "Softsign", "HardSigmoid", "ScaledTanh", "LeakyRelu", "Elu", "Affine")


def _matrix_shapes(c):
    batch, (rows, inner, columns) = c.shape(0, 2), c.shape(3, 3)
    return (
        [*c.stretchable(batch), rows, inner] if c.chance(0.85) else [inner],
        [*c.stretchable(batch), inner, columns] if c.chance(0.85) else [inner],
    )


def matmul(c):
    dtype = c.dtype("MatMul")
    c.node("MatMul", *(c.values(shape, dtype) for shape in _matrix_shapes(c)))
    c.sums_products()


def matmul_integer(c):
    a, b = (c.values(shape, c.pick("uint8", "int8"), 127) for shape in _matrix_shapes(c))
    exclude(a.shape[-1] == 0, "ONNX Runtime leaves an empty sum uninitialised")
    per_column = b.shape[1:] if b.ndim == 2 and c.chance() else ()
    c.node(
        "MatMulInteger",
        a,
        b,
        c.maybe(c.values((), a.dtype, 127)),
        c.maybe(c.values(per_column, b.dtype, 127)),
    )


def gemm(c):
    dtype, (rows, inner, columns), flips = c.dtype("Gemm"), c.shape(3, 3), (c.flag(), c.flag())
    a, b = c.values([rows, inner], dtype), c.values([inner, columns], dtype)
    bias = c.maybe(c.values(c.stretchable([rows, columns]), dtype), 0.7 if c.opset >= 11 else 1)
    alpha = c.pick(None, 2.0, 2**-10 if dtype == np.float16 else None)
    a, b = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    c.node("Gemm", a, b, bias, transA=flips[0], transB=flips[1], alpha=alpha, beta=c.pick(None, 0.0, -3.0))
    c.sums_products()


def einsum(c):
    dtype, sizes = c.dtype("Einsum"), dict(zip("abcD", c.several(4, 1, 3), strict=True))
    terms = ["".join(c.rng.choice(list(sizes), c.between(1, 3))) for _ in range(c.between(1, 3))]
    batch = c.shape(1, 2, empty=0) if c.chance(0.3) else []
    dots, letters = "..." * bool(batch), c.rng.permutation(sorted(set("".join(terms))))
    result = c.pick("", f"->{dots}{''.join(letters[: c.between(0, len(letters))])}")
    operands = (c.values([*(c.pick(1, n) for n in batch), *map(sizes.get, term)], dtype) for term in terms)
    c.node("Einsum", *operands, equation=",".join(dots + term for term in terms) + result)
    c.sums_products()


def attention(c):
    batch, shared, group = c.several(3, 1, 2)
    queries, keys, width, value_width, past = c.several(5, 1, 4)
    shapes = [(shared * group, queries, width), (shared, keys, width), (shared, keys, value_width)]
    flat, past = c.chance(), c.pick(0, past)
    dtype = c.dtype("Attention", ("float16", "float32"))
    q, k, v = (c.values([batch, n, h * d] if flat else [batch, h, n, d], dtype) for h, n, d in shapes)
    cache = [c.values([batch, shared, past, d], dtype) if past else None for d in (width, value_width)]
    mask = c.values([*c.stretchable([batch, shared * group]), queries, past + keys], c.pick(bool, dtype))
    mask[..., 0] = 1
    heads = {"q_num_heads": shared * group, "kv_num_heads": shared} if flat else {}
    options = {"is_causal": c.flag(), "scale": c.maybe(0.5), "softcap": c.maybe(2.0, 0.3)}
    exclude(options["is_causal"] and past and queries == 1 < keys, "ONNX Runtime never masks a lone query")
    c.node("Attention", q, k, v, c.maybe(mask), *cache, outputs=3 if past else 1, **options, **heads)
    c.sums_products(slice(2, None, 3), 2**-11)  # the values and their past, times weights that are rounded


def recurrent(c):
    name, gates, functions = c.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction = c.pick(None, "reverse", "bidirectional")
    sides, (steps, batch, width, hidden) = 1 + (direction == "bidirectional"), c.several(4, 1, 3)
    w, r = (c.values([sides, gates * hidden, n]) / 2 for n in (width, hidden))
    operands = [c.values([steps, batch, width]), w, r, c.maybe(c.values([sides, 2 * gates * hidden]))]
    operands.append(c.maybe(np.array(c.several(batch, 0, steps), np.int32)))
    operands += [c.maybe(c.values([sides, batch, hidden])) for _ in range(2 if name == "LSTM" else 1)]
    operands += [c.maybe(c.values([sides, 3 * hidden]))] if name == "LSTM" else []
    activations = c.maybe([c.pick(*_ACTIVATIONS) for _ in range(sides * functions)], 0.4)
    numbers = [c.pick(0.25, 0.5) for _ in activations] if activations else None
    clip = c.maybe(c.pick(0.75, 1.0, 2.0), 0.4)
    if name == "LSTM" and clip:  # from zero, the cell state grows by less than 1 a step
        may_exceed = activations or operands[6] is not None or clip < steps
        exclude(may_exceed, "ONNX Runtime does not clip the cell state on its way to the last activation")
    c.node(
        name,
        *operands,
        outputs=c.between(1, c.schema(name).max_output),
        hidden_size=hidden,
        direction=direction,
        activations=activations,
        activation_alpha=numbers,
        activation_beta=numbers,
        clip=clip,
        linear_before_reset=c.flag(),
        input_forget=c.maybe(1, 0.2),
    )


FAMILIES = {"products": (matmul, matmul_integer, gemm, einsum, attention), "recurrent": (recurrent,)}
