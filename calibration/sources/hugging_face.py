"""An image classifier of transformers, from the Hub or from a folder that `save_pretrained` wrote.

Files are fetched first, and transformers then reads only that folder. Given a name, it could load a
pickle, or ask a service on the Hub to convert one.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibration.data.reading import as_name
from calibration.memory import stop_if_out_of_memory
from calibration.sources.image_processor import ImageProcessor
from guard.bundle.resize_crop import INTERPOLATIONS
from guard.errors import GuardError, needs_extra, one_line, quote

if TYPE_CHECKING:
    from torch import nn

INPUT, OUTPUT = "pixel_values", "logits"

_PREFIX = "hf:"
_NAME = re.compile(r"hf:(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>\S+))?")
_CONFIG = "config.json"
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_SAFE_WEIGHTS, _PICKLED_WEIGHTS = "model*.safetensors*", "pytorch_model*.bin*"
_OWN_CLASSES = ("AutoConfig", "AutoModelForImageClassification", "AutoImageProcessor")


@dataclass(frozen=True)
class Pretrained:
    """A model of transformers, with the preprocessing and the classes that its files state."""

    name: str  # With its commit, where it came from the Hub.
    module: "nn.Module"
    processor: ImageProcessor
    class_names: tuple[str, ...] | None
    is_multi_label: bool


def is_pretrained(model: str) -> bool:
    """Whether MODEL names a model of transformers. `hf:function` is a factory in a module hf."""
    if os.path.lexists(model):
        return Path(model, _CONFIG).is_file()
    return model.startswith(_PREFIX) and not re.fullmatch(r"hf:\w[\w.]*", model)


def open_pretrained(model: str, trusted: bool) -> Pretrained:
    """Load an image classifier in float32, however its weights were saved.

    Any other kind of model is refused from its configuration, before its weights are fetched. Code
    of its own, and weights that are only a pickle, need `trusted`.
    """
    with needs_extra("hf"):
        import torch
        import transformers

    files = _Folder(model) if os.path.lexists(model) else _Repository(model)
    folder = files.fetch(_CONFIG, *_PROCESSOR_CONFIGS)
    config = _settings(folder / _CONFIG, model)
    has_code = _check_code(model, folder, config, trusted)
    _check_is_classifier(model, config, has_code)
    if not any((folder / name).is_file() for name in _PROCESSOR_CONFIGS):
        raise GuardError(
            f"{model} has no {_PROCESSOR_CONFIGS[0]}, so its preprocessing is unknown; save its "
            "image processor there too, with processor.save_pretrained"
        )
    is_safe = _fetch_weights(model, files, trusted)
    if has_code:
        files.fetch("*.py")

    options = {"local_files_only": True, "trust_remote_code": has_code}
    with _loading(model):
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, backend="pil", **options
        )
        read = ImageProcessor.of(processor, model)
        module, loaded = transformers.AutoModelForImageClassification.from_pretrained(
            folder,
            use_safetensors=is_safe,
            dtype=torch.float32,
            attn_implementation="eager",  # Its file could name a kernel to download and run.
            output_loading_info=True,
            **options,
        )
    if missing := sorted(loaded["missing_keys"]):
        raise GuardError(
            f"{model} has no weights for {quote(missing[0])}, which transformers would fill in at "
            "random; give a model that was trained to classify images"
        )
    is_multi_label = module.config.problem_type == "multi_label_classification"
    names = _class_names(module.config.id2label)
    return Pretrained(files.name, module, read, names, is_multi_label)


class _Folder:
    """A local folder that `save_pretrained` wrote, which has nothing to fetch."""

    def __init__(self, model: str) -> None:
        self._path = Path(model)
        self.name = as_name(self._path.absolute().name)

    def fetch(self, *patterns: str) -> Path:
        return self._path


class _Repository:
    """A model on the Hub. All of its files come from the commit that the first ones did.

    Downloads go through the Hub's own client, so its cache, its login and `HF_HUB_OFFLINE` apply.
    """

    def __init__(self, model: str) -> None:
        if (found := _NAME.fullmatch(model)) is None:
            raise GuardError(
                f"{quote(model)} does not name a model; give hf:ORG/NAME, such as "
                "hf:microsoft/resnet-50, with @REVISION after it for a branch, a tag or a commit"
            )
        self._model, self._id, self._revision = model, found["name"], found["revision"]

    @property
    def name(self) -> str:
        return f"{_PREFIX}{self._id}@{self._revision}"

    def fetch(self, *patterns: str) -> Path:
        """Download the files that match, and return their folder in the Hub's cache.

        The cache serves alone where the Hub cannot be reached.
        """
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(
                self._id, revision=self._revision, allow_patterns=list(patterns)
            )
        except Exception as error:  # The Hub's own, and those of whichever HTTP client it uses.
            remedy = (
                "check the name, and for a private or gated model run `hf auth login`; without a "
                "network, give a folder that save_pretrained wrote"
            )
            if isinstance(error, errors.RevisionNotFoundError):
                remedy = "give a branch, a tag or a commit that it has after @, or none"
            raise GuardError(
                f"cannot fetch {self._model} ({one_line(error)[:200]}); {remedy}"
            ) from error
        self._revision = Path(folder).name
        return Path(folder)


def _settings(path: Path, model: str) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it is no object")
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else one_line(error)[:200]
        raise GuardError(
            f"cannot read the {path.name} of {model} ({cause}); give a model of transformers, as "
            "save_pretrained writes it"
        ) from error
    return settings


def _check_code(model: str, folder: Path, config: Mapping[str, Any], trusted: bool) -> bool:
    """Return whether the model has code of its own, and stop if that is not `trusted`.

    Such code cannot be skipped, since transformers' class of the same name might decide otherwise.
    """
    others = (_settings(folder / n, model) for n in _PROCESSOR_CONFIGS if (folder / n).is_file())
    named = str([each.get("auto_map") for each in (config, *others)])
    has_code = any(name in named for name in _OWN_CLASSES)
    if has_code and not trusted:
        raise GuardError(
            f"{model} comes with its own code, which would be run; give --trust-model if you "
            "trust its author"
        )
    return has_code


def _check_is_classifier(model: str, config: Mapping[str, Any], has_code: bool) -> None:
    if isinstance(timm := config.get("pretrained_cfg"), dict):
        name = f"local-dir:{model}" if os.path.lexists(model) else f"hf-hub:{model[len(_PREFIX) :]}"
        raise GuardError(
            f"{model} is a model of timm, whose preprocessing is not transformers'; give "
            f"package.module:factory, a function that returns timm.create_model({name!r}, "
            f"pretrained=True), with {_timm_flags(timm)}"
        )
    kinds = config.get("architectures")
    kind = str(kinds[0]) if isinstance(kinds, list) and kinds else str(config.get("model_type"))
    is_stated = "ForImageClassification" in kind or has_code
    if not is_stated and "vocab_size" in config:
        raise GuardError(
            f"{model} is a model of text or speech ({quote(kind)}), and no image classifier. "
            "Tokens have no small changes to measure; give an image classifier"
        )
    if not is_stated and kinds:
        raise GuardError(
            f"{model} is a {quote(kind)}, and no image classifier; give a model that "
            "AutoModelForImageClassification loads, with its trained head"
        )
    if config.get("problem_type") == "regression":
        raise GuardError(f"{model} is a regressor, and no image classifier; give one with classes")


def _timm_flags(settings: Mapping[str, Any]) -> str:
    """The flags that do what timm's evaluation transform does, or its settings if none do."""
    with suppress(KeyError, TypeError, ValueError, ArithmeticError):
        crop = [int(side) for side in settings["input_size"][1:]]
        height, width = (int(side / settings["crop_pct"]) for side in crop)
        mode, interpolation = settings.get("crop_mode") or "center", settings["interpolation"]
        mean, std = (",".join(f"{x:.9g}" for x in settings[key]) for key in ("mean", "std"))
        keeps_shape = mode == "center" and height == width
        if (keeps_shape or mode == "squash") and interpolation in INTERPOLATIONS:
            resize = height if keeps_shape else f"{height}x{width}"
            return (
                f"--resize {resize} --crop {'x'.join(map(str, dict.fromkeys(crop)))} "
                f"--interpolation {interpolation} --mean {mean} --std {std}"
            )
    keys = ("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
    stated = ", ".join(f"{key} {quote(settings.get(key))}" for key in keys)
    return f"--mean and --std, and photos that you have resized as its {_CONFIG} says: {stated}"


def _fetch_weights(model: str, files: _Folder | _Repository, trusted: bool) -> bool:
    """Fetch the weights, and return whether they are safetensors. A pickle needs `trusted`."""
    if any(files.fetch(_SAFE_WEIGHTS).glob(_SAFE_WEIGHTS)):
        return True
    if not trusted:
        raise GuardError(
            f"{model} has no weights in safetensors, and a pickle can run code; give "
            "--trust-model if you trust its author, or save it again with save_pretrained"
        )
    files.fetch(_PICKLED_WEIGHTS)
    return False


@contextmanager
def _loading(model: str) -> Iterator[None]:
    """Silence transformers' reports and progress bars, and turn its errors into `GuardError`.

    What matters in those reports, such as missing weights, is checked by the caller.
    """
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except GuardError:
        raise
    except Exception as error:  # Its loaders' exceptions share no base class.
        stop_if_out_of_memory(error)
        raise GuardError(
            f"transformers cannot load {model} as an image classifier ({one_line(error)[:300]}); "
            "check that pipeline('image-classification') loads it"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _class_names(id2label: Mapping[int, str]) -> tuple[str, ...] | None:
    """The class names in `id2label`, or None for placeholders such as LABEL_0.

    A name that several classes share gains each one's number.
    """
    names = [as_name(id2label.get(number, "")).strip() for number in range(len(id2label))]
    if len(names) < 2 or names == [f"LABEL_{number}" for number in range(len(names))]:
        return None
    counts = Counter(names)
    return tuple(
        name if name and counts[name] == 1 else f"{name} ({number})".strip()
        for number, name in enumerate(names)
    )
