"""Saves weights as the papers' own code would. They come by the golden files' names, and in those files' layouts."""

import re
from functools import partial
from itertools import product

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from iaf_jax.inputs.batches import Batcher, initial_variables
from iaf_jax.models import build_network
from tests.golden import file_name
from tests.test_backbones import golden_name
from tests.test_iaf_net import golden_name as iaf_net_name

NORM = {"bn_scale": "weight", "bn_offset": "bias", "bn_mean": "running_mean", "bn_var": "running_var"}
# Taps as (x, y, z) steps, in the order of MinkowskiEngine 0.4's HYBRID region.
PLANE = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1)]
HYBRID = [(x, y, 0) for x, y in PLANE] + [(x, y, z) for x, y in PLANE for z in (-1, 1)]


def renamer(kind):
    return iaf_net_name if kind == "iaf_net" else golden_name


def random_weights(options, channels, classes=13):
    network, rng, weights = build_network(options, classes), np.random.default_rng(0), {}
    shapes = jax.eval_shape(partial(initial_variables, network), Batcher(network, channels).template(), 0)
    for path, x in flatten_dict(shapes).items():
        name, values = file_name(path[1:], renamer(options.kind)), rng.normal(size=x.shape) / np.sqrt(x.shape[0])
        if re.search(r"/(conv\d?|shift|down|up)/weight", name) and options.kind in ("kpconv", "minkunet"):
            size = options.kind == "minkunet" and {"conv": options.stem_kernel, "conv1": 3, "conv2": 3}
            taps = (size.get(name.split("/")[-2], 2),) * 3 if size else (15,)
            values = values.reshape(*taps, -1, x.shape[1])
        if name.startswith("kernel_points"):
            values *= 0.66 * 2.5 * options.voxel / np.linalg.norm(values, axis=1, keepdims=True)
            values[0] = 0
        weights[name] = (np.abs(values) + 0.5 if name.endswith(("bn_var", "bn_scale")) else values).astype("f4")
    return weights


class State(dict):
    """Takes layers out of `weights`, so that any that no module has are left there."""

    def __init__(self, weights):
        self.weights = dict(weights)

    def move(self, name, key, change=lambda x: x):
        if name in self.weights:
            self[key] = change(self.weights.pop(name))

    def norm(self, layer, module):
        for kind, key in NORM.items():
            self.move(f"{layer}/{kind}", f"{module}.{key}")
        if f"{module}.running_var" in self:
            self[f"{module}.num_batches_tracked"] = np.array(7)

    def linear(self, layer, module, norm=None, axes=0):
        """With `axes`, a convolution of size 1 in that many dimensions."""
        self.move(f"{layer}/weight", f"{module}.weight", lambda x: x.T.reshape(x.T.shape + (1,) * axes))
        self.move(f"{layer}/bias", f"{module}.bias")
        self.norm(layer, norm)


def iaf_net(state, options):
    def attention(layer, module, axes):
        for ours, theirs in (("query", "theta"), ("key", "phi"), ("value", "g"), ("project", "W.0")):
            state.linear(f"{layer}/{ours}", f"{module}.{theirs}", f"{module}.W.1", axes)

    def sequential(layer, module, axes):
        state.linear(layer, f"{module}.0", f"{module}.1", axes)

    top = len(options.widths)
    for level, scale in product(range(1, top + 1), (1, 2)):
        for number in (0, 1):
            sequential(f"enc{level}/scale{scale}/edge{number + 1}", f"mlp_convs_layer{level}_scale{scale}.{number}", 2)
        pool = f"attpool_layer{level}_s{scale}"
        state.linear(f"enc{level}/scale{scale}/score", f"{pool}.mlp_convs", f"{pool}.mlp_bns", 2)
    sequential("global/mlp1", f"mlp_convs_layer{top}_groupAll.0", 1)
    sequential("global/mlp2", f"mlp_convs_layer{top}_groupAll.1", 1)
    state.linear(f"head{top}/hidden", "conv_decoder5", "bn_decoder5", 1)
    state.linear(f"head{top}/out", "conv_decoder5_2", axes=1)
    for level, step in list(enumerate(["fp2", "fp3", "fp4", "fp5"], 1))[: top - 1]:
        for number in (0, 1):
            state.linear(f"dec{level}/mlp{number + 1}", f"{step}.mlp_convs.{number}", f"{step}.mlp_bns.{number}", 1)
        sequential(f"dec{level}/mined", f"{step}.H_mlp", 1)
        sequential(f"dec{level}/out", f"{step}.out_mlp", 1)
        attention(f"dec{level}/attention", f"{step}.nonlocal_block", 1)
        state.linear(f"head{level}/hidden", f"{step}.conv5", f"{step}.bn5", 1)
        state.linear(f"head{level}/out", f"{step}.conv6", axes=1)
    attention("local", "local_cor", 2)
    attention("nonlocal", "nonlocal_cor", 1)
    state.linear("head/hidden", "conv5", "bn5", 1)
    state.linear("head/out", "conv6", axes=1)
    dead = [f"self_cor.mlp_%s.{n}" for n in range(3)] + [
        f"AFA_{a}.mlp_%s{b}.{n}" for a, b, n in product("12", "12", "01")
    ]
    for module in dead:
        state.update({f"{module % 'convs'}.weight": np.ones((64, 64, 1)), f"{module % 'convs'}.bias": np.ones(64)})
        state.update({f"{module % 'bns'}.{key}": np.ones(64) for key in NORM.values()})
    state.update({f"bng.{key}": np.ones(1024) for key in NORM.values()})


