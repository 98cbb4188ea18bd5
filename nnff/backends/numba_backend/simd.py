"""SIMD vectors for Numba, so that a kernel treats many atoms as it would one.

Numba vectorizes long loops by itself, but not the short rows and running sums met
here. A `SimdVector` lives in registers and has +, -, * and /, also with scalars. LLVM
maps it to the vector instructions of the machine.

This is the only module that uses Numba's low-level extension API.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, overload, register_model

from nnff.backends.numba_backend.compilation import compile_subroutine

intrinsic: Any = numba.extending.intrinsic  # its type hints do not describe callers

_INT32 = ir.IntType(32)


class SimdVector(types.Type):
    def __init__(self, dtype: types.Float, width: int) -> None:
        self.dtype, self.width = dtype, width
        scalar_type = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.llvm_type = ir.VectorType(scalar_type, width)
        super().__init__(f"SimdVector({dtype}, {width})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _get_pointer(
    context: Any, builder: Any, value_types: Any, values: Any, vector_type: SimdVector
) -> Any:
    """Point at array[index], the first two `values`. Bounds are not checked."""
    array_type, index_types = value_types[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    index = [
        context.cast(builder, value, index_type, types.intp)
        for value, index_type in zip(
            cgutils.unpack_tuple(builder, values[1]), index_types, strict=True
        )
    ]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, vector_type.llvm_type.as_pointer())


def _shuffle_lanes(builder: Any, a: Any, b: Any, order: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INT32, len(order)), order)
    return builder.shuffle_vector(a, b, mask)


def create_vector_intrinsics(width: int) -> tuple[Any, Any]:
    """Return `load(array, index)` and `zeros_like(array)` for vectors of `width`."""

    def load(_: Any, array: Any, index: Any) -> Any:
        vector_type = SimdVector(array.dtype, width)

        def generate_code(
            context: Any, builder: Any, signature: Any, values: Any
        ) -> Any:
            pointer = _get_pointer(
                context, builder, signature.args, values, vector_type
            )
            return builder.load(pointer, align=4)

        return vector_type(array, index), generate_code

    def zeros_like(_: Any, array: Any) -> Any:
        vector_type = SimdVector(array.dtype, width)
        return vector_type(array), lambda *_: ir.Constant(vector_type.llvm_type, None)

    return intrinsic(load), intrinsic(zeros_like)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_pointer(context, builder, signature.args, values, vector)
        builder.store(values[2], pointer, align=4)

    return types.void(array, index, vector), generate_code


def _overload_operators(operators: tuple[Callable, ...], instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        vector_type = a if isinstance(a, SimdVector) else b

        def generate_code(
            context: Any, builder: Any, signature: Any, values: Any
        ) -> Any:
            def broadcast_operand(value: Any, value_type: Any) -> Any:
                if isinstance(value_type, SimdVector):
                    return value
                scalar = context.cast(builder, value, value_type, vector_type.dtype)
                zeros = ir.Constant(vector_type.llvm_type, None)
                vector = builder.insert_element(zeros, scalar, _INT32(0))
                return _shuffle_lanes(builder, vector, vector, [0] * vector_type.width)

            operands = map(broadcast_operand, values, signature.args)
            return getattr(builder, instruction)(*operands, flags=["contract"])

        return vector_type(a, b), generate_code

    def select_implementation(a: Any, b: Any) -> Any:
        def apply_operator(a: Any, b: Any) -> Any:
            return apply_instruction(a, b)

        return apply_operator if SimdVector in (type(a), type(b)) else None

    for python_operator in operators:
        overload(python_operator)(select_implementation)


_overload_operators((operator.add, operator.iadd), "fadd")
_overload_operators((operator.sub, operator.isub), "fsub")
_overload_operators((operator.mul,), "fmul")
_overload_operators((operator.truediv,), "fdiv")


def _call_llvm(
    name: str, context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    """Apply the LLVM intrinsic `name` to each lane."""
    vector_type = signature.return_type
    llvm_type = vector_type.llvm_type
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(llvm_type, [llvm_type] * len(values)),
        f"llvm.{name}.v{vector_type.width}f{vector_type.dtype.bitwidth}",
    )
    return builder.call(function, values)


sqrt = intrinsic(lambda _, a: (a(a), partial(_call_llvm, "sqrt")))
floor = intrinsic(lambda _, a: (a(a), partial(_call_llvm, "floor")))
minimum = intrinsic(lambda _, a, b: (a(a, b), partial(_call_llvm, "minnum")))


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector.llvm_type.element, [vector.llvm_type]),
            f"llvm.vector.reduce.fmax.v{vector.width}f{vector.dtype.bitwidth}",
        )
        return builder.call(function, values)

    return vector.dtype(vector), generate_code


@intrinsic
def _transpose_block(
    _: Any, source: Any, source_index: Any, target: Any, target_index: Any
) -> Any:
    """Copy the 8 × 8 block at `source_index` to `target_index`, transposed."""
    row_type = SimdVector(source.dtype, 8)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def get_row_pointers(arguments: slice) -> list[Any]:
            value_types, (array, index) = signature.args[arguments], values[arguments]
            first_row = builder.extract_value(index, 0)
            rows = [builder.add(first_row, first_row.type(k)) for k in range(8)]
            indices = [builder.insert_value(index, row, 0) for row in rows]
            return [
                _get_pointer(context, builder, value_types, (array, k), row_type)
                for k in indices
            ]

        rows = [builder.load(row, align=4) for row in get_row_pointers(slice(0, 2))]
        for bit in (1, 2, 4):  # swap this bit between the row and the column index
            low = [8 + j - bit if j & bit else j for j in range(8)]
            high = [8 + j if j & bit else j + bit for j in range(8)]
            rows = [
                _shuffle_lanes(
                    builder, rows[i & ~bit], rows[i | bit], high if i & bit else low
                )
                for i in range(8)
            ]
        for row, pointer in zip(rows, get_row_pointers(slice(2, 4)), strict=True):
            builder.store(row, pointer, align=4)

    return types.void(source, source_index, target, target_index), generate_code


@compile_subroutine
def copy_transposed(source: np.ndarray, target: np.ndarray) -> None:
    """Copy the transpose of `source` into `target`, as far as both extend."""
    row_count = min(source.shape[0], target.shape[1])
    column_count = min(source.shape[1], target.shape[0])
    if row_count < 8 or column_count < 8:
        for i in range(row_count):
            for j in range(column_count):
                target[j, i] = source[i, j]
        return
    for row in range(0, row_count, 8):
        for column in range(0, column_count, 8):
            # The last blocks overlap their predecessors.
            i, j = min(row, row_count - 8), min(column, column_count - 8)
            _transpose_block(source, (i, j), target, (j, i))
