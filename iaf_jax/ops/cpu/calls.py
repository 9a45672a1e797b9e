"""Choosing between a function in plain JAX and its kernel, when a program is lowered."""

from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from iaf_jax.ops.cpu.bridge import register

_either = Primitive("plain_or_native")
_either.multiple_results = True


def launch(kernel: Callable[..., None], parts: int, results: Any, *operands: Any) -> Any:
    """Runs `kernel(part, parts, *operands, *results)` for each part, on several threads. Results start undefined.

    The number of parts must follow from the shapes alone, so that sums do not depend on the number of cores.
    """
    arrays = [jnp.asarray(x) for x in operands]
    layout = " ".join(f"{x.dtype}:{x.ndim}" for x in (*arrays, *jax.tree.leaves(results)))
    return jax.ffi.ffi_call(register(kernel, layout), results)(np.int32(max(parts, 1)), *arrays)


def parts_for(values: int) -> int:
    """Parts of about 50 µs each, which is worth waking a thread."""
    return -(-values // 2**16)


def add_up(few: jax.Array) -> jax.Array:
    """Over a short first axis, along which XLA's own reduction is slow."""
    return reduce(jax.lax.add, jnp.unstack(few))


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def on_cpu_use(native: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a function a twin for CPUs, which gets float32 and int32. Keyword arguments are static.

    The function itself runs on accelerators, in float64, in exported programs and under differentiation.
    """

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        @partial(jax.jit, static_argnums=0)
        @wraps(plain, updated=())
        def either(options: tuple, *operands: Any) -> Any:
            flat, tree = jax.tree.flatten(operands)

            def flattened(function: Callable[..., Any], *flat: Any) -> Any:
                return function(*jax.tree.unflatten(tree, flat), **dict(options))

            return _bind(partial(flattened, plain), partial(flattened, native), flat)

        return wraps(plain)(lambda *operands, **options: either(tuple(options.items()), *operands))

    return decorate


def _bind(plain: Callable[..., Any], native: Callable[..., Any], operands: Any) -> Any:
    program, shapes = jax.make_jaxpr(plain, return_shape=True)(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), _either.bind(*operands, plain=program, native=native))


def _run_plain(*operands: Any, plain: Any, native: Any) -> list:
    return jaxpr_as_fun(plain)(*operands)


def _run_native(*operands: Any, plain: Any, native: Any) -> list:
    kinds = {"b": bool, "i": np.int32, "u": np.int32}
    results = jax.tree.leaves(native(*(x.astype(kinds.get(x.dtype.kind, np.float32)) for x in operands)))
    return [x.astype(declared.dtype) for x, declared in zip(results, plain.out_avals, strict=True)]


def _lower_for_cpu(context: Any, *operands: Any, **functions: Any) -> Any:
    exported = context.module_context.lowering_parameters.for_export
    suited = all(x.dtype != np.float64 and x.size for x in context.avals_in)
    return mlir.lower_fun(_run_native if suited and not exported else _run_plain)(context, *operands, **functions)


def _batch(operands: Any, axes: Any, *, plain: Any, native: Any) -> tuple[list, list[int]]:
    def one_by_one(*operands: Any) -> Any:
        mapped = {at: jnp.moveaxis(x, axes[at], 0) for at, x in enumerate(operands) if axes[at] is not None}
        return jax.lax.map(lambda own: native(*(own.get(at, x) for at, x in enumerate(operands))), mapped)

    results = _bind(jax.vmap(jaxpr_as_fun(plain), tuple(axes)), one_by_one, operands)
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, **functions: Any) -> Any:
    return jax.jvp(partial(_run_plain, **functions), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_either.def_impl(_run_plain)
_either.def_abstract_eval(lambda *_, plain, native: plain.out_avals)
mlir.register_lowering(_either, mlir.lower_fun(_run_plain))
mlir.register_lowering(_either, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_either] = _batch
ad.primitive_jvps[_either] = _differentiate