def point_transformer(state, options):
    for side, level in product(("enc", "dec"), range(1, len(options.widths) + 1)):
        name = f"{side}{level}"
        state.linear(f"{name}/down", f"{name}.0.linear", f"{name}.0.bn")
        for ours, number in (("join", 1), ("mean", 2), ("skip", 1), ("coarse", 2)):
            state.linear(f"{name}/{ours}", f"{name}.0.linear{number}.0", f"{name}.0.linear{number}.1")
        for number in range(1, 6):
            ours, block, inner = f"{name}/block{number}", f"{name}.{number}", f"{name}.{number}.transformer2.linear"
            state.linear(f"{ours}/in", f"{block}.linear1", f"{block}.bn1")
            for part in ("query", "key", "value"):
                state.linear(f"{ours}/{part}", f"{inner}_{part[0]}")
            state.linear(f"{ours}/position1", f"{inner}_p.0", f"{inner}_p.1")
            state.linear(f"{ours}/position2", f"{inner}_p.3")
            state.norm(f"{ours}/relation", f"{inner}_w.0")
            state.linear(f"{ours}/score1", f"{inner}_w.2", f"{inner}_w.3")
            state.linear(f"{ours}/score2", f"{inner}_w.5")
            state.norm(f"{ours}/attended", f"{block}.bn2")
            state.linear(f"{ours}/out", f"{block}.linear3", f"{block}.bn3")
    state.linear("head/hidden", "cls.0", "cls.1")
    state.linear("head/out", "cls.3")


def kpconv(state, options):
    def unary(layer, module):
        state.linear(layer, f"{module}.mlp", f"{module}.batch_norm.batch_norm")

    def convolution(layer, module):
        state.move(f"{layer}/weight", f"{module}.weights")
        state.move(f"kernel_points/{layer}", f"{module}.kernel_points")

    convolution("stem/conv", "encoder_blocks.0.KPConv")
    state.norm("stem/conv", "encoder_blocks.0.batch_norm.batch_norm")
    blocks = sorted(name.removesuffix("/in/weight") for name in state.weights if name.endswith("/in/weight"))
    for number, ours in enumerate(blocks, 1):
        block = f"encoder_blocks.{number}"
        unary(f"{ours}/in", f"{block}.unary1")
        convolution(f"{ours}/conv", f"{block}.KPConv")
        convolution(f"{ours}/shift", f"{block}.KPConv.offset_conv")
        state.move(f"{ours}/shift/bias", f"{block}.KPConv.offset_bias")
        state.norm(f"{ours}/conv", f"{block}.batch_norm_conv.batch_norm")
        unary(f"{ours}/out", f"{block}.unary2")
        unary(f"{ours}/shortcut", f"{block}.unary_shortcut")
    for level, number in zip(range(len(options.widths) - 1, 0, -1), (1, 3, 5, 7), strict=False):
        unary(f"dec{level}/unary", f"decoder_blocks.{number}")
    for ours, module in (("hidden", "head_mlp"), ("out", "head_softmax")):
        state.move(f"head/{ours}/bias", f"{module}.batch_norm.bias")
        unary(f"head/{ours}", module)


def minkunet(state, options, hybrid=False):
    def convolution(layer, module, norm, hybrid=False):
        def kernel(x):
            taps = np.add(HYBRID, 1) if hybrid else [tap[::-1] for tap in product(range(len(x)), repeat=3)]
            return np.stack([x[tuple(tap)] for tap in taps])

        state.move(f"{layer}/weight", f"{module}.kernel", lambda x: x if x.ndim == 2 else kernel(x))
        state.norm(layer, f"{norm}.bn")

    convolution("stem/conv", "conv0p1s1", "bn0")
    stages = "enc2 enc3 enc4 enc5 dec4 dec3 dec2 dec1".split()
    modules = "conv1p1s2 conv2p2s2 conv3p4s2 conv4p8s2 convtr4p16s2 convtr5p8s2 convtr6p4s2 convtr7p2s2".split()
    norms = "bn1 bn2 bn3 bn4 bntr4 bntr5 bntr6 bntr7".split()
    for stage, (name, module, norm) in enumerate(zip(stages, modules, norms, strict=True), 1):
        convolution(f"{name}/{'down' if stage < 5 else 'up'}", module, norm)
        for number in range(6):
            ours, block = f"{name}/block{number + 1}", f"block{stage}.{number}"
            convolution(f"{ours}/conv1", f"{block}.conv1", f"{block}.norm1", hybrid)
            convolution(f"{ours}/conv2", f"{block}.conv2", f"{block}.norm2", hybrid)
            convolution(f"{ours}/shortcut", f"{block}.downsample.0", f"{block}.downsample.1")
    convolution("head/out", "final", None)
    state.move("head/out/bias", "final.bias", lambda x: x[None])


def authors_state(weights, options, **how):
    state = State(weights)
    globals()[options.kind](state, options, **how)
    assert not state.weights
    return dict(state)


def save(state, path, prefix="", **metadata):
    save_file({prefix + key: np.array(x, order="C") for key, x in state.items()}, path, metadata)
    return path
