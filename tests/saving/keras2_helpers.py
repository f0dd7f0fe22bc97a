"""Writes files in the layout of Keras 2, and computes what they mean in NumPy."""

import json
from itertools import pairwise

import h5py
import numpy as np

CLASSES = {
    "input": "InputLayer",
    "dense": "Dense",
    "activation": "Activation",
    "batch_normalization": "BatchNormalization",
    "dropout": "Dropout",
    "lambda": "Lambda",
    "concatenate": "Concatenate",
}


def make_layers(sizes, seed=0, block=("activation",)):
    """`(kind, arrays, config)` for dense layers, the hidden ones each followed by `block`."""
    random, layers = np.random.default_rng(seed), [("input", {}, {})]
    for number, (inputs, units) in enumerate(pairwise(sizes), 2):
        kernel, bias = random.normal(0, inputs**-0.5, (inputs, units)), random.normal(0, 0.1, units)
        hidden = number < len(sizes)
        own = "relu" if hidden and "activation" not in block else "linear"
        layers.append(("dense", {"kernel": kernel, "bias": bias}, {"activation": own}))
        for kind in block if hidden else ():
            arrays, config = {}, {"activation": "relu"} if kind == "activation" else {}
            if kind == "batch_normalization":
                roles = ("gamma", "beta", "moving_mean", "moving_variance")
                arrays = {role: random.uniform(0.1, 1, units) for role in roles}
            layers.append((kind, arrays, config))
    return layers


def write(path, layers, full_model=False):
    # Numbered from 9, so that the order by name is not the order of the layers.
    names = [f"{kind}_{number}" for number, (kind, _, _) in enumerate(layers, 8)]
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights") if full_model else file
        root.attrs["layer_names"] = np.array(names, "S")
        root.attrs["keras_version"] = "2.0.8"
        for name, (_, arrays, _) in zip(names, layers):
            group = root.create_group(name)
            group.attrs["weight_names"] = [np.bytes_(f"{name}/{role}:0") for role in arrays]
            for role, array in arrays.items():
                group[f"{name}/{role}:0"] = np.float32(array)
        if full_model:
            listed = [
                {"class_name": CLASSES[kind], "config": {"name": name, **config}}
                for name, (kind, _, config) in zip(names, layers)
            ]
            config = {"class_name": "Model", "config": {"layers": listed}}
            file.attrs["model_config"] = json.dumps(config)
    return path


def forward(layers, values):
    for kind, arrays, config in layers:
        if kind == "dense":
            values = values @ arrays["kernel"] + arrays.get("bias", 0)
        elif kind == "batch_normalization":
            deviation = np.sqrt(arrays["moving_variance"] + config.get("epsilon", 1e-3))
            values = (values - arrays["moving_mean"]) / deviation
            values = values * arrays.get("gamma", 1) + arrays.get("beta", 0)
        if config.get("activation") == "relu":
            values = np.maximum(values, 0)
    return values


def write_team(folder, sizes, seed=0):
    """`<i>_weights.h5` for each list of layer sizes; returns each one's layers."""
    team = [make_layers(own, seed + index) for index, own in enumerate(sizes)]
    for index, layers in enumerate(team):
        write(folder / f"{index}_weights.h5", layers)
    return team
