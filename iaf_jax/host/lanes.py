"""Eight numbers in a vector register, for Numba kernels that treat eight queries alike."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from iaf_jax.host.compiling import intrinsic

WIDTH = 8


class Lanes(types.Type):
    """Floats have +, -, * and <, which gives lanes of booleans."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), WIDTH))


def repeated(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, width)(None))


def _row(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> Any:
    vector = context.get_value_type(Lanes(kind.dtype))
    return builder.gep(
        builder.bitcast(context.make_array(kind)(context, builder, array).data, vector.as_pointer()), [row]
    )


@intrinsic
def load(_: Any, array: Any, row: Any) -> tuple:
    """A row of a contiguous [n, WIDTH] array."""

    def generate(context: Any, builder: Any, _: Any, given: tuple) -> Any:
        return builder.load(_row(context, builder, array, *given), align=4)

    return Lanes(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, row: Any, lanes: Any) -> tuple:
    def generate(context: Any, builder: Any, _: Any, given: tuple) -> None:
        builder.store(given[2], _row(context, builder, array, *given[:2]), align=4)

    return types.void(array, types.intp, Lanes(array.dtype)), generate


@intrinsic
def repeat(_: Any, value: Any) -> tuple:
    return Lanes(value)(value), lambda _, builder, __, given: repeated(builder, given[0], WIDTH)


@intrinsic
def where(_: Any, condition: Any, chosen: Any, otherwise: Any) -> tuple:
    return chosen(condition, chosen, otherwise), lambda _, builder, __, given: builder.select(*given)


@intrinsic
def count(_: Any, condition: Any) -> tuple:
    """How many lanes are true."""

    def generate(_: Any, builder: Any, __: Any, given: tuple) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(given[0], ir.IntType(WIDTH))), cgutils.intp_t)

    return types.intp(condition), generate


def _define(operation: Callable[..., Any], write: Callable[..., Any]) -> None:
    @type_callable(operation)
    def result_of(_: Any) -> Callable[..., Lanes | None]:
        result = (lambda _: Lanes(types.boolean)) if operation is operator.lt else (lambda left: left)
        return lambda left, right: result(left) if isinstance(left, Lanes) and left == right else None

    lower_builtin(operation, Lanes, Lanes)(lambda _, builder, __, given: write(builder, *given))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.lt, lambda builder, left, right: builder.fcmp_ordered("<", left, right))
