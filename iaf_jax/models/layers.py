"""Layers that the networks share. All work on [batch, rows, ...]."""

import zlib
from collections.abc import Callable
from functools import reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from iaf_jax.models.contract import example_uniform
from iaf_jax.models.norm import BatchNorm, Mode
from iaf_jax.ops import Indices, gather
from iaf_jax.ops.products import product

# PyTorch's default, with which the papers' learning rates were chosen.
weight_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def project(x: Float[Array, "*rows a"], weight: Float[Array, "a b"], mode: Mode) -> Float[Array, "*rows b"]:
    rows = x.reshape(-1, x.shape[-1])
    if len(weight) <= 3 and not mode.train:  # Written out, a product this thin fuses with its neighbours.
        flat = reduce(jnp.add, (rows[:, at, None] * weight[None, at] for at in range(len(weight))))
    else:
        flat = product("na,ab->nb", rows.astype(mode.dtype), weight)
    return flat.reshape(*x.shape[:-1], -1)


def flat_index(index: Int[Array, "batch *slots"], rows: int) -> Int[Array, "batch *slots"]:
    """Turns indices into each cloud's `rows` into indices into the whole batch's."""
    return index + rows * jax.lax.broadcasted_iota(index.dtype, index.shape, 0)


def flatten(x: Shaped[Array, "batch n *rest"]) -> Shaped[Array, "rows *rest"]:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def take(x: Shaped[Array, "batch n *rest"], index: Int[Array, "batch *slots"]) -> Shaped[Array, "batch ..."]:
    """Each cloud's own rows."""
    return gather(flatten(x), flat_index(index, x.shape[1]))


def neighbor_rows(neighbors: Indices, rows: int) -> Indices:
    """`flat_index` for neighbour lists into a level of `rows` rows."""
    return Indices(flat_index(neighbors.index, rows), neighbors.valid)


def masked_max(x: Float[Array, "n k c"], valid: Bool[Array, "n k"]) -> Float[Array, "n c"]:
    """The largest of the valid slots, or zero if there is none."""
    return jnp.where(valid.any(axis=1, keepdims=True), slot_max(jnp.where(valid[..., None], x, -jnp.inf)), 0)


@jax.custom_vjp
def slot_max(x: Float[Array, "n k c"]) -> Float[Array, "n c"]:
    """`x.max(axis=1)`, with the gradient sent by index.

    JAX's own finds the winner again by testing x == max. XLA may compute x twice with different rounding, and
    the gradient is then lost without a sign.
    """
    return x.max(axis=1)


def _max_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    return x.max(axis=1), (x.argmax(axis=1), jnp.arange(x.shape[1]))


def _max_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array]:
    winners, slots = saved
    return (jnp.where(winners[:, None] == slots[None, :, None], cotangent[:, None], 0),)


slot_max.defvjp(_max_forward, _max_backward)


class Linear(nn.Module):
    width: int
    mode: Mode
    bias: bool = True
    initializer: Callable[..., Array] = weight_init
    bias_initializer: Callable[..., Array] = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: Float[Array, "*rows a"]) -> Float[Array, "*rows width"]:
        weight, bias = self.parameters(x.shape[-1])
        y = project(x, weight, self.mode)
        return y if bias is None else y + jnp.broadcast_to(bias, y.shape)

    @nn.nowrap
    def parameters(self, inputs: int) -> tuple[Float[Array, "a width"], Float[Array, " width"] | None]:
        weight = self.param("weight", self.initializer, (inputs, self.width), jnp.float32)
        return weight, self.param("bias", self.bias_initializer, (self.width,), jnp.float32) if self.bias else None


class Unit(nn.Module):
    """Linear, BatchNorm, leaky ReLU."""

    width: int
    mode: Mode
    slope: float = 0.0
    bias: bool = False
    initial_scale: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "*rows a"], valid: Bool[Array, "*rows"]) -> Float[Array, "*rows width"]:
        linear, norm = Linear(self.width, self.mode, self.bias), BatchNorm(self.mode, self.slope, self.initial_scale)
        nn.share_scope(self, linear)
        nn.share_scope(self, norm)
        return norm(linear(x), valid)


class Head(nn.Module):
    """A classifier with one hidden layer."""

    classes: int
    mode: Mode
    width: int = 32
    dropout: float = 0.0

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch n c"], valid: Bool[Array, "batch n"], keys: UInt32[Array, "batch 2"]
    ) -> Float[Array, "batch n classes"]:
        x = Unit(self.width, self.mode, bias=True, name="hidden")(x, valid)
        if self.mode.train and self.dropout:
            kept = example_uniform(keys, purpose_of(self), x.shape[1:]) >= self.dropout
            x = jnp.where(kept, x / (1 - self.dropout), 0)
        return Linear(self.classes, self.mode, name="out")(x)


def purpose_of(module: nn.Module) -> int:
    """A number that sets one module's random draws apart from another's."""
    return zlib.crc32("/".join(module.path).encode())
