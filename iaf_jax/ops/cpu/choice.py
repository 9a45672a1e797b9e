"""Choosing between a function in plain JAX and its kernel, when a program is lowered."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from numba.core.errors import NumbaError

log = logging.getLogger(__name__)

SWITCH = "IAF_JAX_KERNELS"

_either = Primitive("plain_or_native")
_either.multiple_results = True


class _Verdict:
    """Whether kernels work in this process. It is reached when the first one is wanted."""

    def __init__(self) -> None:
        self._sound: bool | None = None
        self._lock = threading.Lock()

    def allows(self, module: str) -> bool:
        """The switch is 0 for no kernels, or lists modules to leave out, as in -search,-ranking."""
        switch = os.environ.get(SWITCH, "").split(",")
        if switch == ["0"] or f"-{module}" in switch:
            return False
        with self._lock:
            if self._sound is None:
                self._sound = True
                with ThreadPoolExecutor(1) as pool:  # Outside whatever this thread is tracing.
                    if error := pool.submit(lambda: import_module(f"{__package__}.selftest").check()).exception():
                        self.reject(error)
        return self._sound

    def reject(self, error: BaseException) -> None:
        self._sound = False
        cause = str(error).partition("\n")[0] or repr(error)
        log.warning("The CPU kernels are off (%s). Plain XLA gives the same results more slowly.", cause)


_verdict = _Verdict()


def on_cpu_use(kernel: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a function a twin for CPUs, named as "module.function" of this package.

    The twin gets float32 and int32, and keyword arguments are static. The function itself runs on accelerators, in
    float64, in exported programs and under differentiation.
    """
    module, name = kernel.split(".")

    def native(*operands: Any, **options: Any) -> Any:
        return getattr(import_module(f"{__package__}.{module}"), name)(*operands, **options)

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        @partial(jax.jit, static_argnums=0)
        @wraps(plain, updated=())
        def either(options: tuple, *operands: Any) -> Any:
            flat, tree = jax.tree.flatten(operands)

            def flattened(function: Callable[..., Any], *flat: Any) -> Any:
                return function(*jax.tree.unflatten(tree, flat), **dict(options))

            return _bind(partial(flattened, plain), partial(flattened, native), module, flat)

        return wraps(plain)(lambda *operands, **options: either(tuple(options.items()), *operands))

    return decorate


def _bind(plain: Callable[..., Any], native: Callable[..., Any], module: str, operands: Any) -> Any:
    program, shapes = jax.make_jaxpr(plain, return_shape=True)(*operands)
    results = _either.bind(*operands, plain=program, native=native, module=module)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run_plain(*operands: Any, plain: Any, **_: Any) -> list:
    return jaxpr_as_fun(plain)(*operands)


def _run_native(*operands: Any, plain: Any, native: Any, **_: Any) -> list:
    kinds = {"b": bool, "i": np.int32, "u": np.int32}
    results = jax.tree.leaves(native(*(x.astype(kinds.get(x.dtype.kind, np.float32)) for x in operands)))
    return [x.astype(declared.dtype) for x, declared in zip(results, plain.out_avals, strict=True)]


def _lower_for_cpu(context: Any, *operands: Any, **functions: Any) -> Any:
    exported = context.module_context.lowering_parameters.for_export
    suited = all(x.dtype != np.float64 and x.size for x in context.avals_in)
    if suited and not exported and _verdict.allows(functions["module"]):
        try:
            return mlir.lower_fun(_run_native)(context, *operands, **functions)
        except (ImportError, NumbaError) as error:
            _verdict.reject(error)
    return mlir.lower_fun(_run_plain)(context, *operands, **functions)


def _batch(operands: Any, axes: Any, *, plain: Any, native: Any, module: str) -> tuple[list, list[int]]:
    def one_by_one(*operands: Any) -> Any:
        mapped = {at: jnp.moveaxis(x, axes[at], 0) for at, x in enumerate(operands) if axes[at] is not None}
        return jax.lax.map(lambda own: native(*(own.get(at, x) for at, x in enumerate(operands))), mapped)

    results = _bind(jax.vmap(jaxpr_as_fun(plain), tuple(axes)), one_by_one, module, operands)
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, **functions: Any) -> Any:
    return jax.jvp(partial(_run_plain, **functions), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


_either.def_impl(_run_plain)
_either.def_abstract_eval(lambda *_, plain, **__: plain.out_avals)
mlir.register_lowering(_either, mlir.lower_fun(_run_plain))
mlir.register_lowering(_either, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_either] = _batch
ad.primitive_jvps[_either] = _differentiate
