"""Choosing the preprocessing and the threat model that fit some data to a model."""

import numpy as np

from calibration.checks import Alarm
from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset
from calibration.data.units import choose_preprocessing
from calibration.graph.importing import OnnxFile
from calibration.inputs.base_config import BaseConfig
from calibration.inputs.channels import declared_range, with_channels
from calibration.inputs.input_types import default_std, with_origin
from calibration.inputs.order_checks import split_order
from calibration.inputs.threat_model import with_threat_model
from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError
from guard.rows.schema import white_of

_FEWEST_BYTES = 16  # Shorter rows are taken for pixels only if they reach white.


def fit_preprocessing(
    file: OnnxFile, dataset: Dataset, settings: ProblemSettings, base: BaseConfig | None
) -> tuple[Preprocessing, list[Alarm | None], list[str]]:
    """The preprocessing that fits this data to this model, and any alarms and warnings."""
    if dataset.resize_crop is None and (settings.resize or settings.crop):
        raise GuardError("--resize and --crop are for a folder of images; leave them out")
    metadata = file.graph.model.metadata_props
    alarms = []
    if not states_normalisation(settings, base, dataset) and not file.encoder.input_map.levels:
        _check_bytes(dataset, file.encoder.row_shape, settings)
        alarms.append(declared_range(dataset, metadata))
    like = None if dataset.capture is None else dataset.capture.preprocessing
    own = None
    asked = settings
    if base is not None:
        like = base.manifest.preprocessing
        own = None if base.model_bundle is None else base.model_bundle.manifest.preprocessing
        settings = ProblemSettings.of(
            {name: getattr(settings, name) for name in ProblemSettings.declared()},
            base.units(dataset),
        )
    white = None if like is None else white_of(like)
    std = default_std(file.encoder.input_map, dataset, settings.std)
    preprocessing = choose_preprocessing(
        dataset, file.encoder.row_shape, settings.mean, std, settings.bounds, white
    )
    preprocessing = with_channels(preprocessing, dataset, metadata, settings.channels, own, like)
    if file.encoder.datatype == "FP64" and len(preprocessing.row_shape) == 1:
        preprocessing = with_origin(preprocessing, dataset)
    if not states_order(settings, base, dataset, file.encoder.input_map):
        alarms.append(split_order(dataset, preprocessing, file.encoder.lookups))
    preprocessing, of_columns, warnings = with_threat_model(
        preprocessing, dataset, file, asked, base
    )
    return preprocessing, [*alarms, *of_columns], warnings


def states_normalisation(
    settings: ProblemSettings, base: BaseConfig | None, dataset: Dataset
) -> bool:
    """Whether the user, a bundle or a capture has said how the model's input is made."""
    return any(each is not None for each in (settings.mean, settings.std, base, dataset.capture))


def states_order(
    settings: ProblemSettings, base: BaseConfig | None, dataset: Dataset, input_map: InputMap
) -> bool:
    """Whether the model, the user, a bundle or a capture has said how the columns are ordered."""
    return bool(input_map.columns or settings.columns or base or dataset.capture)


def _check_bytes(
    dataset: Dataset, row_shape: tuple[int | None, ...], settings: ProblemSettings
) -> None:
    """Refuse flat uint8 rows that are too dark for images, unless bounds say so."""
    is_flat = len(dataset.x.shape) == 2 and len(row_shape) == 1
    if dataset.x.dtype != np.uint8 or not is_flat or not isinstance(settings.bounds, str):
        return
    if 0 < dataset.high < (0.98 if dataset.x.shape[1] < _FEWEST_BYTES else 0.5):
        raise GuardError(
            f"the data is uint8, with rows of {dataset.x.shape[1]} values up to "
            f"{dataset.high * 255:.0f}, which may be pixels or plain numbers; give --bounds 0,1 "
            "to divide them by 255, or save them as int16 to take them as they are"
        )
