"""Models of two features, composed of an encoder, a core and a head, and their truth.

Rows lie in [1, 2), like the thresholds of `support.forests`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from guard.backends.onnx_runtime import import_onnxruntime
from support.forests import random_forest

F32, F64, I64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64
ML = "ai.onnx.ml"


class Builder:
    """`b.Add(x, 1.0)` writes a node and names its output. Anything but a name is a constant."""

    def __init__(self, opset=17, ml=3):
        self.nodes, self.stored, self.inputs, self._opsets = [], [], [], {"": opset, ML: ml}

    def __getattr__(self, op_type):
        def write(*inputs, outputs=1, **attributes):
            names = [f"{op_type}_{len(self.nodes)}_{n}" for n in range(outputs)]
            self.nodes.append(
                helper.make_node(op_type, map(self._name, inputs), names, **attributes)
            )
            return names[0] if outputs == 1 else names

        return write

    def input(self, name, kind=F32, shape=("N", 2)):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def model(self, **outputs):
        """The outputs' types are left to ONNX Runtime, and then declared."""
        nodes = [*self.nodes, *(helper.make_node("Identity", [v], [n]) for n, v in outputs.items())]
        ends = map(helper.make_empty_tensor_value_info, outputs)
        graph = helper.make_graph(nodes, "composed", self.inputs, list(ends), self.stored)
        opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        for output, found in zip(model.graph.output, session(model).get_outputs(), strict=True):
            kind = found.type.removeprefix("tensor(").removesuffix(")").upper()
            output.type.tensor_type.elem_type = getattr(TensorProto, kind)
        return model

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        kind = {"f": np.float32, "U": object}.get(array.dtype.kind, array.dtype)
        self.stored.append(numpy_helper.from_array(array.astype(kind), f"c{len(self.stored)}"))
        return self.stored[-1].name


def session(model):
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(model.SerializeToString(), options)


@dataclass(frozen=True)
class Part:
    write: Callable
    supported: bool = True
    options: dict = field(default_factory=dict)
    classes: tuple = (2, 3, 4)  # Of a head: the numbers of logits that it takes.
    decide: Callable | None = None  # From its outputs. By default, the first output is the label.


def _columns(b, first=F32):
    parts = [b.Cast(b.input(n, kind, ("N", 1)), to=F32) for n, kind in (("a", first), ("b", F32))]
    return b.Concat(*parts, axis=1)


def _masked(b):
    return b.Mul(b.input("x"), b.Cast(b.input("mask", I64), to=F32))


ENCODERS = {
    "plain": Part(lambda b: b.input("x")),
    "a batch of one": Part(lambda b: b.Reshape(b.input("x", shape=(1, 2)), [1, 2])),
    "float64": Part(lambda b: b.Cast(b.input("x", F64), to=F32)),
    "scaler": Part(lambda b: b.Scaler(b.input("x"), offset=[3.0], scale=[-1.0], domain=ML)),
    "imputer": Part(
        lambda b: b.Imputer(
            b.input("x"), imputed_value_floats=[1.5], replaced_value_float=np.nan, domain=ML
        )
    ),
    "columns": Part(_columns),
    "columns of two types": Part(lambda b: _columns(b, F64)),
    "a held mask": Part(_masked, options={"input": "x", "hold": {"mask": 1}}),
    "a mask that is not held": Part(_masked, supported=False, options={"input": "x"}),
}


def linear(b, x, classes, rng):
    angles = rng.uniform(0, 6) + 2 * np.pi * np.arange(classes) / max(classes, 2)
    weight = np.array([np.cos(angles), np.sin(angles)]) * rng.uniform(4, 8, classes)
    return b.Gemm(b.Sub(x, 1.5), weight, rng.normal(0, 0.3, classes))


def pooling(b, x, classes, rng, pool=None):
    pool = pool or str(rng.choice(["AveragePool", "MaxPool"]))
    hidden = b.Gemm(b.Sub(x, 1.5), rng.normal(0, 3, (2, 8)), rng.normal(0, 0.5, 8))
    padded = b.Pad(b.Reshape(hidden, [-1, 2, 4]), [0, 0, 1, 0, 0, int(rng.integers(2))])
    pooled = getattr(b, pool)(padded, kernel_shape=[2], pads=[int(rng.integers(2)), 1])
    features = b.Slice(b.Flatten(b.Relu(b.Add(pooled, 0.3))), [0], [8], [1])
    weight = rng.normal(0, 0.4, (8, classes))
    return b.Add(b.MatMul(features, weight - weight.mean(0)), linear(b, x, classes, rng))


