"""Copies of a user's model, with new weights."""

import inspect
from typing import Any

import keras


def clone(layer: keras.Layer) -> keras.Layer:
    if isinstance(layer, keras.Sequential) and not layer.built:
        # `clone_model` needs to know the inputs.
        return keras.Sequential([clone(part) for part in layer.layers], name=layer.name)
    if isinstance(layer, keras.Sequential | keras.Function):
        return keras.models.clone_model(layer, clone_function=clone)
    if _config_lacks_arguments(layer):
        return _clone_attributes(layer)
    return type(layer).from_config(layer.get_config())


def _config_lacks_arguments(layer: keras.Layer) -> bool:
    """Keras records the arguments of a layer, but for a model it would silently take defaults."""
    kind = type(layer)
    if not isinstance(layer, keras.Model) or kind.get_config is not keras.Model.get_config:
        return False
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return any(p.name != "name" and p.kind is not p.VAR_KEYWORD for p in parameters)


def _clone_attributes(model: keras.Model) -> keras.Model:
    if model.built and type(model).build is not keras.Model.build:
        raise ValueError("What its `build` made cannot be told from what its arguments made.")
    kind: Any = type(model)
    copy = kind.__new__(kind)
    keras.Model.__init__(copy, name=model.name)
    copies: dict[int, Any] = {}

    def renew(value: Any) -> Any:
        if isinstance(value, keras.Layer) and id(value) not in copies:
            copies[id(value)] = clone(value)
        elif isinstance(value, keras.Variable) and id(value) not in copies:
            copies[id(value)] = keras.Variable(
                value.numpy(), dtype=value.dtype, trainable=value.trainable, name=value.name
            )
        return copies.get(id(value), value)

    for name in [name for name in vars(model) if name not in vars(copy)]:
        setattr(copy, name, keras.tree.map_structure(renew, getattr(model, name)))
    return copy
