"""Writes `moe.gate` with any options, and says what they mean as an f64 loop over tokens.

Options are a dictionary by their names in the assembly: True for a flag, and for an operand a
`Tensor` when writing or an array when evaluating. The oracle shares nothing with the compiler.
"""

import math

import numpy as np
import oracle
from ir_builder import DTYPES, Function, Tensor
from layers import Layer

ELEMENTS = {np.dtype(dtype): name for name, dtype in (DTYPES | {"i8": np.int8}).items()}
SAMPLE_STREAM, DROP_STREAM = 1, 2


class Writer(Function):
    def take(self, name, array, dynamic=True):
        """An argument that fits `array`, and with `dynamic` any number of its rows."""
        shape = (None, *array.shape[1:]) if dynamic else array.shape
        return self.argument(name, shape, ELEMENTS[array.dtype])

    def gate_with(self, logits, k, options, returns=()):
        """Gives the results by name."""
        words = [f"moe.gate {logits} top_k {k}"]
        for name, value in options.items():
            if isinstance(value, Tensor):
                words.append(f"{name}({value} : {value.type})")
            elif isinstance(value, float):
                words.append(f"{name} {value:.17e}")
            elif value is not None and value is not False:
                words.append(name if value is True else f"{name} {value}")
        if returns:
            words.append(f"returns({', '.join(returns)})")
        op = self.emit(f"{' '.join(words)} : {logits.type}", 2 + len(returns))
        routes = (logits.shape[0], k)
        kinds = {"ids": (routes, "i32"), "weights": (routes, "f32")}
        kinds |= {"chosen_ids": (routes, "i32"), "counts": (logits.shape[1:], "i32")}
        return {
            name: Tensor(f"{op}#{number}", *kinds.get(name, ((), "f32")))
            for number, name in enumerate(["ids", "weights", *returns])
        }

    def mask(self, x, mask):
        return Tensor(
            self.emit(f"moe.mask {x} by {mask} : {x.type}, {mask.type}"), x.shape, x.dtype
        )

    def random(self, seed, like, options="", kind=""):
        op = f"moe.random {kind} {seed} like {like} {options} : {seed.type}, {like.type}"
        return Tensor(self.emit(op), like.shape, "f32")


def philox(key, counter):
    """The four words of Philox-4x32-10, for words held in uint64."""
    low = np.uint64(2**32 - 1)
    (k0, k1), (a, b, c, d) = map(np.uint64, key), map(np.uint64, counter)
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = second >> 32 ^ b ^ k0, second & low, first >> 32 ^ d ^ k1, first & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return a, b, c, d


def uniform(seed, shape, stream=0):
    key, offset = seed.astype(np.uint64)
    tokens, columns = np.indices(shape, np.uint64)
    place = tokens + offset
    bits = philox((key % 2**32, key >> 32), (place % 2**32, place >> 32, columns, stream))[0]
    return ((bits >> 9) + 0.5) / 2**23


def gumbel(seed, shape, stream=0):
    return -np.log(-np.log(uniform(seed, shape, stream)))


def sinkhorn(logits, max_passes=100):
    """Gives log v and the number of passes, by the formula with no stabiliser."""
    tokens, experts = logits.shape
    kernel, v = np.exp(logits), np.ones(experts)
    for passes in range(1, max_passes + 1):  # noqa: B007
        u = 1 / tokens / (kernel @ v + 1e-8)
        v, before = 1 / experts / (u @ kernel + 1e-8), v
        if np.abs(v - before).mean() <= 1e-4:
            break
    return np.log(v), passes


def capacity(tokens, experts, k, options):
    factor = options.get("capacity_factor")
    if factor is None:
        return options.get("capacity", tokens * k)
    if options.get("evaluation"):
        factor = options.get("eval_capacity_factor", factor)
    least = options.get("min_capacity", 0)
    return max(math.ceil(np.float32(tokens / experts) * np.float32(k * factor)), least)


def choose(logits, used, k, options):
    ids, training = np.full((len(logits), k), -1), not options.get("evaluation")
    if "given_ids" in options:
        ids[used] = options["given_ids"][used]
        return ids
    keys, noise = logits, np.zeros(logits.shape)
    if options.get("sinkhorn") and training and used.any():
        keys = logits + sinkhorn(logits[used], options.get("max_passes", 100))[0]
    if "sample" in options and training:
        noise = options.get("sample_noise")
        noise = gumbel(options["seed"], logits.shape, SAMPLE_STREAM) if noise is None else noise
    groups = options.get("groups", 1)
    for t in np.flatnonzero(used):
        allowed = Layer(k=options.get("keep", 1) * logits.shape[1] // groups)
        if groups > 1:
            allowed = Layer(k=allowed.k, groups=groups, keep=options["keep"])
        ranked = list(oracle.choose(allowed, keys[t]))
        clean = int(options.get("sample") == "later_choices")
        drawn = sorted(ranked[clean:], key=lambda e, t=t: (-keys[t, e] - noise[t, e], e))
        ids[t] = (ranked[:clean] + drawn)[:k]
    return ids


def drop(ids, scores, options):
    rule, keys = options.get("drop", "choice_then_position"), options.get("drop_keys")
    if rule == "random" and keys is None:
        if options.get("evaluation"):
            rule = "choice_then_position"
        else:
            keys = uniform(options["seed"], scores.shape, DROP_STREAM)
    order = {
        "choice_then_position": lambda t, j: (j, t),
        "position": lambda t, j: (t, j),
        "probability": lambda t, j: (-scores[t, ids[t, j]], t, j),
        "random": lambda t, j: (-keys[t, ids[t, j]], t, j),
    }[rule]
    kept, most = ids.copy(), capacity(*scores.shape, ids.shape[1], options)
    for expert in range(scores.shape[1]):
        for route in sorted(np.argwhere(ids == expert), key=lambda route: order(*route))[most:]:
            kept[tuple(route)] = -1
    return kept


def evaluate(logits, k, options):
    """Every result that the gate can give. Logits are finite, unless their token is masked."""
    tokens, experts = logits.shape
    used = options.get("mask", np.ones(tokens)) != 0
    logits = np.where(used[:, None], logits.astype(np.float64), 0)
    log_sums = np.logaddexp.reduce(logits, axis=1)
    p = np.exp(logits - log_sums[:, None])
    chosen = choose(logits, used, k, options)
    ids = drop(chosen, oracle.sigmoid(logits) if options.get("score") == "sigmoid" else p, options)

    names = {"score", "renormalize", "epsilon", "p", "scale"} & options.keys()
    weighing = Layer(k=k, given_ids=True, **{name: options[name] for name in names})
    given = {"given_ids": ids if options.get("after_drop") else chosen}
    weights = np.where(ids >= 0, oracle.gate(weighing, given, logits)[1], 0)

    def count(routes):
        return np.bincount(routes[routes >= 0], minlength=experts)

    n = max(used.sum(), 1)
    mean = p[used].sum(axis=0) / n
    return {
        "ids": ids,
        "weights": weights,
        "chosen_ids": chosen,
        "counts": count(chosen),
        "first_choice_loss": experts * mean @ count(chosen[:, 0]) / n,
        "all_choices_loss": experts * mean @ count(chosen) / (k * n),
        "z_loss": (log_sums[used] ** 2).sum() / n,
    }


def slope(function, point, direction, step=1e-6):
    """A central difference, in f64."""
    ahead, behind = (function(np.float64(point) + sign * step * direction) for sign in (1, -1))
    return (ahead - behind) / (2 * step)
