"""What the kernels are built from: a matrix product in vector registers, and an exp that vectorises."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import register_jitable

from iaf_jax.host.compiling import intrinsic, native, unsigned
from iaf_jax.host.lanes import repeated

# A tile of the product fills twelve vector registers, which leaves AVX2 enough for the operands.
_TILE_ROWS = 6
LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16


@native
def share_of(rows: int, part: int, parts: int) -> range:
    return range(unsigned(rows * part // parts), unsigned(rows * (part + 1) // parts))


@native
def transpose(target: np.ndarray, source: np.ndarray) -> None:
    """Into the target's first columns."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[column, row] = source[row, column]


@native
def copy_rows(target: np.ndarray, source: np.ndarray, rows: np.ndarray) -> None:
    """Into the target's first rows and columns."""
    for slot in range(len(rows)):
        row = unsigned(rows[slot])
        for column in range(source.shape[1]):
            target[slot, column] = source[row, column]


@register_jitable(fastmath={"contract"}, forceinline=True)
def exp(x: np.float32) -> np.float32:
    """To float32's precision, for x under 88. It is 2ⁿ times a series in x - n ln 2."""
    f, rounder = np.float32, np.float32(1.5 * 2**23 + 127)  # Adding it leaves n's biased exponent in the last bits.
    shifted = f(x * f(1.4426950408889634) + rounder)
    n = shifted - rounder
    r = x - n * f(0.693359375) + n * f(2.12194440e-4)
    tail = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * tail)))
    return f(0) if x < f(-87) else series * np.int32(shifted.view(np.int32) << 23).view(np.float32)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> tuple:
    """`max` of two float32, which ignores NaN. LLVM would turn a comparison into a masked store, which is slow."""

    def generate(_: Any, builder: Any, __: Any, given: tuple) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.maxnum.f32"), given)

    return types.float32(types.float32, types.float32), generate


@intrinsic
def multiply(_: Any, c: Any, a: Any, b: Any, add: Any, targets: Any, sources: Any) -> tuple:
    """`c[targets] = a[sources] @ b`, or `+=`. Rows of `b` and `c` are contiguous, and no target repeats.

    `targets` and `sources` are both int64, or both None for all the rows. Blocks should fit the cache.
    Numba's own loops never keep a tile in registers, so this writes LLVM's.
    """

    def generate(context: Any, builder: Any, signature: Any, given: tuple) -> None:
        c, a, b, add, targets, sources = (
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, given, strict=True)
        )
        indexed = isinstance(signature.args[-1], types.Array)
        _Product(builder, c, a, b, add, targets if indexed else None, sources if indexed else None).write()

    return types.void(c, a, b, types.boolean, targets, sources), generate


class _Product:
    _WORD, _INT, _VECTOR = ir.IntType(64), ir.IntType(32), ir.VectorType(ir.FloatType(), LANES)

    def __init__(self, builder: Any, c: Any, a: Any, b: Any, add: Any, targets: Any, sources: Any) -> None:
        self.builder, self.c, self.a, self.b, self.add = builder, c, a, b, add
        self.targets, self.sources = targets, sources

    def write(self) -> None:
        builder, width = self.builder, self.builder.extract_value(self.b.shape, 1)
        spare = builder.urem(width, self._WORD(LANES))
        whole = builder.sub(width, spare)
        with cgutils.for_range_slice(builder, self._WORD(0), whole, self._WORD(LANES)) as (column, _):
            self._panel(column, None)
        with builder.if_then(builder.icmp_signed(">", spare, self._WORD(0))):
            lanes = ir.VectorType(self._WORD, LANES)(list(range(LANES)))
            self._panel(whole, builder.icmp_signed("<", lanes, repeated(builder, spare, LANES)))

    def _panel(self, column: Any, mask: Any) -> None:
        builder, zero = self.builder, self._WORD(0)
        count = builder.extract_value((self.c if self.targets is None else self.targets).shape, 0)
        last = builder.sub(count, self._WORD(1))
        sums = [cgutils.alloca_once(builder, self._VECTOR) for _ in range(_TILE_ROWS)]
        with cgutils.for_range_slice(builder, zero, count, self._WORD(_TILE_ROWS)) as (first, _):
            # A short tile repeats its last row. All are loaded before any is stored, so the repeats agree.
            rows = [builder.add(first, self._WORD(offset)) for offset in range(_TILE_ROWS)]
            rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
            outputs = [self._at(self.c, self._look_up(self.targets, row), column, self._VECTOR) for row in rows]
            sources = [self._look_up(self.sources, row) for row in rows]
            for total in sums:
                builder.store(self._VECTOR(None), total)
            with builder.if_then(self.add):
                for total, output in zip(sums, outputs, strict=True):
                    builder.store(self._load(output, mask), total)
            with cgutils.for_range(builder, builder.extract_value(self.b.shape, 0)) as step:
                right = self._load(self._at(self.b, step.index, column, self._VECTOR), mask)
                for total, source in zip(sums, sources, strict=True):
                    left = repeated(builder, builder.load(self._at(self.a, source, step.index, ir.FloatType())), LANES)
                    term = builder.fmul(left, right, flags=["contract"])
                    builder.store(builder.fadd(term, builder.load(total), flags=["contract"]), total)
            for total, output in zip(sums, outputs, strict=True):
                self._store(builder.load(total), output, mask)

    def _look_up(self, index: Any, row: Any) -> Any:
        return row if index is None else self.builder.load(self.builder.gep(index.data, [row]))

    def _at(self, array: Any, row: Any, column: Any, kind: Any) -> Any:
        builder, (down, across) = self.builder, cgutils.unpack_tuple(self.builder, array.strides)
        start = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [builder.mul(row, down)])
        return builder.bitcast(builder.gep(start, [builder.mul(column, across)]), kind.as_pointer())

    def _load(self, pointer: Any, mask: Any) -> Any:
        if mask is None:
            return self.builder.load(pointer, align=4)
        return self._masked("load", self._VECTOR, pointer, self._INT(4), mask, self._VECTOR(None))

    def _store(self, vector: Any, pointer: Any, mask: Any) -> None:
        if mask is None:
            self.builder.store(vector, pointer, align=4)
        else:
            self._masked("store", ir.VoidType(), vector, pointer, self._INT(4), mask)

    def _masked(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.masked.{name}.v{LANES}f32.p0")
        return self.builder.call(function, arguments)
