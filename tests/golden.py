"""Loads the synthetic weights of a golden file, which records what a paper's own code computed with them."""

import json
import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from iaf_jax.training.losses import loss_share

_KINDS = {"scale": "bn_scale", "offset": "bn_offset", "mean": "bn_mean", "variance": "bn_var"}


def file_name(path, rename):
    return rename("/".join([*path[:-1], _KINDS.get(path[-1], path[-1])]))


class Golden:
    def __init__(self, path, rename):
        """`rename` turns one of our `layer/kind` names into the file's."""
        self.arrays, self._rename = dict(np.load(path)), rename
        self.tensors = json.loads(str(self.arrays["tensors"]))

    def __getitem__(self, key):
        array = self.arrays[key]
        return array.astype(np.int32) if array.dtype.kind == "i" else array

    def _name(self, path):
        return file_name(path, self._rename)

    def weights(self):
        """By the file's names."""
        weights = {}
        for (name, shape, kind), gain, checksum in zip(self.tensors, self["gain"], self["checksum"], strict=True):
            rng = np.random.RandomState(zlib.crc32(name.encode()))
            if kind in ("bn_scale", "bn_var"):
                values = rng.uniform(*{"bn_scale": (0.8, 1.2), "bn_var": (0.5, 1.5)}[kind], shape)
            else:
                values = rng.standard_normal(shape) * (gain / np.sqrt(np.prod(shape[:-1])) if kind == "weight" else 0.1)
            weights[name] = values.astype(np.float32)
            np.testing.assert_allclose(weights[name].sum(dtype=float), checksum, atol=1e-5)
        return weights | {key.removeprefix("input/"): x for key, x in self.arrays.items() if "kernel_points" in key}

    def variables(self, network, features, geometry, dtype):
        weights = self.weights()
        shapes = flatten_dict(jax.eval_shape(partial(network.init, train=False), jax.random.key(0), features, geometry))
        ours = {path: weights.pop(self._name(path[1:])).reshape(x.shape).astype(dtype) for path, x in shapes.items()}
        assert not weights
        return unflatten_dict(ours)

    def assert_thinned(self, got, key, tolerance, rows=16):
        """Compares with an array of which the file keeps about `rows` rows."""
        got = np.asarray(got)[:, :: -(-got.shape[1] // rows)]
        np.testing.assert_allclose(got.reshape(self[key].shape), self[key], atol=tolerance, rtol=0, err_msg=key)

    def assert_training(self, network, variables, features, geometry, loss_tolerance, relative, absolute):
        """Checks the loss and the gradient norms, and returns the output."""
        labels = self["input/labels"].reshape(features.shape[:2])

        @partial(jax.value_and_grad, has_aux=True)
        def objective(params, variables, features, geometry):
            output, _ = network.apply(variables | {"params": params}, features, geometry, True, mutable="batch_stats")
            return loss_share(network, output, geometry, labels, jnp.ones(13)), output

        (loss, output), gradients = jax.jit(objective)(variables["params"], variables, features, geometry)
        np.testing.assert_allclose(loss, self["train/loss"], atol=loss_tolerance, rtol=0)
        norms = dict(zip((name for name, *_ in self.tensors), self["train/grad_norm"], strict=True))
        for path, gradient in flatten_dict(gradients).items():
            name = self._name(path)
            np.testing.assert_allclose(
                np.linalg.norm(gradient), norms[name], rtol=relative, atol=absolute, err_msg=name
            )
        return output
