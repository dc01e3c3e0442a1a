"""What a `Layer` means, as an f64 loop over tokens that shares nothing with the compiler.

It is for finite inputs. The tests of NaN and infinite logits state their own answers.
"""

import math

import ml_dtypes
import numpy as np

erf = np.vectorize(math.erf)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def activate(name, g, u):
    if name == "relu":
        return np.maximum(u, 0)
    if name == "swiglu":
        return g * sigmoid(g) * u
    if name == "geglu":
        return g * (1 + erf(g / math.sqrt(2))) / 2 * u
    if name == "clamped":
        g = np.minimum(g, 0.5)
        return g * sigmoid(1.702 * g) * (np.clip(u, -0.5, 0.5) + 1)
    s = np.abs(g) + 1
    first = np.sin(g) * np.arctan(u) + np.log(s) * np.cos(u) + s ** np.tanh(u) / s
    return first - np.expm1(-s) * np.sqrt(np.log1p(s)) * erf(u) + np.cbrt(s) * 2**-s


def best(keys, count):
    return np.argsort(-keys, kind="stable")[:count]


def choose(layer, keys):
    if layer.groups:
        groups = keys.reshape(layer.groups, -1).copy()
        ratings = np.sort(groups)[:, -2 if layer.group_score == "top2" else -1 :].sum(axis=1)
        groups[best(ratings, layer.groups)[layer.keep :]] = -np.inf
        keys = groups.ravel()
    return best(keys, layer.k)


def gate(layer, tensors, logits):
    ids = np.empty((len(logits), layer.k), int)
    weights = np.zeros(ids.shape)
    for t, z in enumerate(logits):
        scores = {
            "softmax": np.exp(z - np.logaddexp.reduce(z)),
            "sigmoid": sigmoid(z),
            "sqrt_softplus": np.sqrt(np.logaddexp(0, z)),
        }[layer.score]
        keys = scores + tensors.get("selection_bias", 0)
        ids[t] = tensors["given_ids"][t] if layer.given_ids else choose(layer, keys)
        live = ids[t] >= 0
        w = scores[ids[t, live]]
        if layer.renormalize == "sum":
            w = w / (w.sum() + (layer.epsilon or 0))
        elif layer.renormalize == "clamped_sum":
            w = w / max(w.sum(), layer.epsilon)
        elif layer.renormalize == "p_norm":
            w = w / (w**layer.p).sum() ** (1 / layer.p)
        if layer.expert_scale:
            w = w * tensors["expert_scale"][ids[t, live]]
        weights[t, live] = w * (layer.scale or 1)
    if layer.capacity:
        for expert in range(layer.experts):
            choices, tokens = np.nonzero(expert == ids.T)
            late = tokens[layer.capacity :], choices[layer.capacity :]
            ids[late], weights[late] = -1, 0
    return ids, weights


def linear(layer, tensors, name, expert, x):
    """`expert` is `...` for a dense matrix."""
    matrix = tensors[f"w_{name}"][expert]
    y = matrix @ x if layer.layout == "out_in" else x @ matrix
    return y + tensors[f"b_{name}"][expert] if f"b_{name}" in tensors else y


def feed_forward(layer, tensors, prefix, expert, x):
    def times(name, x):
        return linear(layer, tensors, prefix + name, expert, x)

    if layer.activation == "relu":
        g, u = None, times("up", x)
    elif layer.projections == "separate":
        g, u = times("gate", x), times("up", x)
    elif layer.projections == "concatenated":
        g, u = times("gate_up", x).reshape(2, -1)
    else:
        g, u = times("gate_up", x).reshape(-1, 2).T
    active = activate(layer.activation, g, u)
    y = times("down", active)
    if layer.adapter_rank and not prefix:
        y = y + times("adapter_out", times("adapter_in", active)) / 2
    return y


def block(layer, tensors, x):
    y = np.zeros_like(x)
    if layer.residual:
        y += x
        x = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6) * tensors["gain"]
    if layer.routing == "ids":
        ids, weights = tensors["ids"].astype(int), tensors["weights"]
    else:
        logits = tensors["logits"] if layer.routing == "logits" else x @ tensors["router"].T
        ids, weights = gate(layer, tensors, logits)

    for t, token in enumerate(x):
        for expert, weight in zip(ids[t], weights[t], strict=True):
            if expert >= 0:
                before, after = (weight, 1) if layer.weighs == "input" else (1, weight)
                y[t] += after * feed_forward(layer, tensors, "", expert, before * token)
        if layer.shared_width:
            shared = feed_forward(layer, tensors, "shared_", ..., token)
            if layer.shared_gate:
                shared *= sigmoid(linear(layer, tensors, "shared_logit", ..., token))
            y[t] += shared
    counts = np.bincount(ids[ids >= 0], minlength=layer.experts)
    return {"y": y, "ids": ids, "weights": weights, "counts": counts}


def evaluate(layer, tensors):
    """Gives y, and the last block's ids, weights and counts."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    results = block(layer, tensors, tensors["x"])
    for suffix in map(str, range(1, layer.stack)):
        own = {name.removesuffix(suffix): tensors[name] for name in tensors if name[-1] == suffix}
        results = block(layer, own, results["y"])
    return results


def assert_close(actual, expected):
    """Allows 1e-5 of the largest value in f32, and two of its last places in 16 bits."""
    assert actual.shape == np.shape(expected)
    if np.issubdtype(actual.dtype, np.integer):
        return np.testing.assert_array_equal(actual, expected)
    tolerance = max(1e-5, 2 * float(ml_dtypes.finfo(actual.dtype).eps))
    limit = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=limit, equal_nan=False)


def assert_matches(layer, tensors, *runs):
    """Each of `runs` holds the layer's results by name."""
    expected = evaluate(layer, tensors)
    for results in runs:
        assert set(results) == set(layer.results)
        for name, actual in results.items():
            assert_close(actual, expected[name])
