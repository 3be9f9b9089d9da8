"""The steps of a scikit-learn pipeline before its classifier.

The usual steps that act on each column by itself are written here, in float64 and in the library's
own order of operations. skl2onnx has most of them only in float32, where a row beside a threshold
may fall on its other side. It converts all other steps.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    RobustScaler,
    StandardScaler,
    TargetEncoder,
)

from calibration.graph.analysis import ML, Graph, names
from calibration.sources.native.table import OPSETS, Column, TableWriter, columns_of
from guard.backends.onnx_runtime import open_session
from guard.bundle.columns import UNKNOWN_TEXT
from guard.errors import GuardError, needs_extra, one_line
from guard.tensors import Array

_MOST_TABLE_VALUES = 1 << 25  # Of what an encoder gives for all the categories of one column.


@dataclass(frozen=True)
class Features:
    """The columns that one step of a pipeline hands to the next."""

    columns: list[Column]
    is_sparse: bool = False  # The library holds them as a sparse matrix.


def transformed(writer: TableWriter, step: Any, given: Features) -> Features:
    """The features that a fitted step makes of the `given` ones."""
    if step in (None, "passthrough") or (type(step) is FunctionTransformer and step.func is None):
        return given
    if isinstance(step, Pipeline):
        for _, each in step.steps:
            given = transformed(writer, each, given)
        return given
    if isinstance(step, SelectorMixin):
        return replace(given, columns=[given.columns[n] for n in step.get_support(indices=True)])
    if type(step) is ColumnTransformer:
        return _side_by_side(writer, step, given)
    if type(step) in (OneHotEncoder, OrdinalEncoder, TargetEncoder):
        return Features(
            _encoded(writer, step, given.columns), getattr(step, "sparse_output", False)
        )
    if type(step) is SimpleImputer:
        return replace(given, columns=_imputed(writer, step, given.columns))
    x, width = writer.numbers(given.columns), len(given.columns)
    if type(step) in _SCALERS:
        for operator, operand in _SCALERS[type(step)](step):
            x = x if operand is None else writer.op(operator, x, writer.constant(operand))
        return replace(given, columns=columns_of(x, width))
    (result,) = converted(writer, step, x, width)
    with warnings.catch_warnings(action="ignore"):
        shown = step.transform(np.ones((1, width)))
    columns = columns_of(writer.op("Cast", result, to=writer.kind), shown.shape[1])
    return Features(columns, sparse.issparse(shown))


_SCALERS: dict[type, Callable[[Any], list[tuple[str, Any]]]] = {
    StandardScaler: lambda s: [("Sub", s.mean_ if s.with_mean else None), ("Div", s.scale_)],
    RobustScaler: lambda s: [("Sub", s.center_), ("Div", s.scale_)],
    MaxAbsScaler: lambda s: [("Div", s.scale_), *_clipping(s, (-1, 1))],
    MinMaxScaler: lambda s: [("Mul", s.scale_), ("Add", s.min_), *_clipping(s, s.feature_range)],
}


def _clipping(scaler: Any, limits: tuple[float, float]) -> list[tuple[str, Any]]:
    return [("Max", limits[0]), ("Min", limits[1])] if getattr(scaler, "clip", False) else []


def _side_by_side(writer: TableWriter, step: Any, given: Features) -> Features:
    """Write a ColumnTransformer, whose parts' features lie side by side."""
    count = len(given.columns)
    places = pd.Series(range(count), getattr(step, "feature_names_in_", range(count)))
    columns: list[Column] = []
    for name, part, chosen in step.transformers_:
        made = step.output_indices_[name]
        if made.start == made.stop:
            continue
        keys = [chosen.start, chosen.stop] if isinstance(chosen, slice) else np.ravel(chosen)
        is_by_name = any(isinstance(key, str) for key in keys)
        own = np.ravel(places.loc[chosen] if is_by_name else places.iloc[chosen])
        found = transformed(writer, part, Features([given.columns[n] for n in own])).columns
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            weighted = writer.op("Mul", writer.numbers(found), writer.constant(weight))
            found = columns_of(weighted, len(found))
        columns += found
    return Features(columns, step.sparse_output_)


def _imputed(writer: TableWriter, step: Any, columns: list[Column]) -> list[Column]:
    """Mark the columns that a SimpleImputer fills, and append its indicators.

    The filling itself is written by the next step, which tells whether a column holds strings.
    """
    if any(each.imputed for each in columns):
        columns = columns_of(writer.numbers(columns), len(columns))
    marker = np.nan if pd.isna(step.missing_values) else step.missing_values
    # A column that training never saw a value of is dropped.
    kept = [
        replace(column, imputed=(marker, fill))
        for column, fill in zip(columns, step.statistics_, strict=True)
        if not pd.isna(fill)
    ]
    for place in step.indicator_.features_ if step.add_indicator else ():
        if isinstance(marker, str) or isinstance(step.statistics_[place], str):
            raise GuardError(
                "the pipeline's SimpleImputer has add_indicator on a column of text; fit it "
                "without, and let the encoder take missing values as a category"
            )
        x = writer.numbers([columns[place]])
        test = ["IsNaN", x] if np.isnan(marker) else ["Equal", x, writer.constant(marker)]
        kept.append(Column(writer.op("Cast", writer.op(*test), to=writer.kind)))
    return kept


