"""Finds the function that writes the code of each kind of kernel."""

from collections.abc import Callable, Mapping
from typing import Any

from onnx2jax.core.kernels import ops
from onnx2jax.lowering.kernels import attention, coded, copies, depthwise, product, recurrence, rows, winograd
from onnx2jax.lowering.kernels.plans import Plan

_WRITERS: Mapping[type[ops.Kernel], Callable[[Any, Plan], None]] = {
    ops.Product: product.write_product,
    ops.Winograd: winograd.write_winograd,
    ops.Depthwise: depthwise.write_depthwise,
    ops.Rows: rows.write_rows,
    ops.ColumnSums: rows.write_column_sums,
    ops.Copy: copies.write_copy,
    ops.CodedProduct: coded.write_coded_product,
    ops.Recurrence: recurrence.write_recurrence,
    ops.Attend: attention.write_attention,
}


def planned(kernel: ops.Kernel, operands: int, name: str) -> Plan:
    plan = Plan(kernel, operands, name)
    _WRITERS[type(kernel)](kernel, plan)
    return plan