def trees(b, x, classes, rng):
    node = random_forest(rng, 2, classes).graph.node[-1]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return b.TreeEnsembleRegressor(x, domain=ML, **attributes)


CORES = {"linear": linear, "pooling": pooling, "trees": trees}
WORDS = ["d", "b", "a", "c"]


def highest(outputs):
    return outputs[0].argmax(1)


def _top(b, scores):
    return b.ArgMax(scores, axis=1, keepdims=0)


def _confidence(b, z):
    return b.ReduceMax(b.Softmax(z), axes=[1], keepdims=0)


def _above(b, p, cut):
    return b.Cast(b.Greater(p, cut), to=I64)


def _packed(b, z, numbers):
    return b.Concat(b.Cast(b.ArgMax(z, axis=1), to=F32), numbers, axis=1)


def _abstaining(b, z, least=0.7):
    return b.Where(b.Greater(_confidence(b, z), least), _top(b, z), -1)


def _by_hand(b, z):
    powers = b.Exp(b.Sub(z, b.ReduceMax(z, axes=[1])))
    return b.Div(powers, b.ReduceSum(powers, [1]))


def _narrow_band(b, z):
    p = b.Sigmoid(z)
    inside = b.And(b.Greater(p, 0.7), b.Less(p, 0.7001))
    return {"label": b.Cast(b.Xor(b.Greater(p, 0.5), inside), to=I64), "p": p}


def _top_two_apart(b, z):
    top, _ = b.TopK(b.Softmax(z), [2], outputs=2)
    lead = b.Sub(b.Gather(top, 0, axis=1), b.Gather(top, 1, axis=1))
    return {"label": b.Where(b.Greater(lead, 0.3), _top(b, z), -1), "z": z}


def _sure(outputs):
    return np.where(outputs[0].max(1) > 0.7, outputs[0].argmax(1), -1)