def _encoded(writer: TableWriter, step: Any, columns: list[Column]) -> list[Column]:
    """Write an encoder as a table for each column, of what it makes of each category."""
    with warnings.catch_warnings(action="ignore"):
        ends = np.cumsum(_widths(step))
        found: list[Column] = []
        for place, (column, end) in enumerate(zip(columns, ends, strict=True)):
            known = step.categories_[place]
            levels, own = known[~pd.isna(known)].tolist(), slice(len(found), end)
            if own.start == own.stop:
                continue
            if len(levels) * (end - own.start) > _MOST_TABLE_VALUES:
                raise GuardError(
                    f"the pipeline encodes {len(levels):,} categories of one column as "
                    f"{end - own.start:,} features, over the limit of {_MOST_TABLE_VALUES:,} for "
                    "their product; give the encoder max_categories"
                )
            is_text = any(isinstance(each, str) for each in levels)
            unknown = UNKNOWN_TEXT if is_text else 2 * max(map(abs, levels), default=0) + 1
            missing = known[-1] if pd.isna(known[-1]) else np.nan
            table = [_encodings(step, place, levels)[:, own]]
            for value in (missing, unknown):
                try:
                    table.append(_encodings(step, place, [value])[:, own])
                except ValueError:  # The library has no answer, so such a row is never judged.
                    table.append(np.zeros_like(table[0][:1]))
                    writer.notes.closed.add(replace(column, imputed=None))
            is_closed = replace(column, imputed=None) in writer.notes.closed
            takes_missing = pd.isna(known[-1]) or not is_closed
            code = writer.look_up(
                column, levels, len(levels) if takes_missing else None, len(levels) + 1
            )
            code = writer.op(
                "Reshape", writer.op("Cast", code, to=ir.DataType.INT64), np.array([-1])
            )
            values = writer.op("Gather", writer.constant(np.concatenate(table)), code)
            found += columns_of(values, end - own.start)
    return found


def _widths(step: Any) -> list[int]:
    """How many features an encoder makes of each column."""
    if isinstance(step, OneHotEncoder):
        return list(step._n_features_outs)
    return [len(step.get_feature_names_out()) // step.n_features_in_] * step.n_features_in_


def _encodings(step: Any, place: int, values: list[Any]) -> Array:
    """The encoder's features for these values of one column, with the others at a category."""
    cells = {n: np.repeat(known[:1], len(values)) for n, known in enumerate(step.categories_)}
    cells[place] = np.array(values, object if step.categories_[place].dtype.kind in "OU" else float)
    frame = pd.DataFrame({n: pd.Series(each, dtype=each.dtype) for n, each in cells.items()})
    result = step.transform(frame.set_axis(getattr(step, "feature_names_in_", list(cells)), axis=1))
    return np.asarray(result.toarray() if sparse.issparse(result) else result, float)


def converted(writer: TableWriter, step: Any, x: str, width: int) -> list[str]:
    """Inline skl2onnx's graph for a step on `x`, and return the names of its outputs.

    The graph is in float64 where that runs, and otherwise in float32.
    """
    with needs_extra("boosters"):
        from skl2onnx import to_onnx

    # scikit-learn's trees round their features to float32 themselves.
    has_trees = type(step).__module__.startswith(("sklearn.ensemble", "sklearn.tree"))
    for dtype in [np.float64, np.float32][has_trees:]:
        try:
            with warnings.catch_warnings(action="ignore"):
                sample = np.zeros((1, width), dtype)
                proto = to_onnx(step, sample, target_opset=OPSETS | {ML: 3})
            open_session(proto.SerializeToString(), threads=1)
        except Exception as error:  # Its converters raise whatever they meet.
            failure = error
        else:
            cast = writer.op("Cast", x, to=ir.DataType.from_numpy(np.dtype(dtype)))
            return _inlined(writer, proto, cast)
    raise GuardError(
        f"skl2onnx cannot convert the model's {type(step).__name__} ({one_line(failure)[:160]}); "
        "apply that step to the data and give the rest of the pipeline, or export the model to "
        "ONNX yourself and give --reference-column"
    ) from failure


def _inlined(writer: TableWriter, proto: onnx.ModelProto, x: str) -> list[str]:
    graph = Graph.of(proto)
    ours = {"": "", graph.inputs[0]: x}
    for name, stored in graph.model.graph.initializers.items():
        ours[name] = writer.weight(stored.const_value or "")
    for node in graph.ancestors(graph.outputs):
        inputs = [ours[name] for name in names(node.inputs)]
        # A ZipMap only names the columns of its input.
        results = inputs if node.op_type == "ZipMap" else writer.like(node, inputs)
        ours |= dict(zip(names(node.outputs), results, strict=True)) | {"": ""}
    return [ours[name] for name in graph.outputs]
