"""Opening a model of XGBoost, LightGBM or scikit-learn, and checking that its data fits it."""

import logging
from dataclasses import replace

import numpy as np

from calibration.data.dataset import Dataset
from calibration.graph.importing import OnnxFile, read_proto
from calibration.graph.original import Library, Run
from calibration.sources.native.table import NativeModel
from guard.errors import GuardError, quote

log = logging.getLogger(__name__)

_ROWS_TO_JUDGE = 50


def native_file(model: NativeModel) -> OnnxFile:
    """The model's graph, with what only its library knows of each column."""
    file = read_proto(model.proto, None, {})
    lookups = tuple(
        replace(each, closed=place in model.closed, split=each.split or place in model.codes)
        for place, each in enumerate(file.encoder.lookups)
    )
    for warning in model.warnings:
        log.warning(warning)
    library = Library(model.library, model.predict, model.proto.graph.output[-1].name)
    encoder, original = replace(file.encoder, lookups=lookups), file.original
    return replace(file, encoder=encoder, original=replace(original, library=library))


def with_data_names(file: OnnxFile, dataset: Dataset) -> OnnxFile:
    """The model with the data's names, where LightGBM wrote their spaces as underscores."""
    input_map = file.encoder.input_map
    spelling = {name.replace(" ", "_"): name for name in dataset.columns or ()}
    if not input_map.columns or list(spelling) != list(input_map.columns):
        return file
    typed = tuple(replace(part, name=spelling[part.name]) for part in input_map.typed)
    input_map = replace(input_map, columns=tuple(spelling.values()), typed=typed)
    own = file.original

    def open_model() -> Run:
        run = own.open()
        return lambda feed: run({name: feed[spelt] for name, spelt in spelling.items()})

    encoder = replace(file.encoder, input_map=input_map)
    return replace(file, encoder=encoder, original=replace(own, open=open_model))


def check_codes(model: NativeModel, dataset: Dataset) -> None:
    """Stop if a column has a category's values, where the model knows only its codes.

    The check cannot tell 1, 2, 3 from 0, 1, 2. Only --reference-column shows that mistake.
    """
    if not model.codes or len(dataset) < _ROWS_TO_JUDGE:
        return
    rows = dataset.x[dataset.spread(min(len(dataset), 10_000))].reshape(-1, dataset.x.shape[-1])
    for place, tested in model.codes.items():
        values = np.unique(rows[:, place][~np.isnan(rows[:, place])])
        has_fractions = (values != np.floor(values)).any()
        if has_fractions or (tested and len(values) > 1 and tested.isdisjoint(values.tolist())):
            name = place if dataset.columns is None else dataset.columns[place]
            raise GuardError(
                f"the column {quote(name)} holds {quote(values.tolist())}, and the model stores no "
                f"categories for it, only codes such as {quote(sorted(tested))}; give the codes "
                "that it was trained on, as by .cat.codes"
            )