ONE, MANY = (1,), (3, 4)
HEADS = {
    "logits": Part(lambda b, z: {"y": z}, decide=highest),
    "softmax": Part(lambda b, z: {"y": b.Softmax(z)}, decide=highest),
    "softmax twice": Part(lambda b, z: {"y": b.Softmax(b.Softmax(z))}, decide=highest),
    "softmax by hand": Part(lambda b, z: {"y": _by_hand(b, z)}, decide=highest),
    "percent": Part(lambda b, z: {"y": b.Mul(b.Softmax(z), 100.0)}, decide=highest),
    "tanh": Part(lambda b, z: {"y": b.Tanh(z)}, decide=highest),
    "bytes": Part(
        lambda b, z: {"y": b.QuantizeLinear(b.Softmax(z), 1 / 255, np.uint8(0))}, decide=highest
    ),
    "logits and probabilities": Part(lambda b, z: {"z": z, "p": b.Softmax(z)}, decide=highest),
    "only the class": Part(lambda b, z: {"label": _top(b, b.Sigmoid(z))}),
    "the lowest distance": Part(
        lambda b, z: {"label": b.ArgMin(b.Exp(b.Neg(z)), axis=1, keepdims=0)}
    ),
    "words": Part(lambda b, z: {"label": b.Gather(WORDS, _top(b, z)), "p": b.Softmax(z)}),
    "prices": Part(lambda b, z: {"label": b.Gather([9.5, 2.5, 4.0, 7.5], _top(b, z))}),
    "class and confidence": Part(lambda b, z: {"label": _top(b, z), "p": _confidence(b, z)}),
    "class and confidence in one": Part(
        lambda b, z: {"y": _packed(b, z, b.Unsqueeze(_confidence(b, z), [1]))},
        decide=lambda outputs: outputs[0][:, 0],
    ),
    "class and probabilities in one": Part(
        lambda b, z: {"y": _packed(b, z, b.Softmax(z))}, decide=lambda outputs: outputs[0][:, 0]
    ),
    "abstention": Part(lambda b, z: {"label": _abstaining(b, z), "p": b.Softmax(z)}),
    "abstention in floats": Part(lambda b, z: {"label": b.Cast(_abstaining(b, z), to=F32)}),
    "abstention in one-hot": Part(
        lambda b, z: {"y": b.Mul(b.Hardmax(z), b.Cast(b.Greater(b.Softmax(z), 0.7), to=F32))}
    ),
    "--min-confidence": Part(
        lambda b, z: {"p": b.Softmax(z), "label": _top(b, z)},
        options={"min_confidence": 0.7},
        decide=_sure,
    ),
    "--top-k": Part(
        lambda b, z: {"which": b.TopK(z, [2], outputs=2)[1]},
        options={"top_k": 2},
        classes=MANY,
        decide=lambda outputs: np.sort(outputs[0]),
    ),
    "sigmoid": Part(lambda b, z: {"p": b.Sigmoid(z)}, classes=ONE, decide=lambda o: o[0] > 0.5),
    "--cutoff": Part(
        lambda b, z: {"p": b.Sigmoid(z), "label": _above(b, z, 0.0)},
        options={"cutoff": 0.3},
        classes=ONE,
        decide=lambda outputs: outputs[0] > 0.3,
    ),
    "whole percent": Part(
        lambda b, z: {"p": b.Sigmoid(z), "percent": b.Cast(b.Mul(b.Sigmoid(z), 100.0), to=I64)},
        classes=ONE,
        decide=lambda outputs: outputs[0] > 0.5,
    ),
    "a cut in words": Part(
        lambda b, z: {"label": b.Gather(WORDS, _above(b, b.Sigmoid(z), 0.2)), "z": z}, classes=ONE
    ),
    "a cut on tanh": Part(lambda b, z: {"label": b.Less(b.Tanh(z), 0.4)}, classes=ONE),
    "bands": Part(
        lambda b, z: {"label": b.Add(_above(b, z, -1.0), _above(b, z, 0.5))}, classes=ONE
    ),
    "bands in prices": Part(
        lambda b, z: {"y": b.Where(b.Greater(z, 0.5), 9.5, b.Where(b.Greater(z, -1.0), 2.5, 0.0))},
        classes=ONE,
    ),
    "several labels": Part(
        lambda b, z: {"label": _above(b, b.Sigmoid(z), [0.3, 0.5, 0.8])}, classes=(3,)
    ),
    "weighted classes": Part(
        lambda b, z: {"label": _top(b, b.Mul(b.Softmax(z), [1, 1.02, 1])), "p": b.Softmax(z)},
        supported=False,
        classes=(3,),
    ),
    "merged classes": Part(
        lambda b, z: {"label": b.Gather([0, 0, 1, 2], _top(b, z)), "p": b.Softmax(z)},
        supported=False,
        classes=MANY,
    ),
    "a narrow band": Part(_narrow_band, supported=False, classes=ONE),
    "the top two apart": Part(_top_two_apart, supported=False, classes=MANY),
    "the top two": Part(
        lambda b, z: {"which": b.TopK(z, [2], outputs=2)[1]}, supported=False, classes=MANY
    ),
    "several sigmoids": Part(
        lambda b, z: {"p": b.Sigmoid(z)}, supported=False, decide=lambda o: o[0] > 0.5
    ),
    "a rounded rating": Part(lambda b, z: {"y": b.Round(z)}, supported=False, classes=ONE),
    "a rating out of three": Part(
        lambda b, z: {"y": b.Round(b.Mul(b.Sigmoid(z), 3.0))}, supported=False, classes=ONE
    ),
    "a wave": Part(
        lambda b, z: {"label": _above(b, b.Sin(z), 0.0), "p": b.Sigmoid(z)},
        supported=False,
        classes=ONE,
    ),
}


class Composed:
    """A model, and its own decisions through ONNX Runtime alone."""

    def __init__(self, encoder, core, head, rng):
        b = Builder()
        logits = core(b, encoder.write(b), int(rng.choice(head.classes)), rng)
        self.model = b.model(**head.write(b, logits))
        self.supported = encoder.supported and head.supported
        self.options = encoder.options | head.options
        self._session, self._decide = session(self.model), head.decide or (lambda found: found[0])

    def data(self, x):
        is_table = self._session.get_inputs()[0].name == "a"
        return pd.DataFrame(x, columns=["a", "b"]) if is_table else x

    def decide(self, x):
        """[rows, values]"""
        inputs = self._session.get_inputs()
        if inputs[0].shape[0] == 1 and len(x) > 1:
            return np.concatenate([self.decide(row[None]) for row in x])
        values = {"x": x, "a": x[:, :1], "b": x[:, 1:], "mask": np.ones_like(x)}
        kinds = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(int64)": "i8"}
        feed = {each.name: values[each.name].astype(kinds[each.type]) for each in inputs}
        return self._decide(self._session.run(None, feed)).reshape(len(x), -1)

    def brittle(self, x, eps):
        """The rows that some point of a grid over their box flips."""
        line = np.linspace(-eps, eps, 17)
        steps = np.stack(np.meshgrid(line, line), -1).reshape(-1, 2)
        there = self.decide((x[:, None] + steps).reshape(-1, 2)).reshape(len(x), len(steps), -1)
        return (there != self.decide(x)[:, None]).any((1, 2))
