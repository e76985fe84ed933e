"""GroupQueryAttention's quantized caches, of 8-bit or 4-bit codes with a fixed scale."""

from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, UnsupportedError, Value, dtypes
from onnx2jax.core.dtypes import FLOAT32, INT8, UINT8, DType
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.quantization.packing import regroup_bits
from onnx2jax.ops.quantization.quantize import nearest_step


class Unquantized:
    """A cache that stores keys or values as they are. See Quantized for the methods."""

    def codes_of(self, x: Value) -> Value:
        return x

    numbers_of = unpacked = packed = codes_of


@dataclass(frozen=True)
class Quantized:
    """A cache that stores codes: as int8, or at 4 bits as pairs in a uint8, each 8 above its signed value.

    Inside the operator the codes are whole numbers in float32, one for each channel. So the cache is updated
    as a float one is, and for gradients the rounding counts as the identity.
    """

    scale: Value  # it broadcasts to [batch, heads, tokens, size]
    bits: int
    dtype: DType  # of the keys or values themselves

    @property
    def _offset(self) -> int:
        return 8 if self.bits == 4 else 0

    def codes_of(self, x: Value) -> Value:
        """Quantizes `x`. Ties fall as in ONNX Runtime, which multiplies by the scale's rounded reciprocal."""
        reciprocal = 1 / core.where(core.equal(self.scale, 0), 1, self.scale)
        steps, limit = core.convert(x, FLOAT32) * reciprocal, 2 ** (self.bits - 1)
        return nearest_step(core.clip(steps, -limit, limit - 1)) + self._offset

    def numbers_of(self, codes: Value) -> Value:
        """Dequantizes `codes`."""
        return core.convert((codes - self._offset) * self.scale, self.dtype)

    def unpacked(self, stored: Value) -> Value:
        """The codes in a past cache."""
        core.check_rank("the past cache", stored, 4)
        if stored.dtype.itemsize == 1 and dtypes.is_float(stored.dtype):
            raise UnsupportedError(f"a cache of {stored} is not supported. Export it as int8, or as floats")
        if stored.dtype != (dtype := UINT8 if self.bits == 4 else INT8):
            raise ShapeError(f"the past cache is {stored}, but {self.bits}-bit codes are stored as {dtype}")
        codes = regroup_bits(stored, 8, 4, 2 * stored.shape[3]) if self.bits == 4 else stored
        return core.convert(codes, FLOAT32)

    def packed(self, codes: Value) -> Value:
        """The present cache that holds `codes`."""
        if self.bits == 8:
            return core.with_gradient(core.convert(codes, INT8), codes)
        return regroup_bits(core.convert(codes, UINT8), 4, 8, core.ceil_div(codes.shape[3], 2))


def storage_of(name: str, new: Value, kind: str, scale: Value | None, bits: int) -> Quantized | Unquantized:
    """How the cache for the keys or values `new` is stored. `name` is "k" or "v"."""
    core.check_choice(f"{name}_quant_type", kind := kind.upper(), ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if kind == "NONE":
        return Unquantized()
    core.check_choice("kv_cache_bit_width", bits, (4, 8))
    if scale is None:
        raise InvalidModelError(f"{name}_quant_type is {kind}, which needs {name}_scale")
    scale = core.convert(scale, FLOAT32)
    if kind == "PER_TENSOR":
        return Quantized(scalar(f"{name}_scale", scale), bits, new.dtype)
    return Quantized(_per_channel(f"{name}_scale", scale, new.shape[1], new.shape[3]), bits, new.dtype)


def _per_channel(name: str, scale: Value, heads: Size, size: Size) -> Value:
    if core.differ(scale.size, heads * size):
        raise ShapeError(f"{name} is {scale}, but must have an element for each of {heads} × {size} channels")
    return core.reshape(scale, (1, heads, 1, size))
