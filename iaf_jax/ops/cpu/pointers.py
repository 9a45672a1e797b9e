"""What Numba needs to speak C. Addresses are plain integers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from iaf_jax.host.compiling import intrinsic

_WORD = ir.IntType(64)

malloc: Any = types.ExternalFunction("malloc", types.intp(types.intp))
free: Any = types.ExternalFunction("free", types.void(types.intp))


@intrinsic
def words(_: Any, address: Any) -> tuple:
    """A pointer to 64-bit integers."""
    return types.CPointer(types.int64)(types.intp), lambda _, ir_, __, given: ir_.inttoptr(given[0], _WORD.as_pointer())


@intrinsic
def pointer(_: Any, address: Any) -> tuple:
    return types.voidptr(types.intp), lambda _, builder, __, given: builder.inttoptr(given[0], cgutils.voidptr_t)


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> tuple:
    """Calls a C function of a tuple of integers, which returns one."""

    def generate(_: Any, builder: Any, __: Any, given: tuple) -> Any:
        function = builder.inttoptr(given[0], ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, given[1]))

    return types.intp(types.intp, types.UniTuple(types.intp, len(arguments))), generate


@intrinsic
def count_up(_: Any, address: Any, step: Any) -> tuple:
    """Adds to a word atomically, and returns what it held before."""

    def generate(_: Any, builder: Any, __: Any, given: tuple) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(given[0], _WORD.as_pointer()), given[1], "seq_cst")

    return types.intp(types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def arrays_at(_: Any, address: Any, layout: Any) -> tuple:
    """Row-major arrays, from each one's address and then its shape. Those with no axis come as scalars.

    `layout` lists their types and ranks, as in "float32:2 bool:1".
    """
    described = (each.split(":") for each in layout.literal_value.split())
    kinds = [types.Array(getattr(types, dtype), int(rank), "C") for dtype, rank in described]
    result = types.Tuple([kind if kind.ndim else kind.dtype for kind in kinds])

    def generate(context: Any, builder: Any, _: Any, given: tuple) -> Any:
        first, arrays = builder.inttoptr(given[0], _WORD.as_pointer()), []
        stream = (builder.load(builder.gep(first, [_WORD(at)])) for at in range(sum(1 + kind.ndim for kind in kinds)))
        for kind in kinds:
            array, size = (
                context.make_array(kind)(context, builder),
                _WORD(max(1, getattr(kind.dtype, "bitwidth", 8) // 8)),
            )
            data, shape = builder.inttoptr(next(stream), array.data.type), [next(stream) for _ in range(kind.ndim)]
            if not shape:
                arrays.append(context.unpack_value(builder, kind.dtype, data))
                continue
            strides = [size]
            for length in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], length))
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
            arrays.append(array._getvalue())
        return context.make_tuple(builder, result, arrays)

    return result(types.intp, layout), generate
