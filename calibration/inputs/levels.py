"""Units for a model that takes whole numbers, such as uint8 pixels."""

from dataclasses import replace

import numpy as np

from calibration.data.dataset import Dataset
from calibration.data.units import Numbers
from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError

_ROUNDING = 0.02  # Of a level. Float32 loses about a hundredth of one of 16 bits.


def default_std(input_map: InputMap, dataset: Dataset, given: Numbers | None) -> Numbers | None:
    """Such a model gets an image's own levels back, which were read as [0, 1]."""
    if given is not None or input_map.levels is None or dataset.white is None:
        return given
    return 1 / min(dataset.white, input_map.levels[1] - input_map.levels[0])


def within_levels(
    preprocessing: Preprocessing, input_map: InputMap, dataset: Dataset
) -> Preprocessing:
    """With the bounds that the input's type sets. Data that the type cannot hold is refused."""
    if input_map.levels is None:
        return preprocessing
    (part,) = input_map.typed
    for chunk in dataset.chunks():
        batch = preprocessing.normalise(preprocessing.arrange(chunk))
        error = np.abs(batch - input_map.rounded(batch))
        if not error.max() <= _ROUNDING:
            raise GuardError(
                f"the model takes {part.datatype}, but would get values such as "
                f"{batch.flat[error.argmax()]:g} from this data; give the --mean and --std that "
                "make them whole numbers of that type, such as --mean 128/255 for pixels as INT8"
            )
    if part.dtype.itemsize > 2:
        return preprocessing
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
    least, greatest = (level * std + mean for level in input_map.levels)
    low, high = preprocessing.bounds or (-np.inf, np.inf)
    low = max(low, min(float(least.max()), dataset.low))
    high = min(high, max(float(greatest.min()), dataset.high))
    return replace(preprocessing, bounds=(low, high))
