"""`manifest.json`: everything about a calibration that is not a graph or an array.

The file is `Manifest` as JSON, with a key for each field of it and of the classes that it holds, so
renaming a field changes the format. It also has `format`, and `model.input_map` is stored as
`model.wiring`. A key that an older version lacks takes its field's default. Every version is read,
and an unknown one is refused. Each version added the following:

    1  The model, the logit margin and its threshold. Such a bundle serves only its own eps.
    2  rules.npz, learned and gradient scorers, `features_tensor`, `band` and `logits_only`.
    3  `model.wiring`, for models with several inputs. Features' scales, bounds and names, and the
       resize and crop of image files.
    4  `model.decision`, `class_names`, `preprocessing.table`, and `verification` with its files.
    5  `top_k` and `min_confidence` in the decision rule, `only_eps` and `preprocessing.origin`.
    6  `gates`, `settings` and `label_names`, which only report.json had, and `accepted`. The
       preprocessing's `white` and `channels`. The reports no longer hold rows or ids.
    7  Graphs share the model's weights. Gradients are for pairs of a row and a rival, under
       `rival_ratio`; before, they scored whole rows, and the gradient scorer had no scorer.onnx.
    8  `interpolation` and `convention` for image files.
    9  Tolerances: `preprocessing.relations`, and each column's `tolerance`, `step`, `moves`,
       `marker`, `inferred_integer` and `inferred_minimum`.
"""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from guard.bundle.decision import DecisionRule
from guard.bundle.gates import Gate
from guard.bundle.input_map import InputMap
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, one_line, quote
from guard.tensors import TensorSpec, as_float32

FORMAT = "margin-guard-bundle"
FORMAT_VERSION = 9
VERIFIED = "verified"  # The scorer that flags a row unless it is proven.
_INPUT_MAP_KEY = "wiring"

# A pair is the two columns 1 - p and p, for one label or for each. A `probability` or a `pair` is
# a forest's votes, which serve as logits. `one_vs_one` is a score for each two classes,
# and `one_vs_rest` is each class's wins in those. `other` is any map that a reply cannot undo.
Activation: TypeAlias = Literal[
    "none",
    "softmax",
    "log_softmax",
    "sigmoid",
    "sigmoid_pair",
    "negation",
    "probability",
    "pair",
    "one_vs_one",
    "one_vs_rest",
    "other",
]
_Share: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class ModelSpec:
    """The classifier's contract, and how to run the bundle's copy of it."""

    weights_sha256: str  # Of the user's own model, with any external weights inlined.
    input: TensorSpec
    outputs: tuple[TensorSpec, ...]
    scores_output: str  # The output that ranks the classes.
    activation: Activation  # What lies between the logits and that output.
    logits_tensor: str  # The output of model.onnx that holds the logits.
    classes: Annotated[int, msgspec.Meta(ge=2)]
    fixed_batch: _Count | None  # Set where model.onnx takes only this many rows at a time.
    input_map: InputMap = InputMap()  # noqa: RUF009 (it is frozen)
    decision: DecisionRule = DecisionRule()  # noqa: RUF009

    def __post_init__(self) -> None:
        if not self.decision.fits(self.classes):
            raise ValueError("the decision rule does not fit the classes")

    @property
    def decisions(self) -> int:
        return self.decision.decisions(self.classes)


@dataclass(frozen=True)
class RiskCurve:
    """The estimated probability that a row is brittle, which is no part of the guarantee.

    It is `sigmoid(intercept + slope * log(r) + linear * (r - 1))`, where r is the estimated margin
    over eps.
    """

    slope: float
    intercept: float
    linear: float = 0.0


@dataclass(frozen=True)
class Guarantee:
    """With probability `confidence`, at least `recall` of brittle inputs are flagged."""

    recall: _Share
    confidence: _Share
    rows: _Count  # Held out to set the threshold.
    brittle_rows: Annotated[int, msgspec.Meta(ge=0)]
    proven: bool = False  # Every brittle input is flagged, and `recall` is for `logits_only`.


@dataclass(frozen=True)
class Verification:
    """What the bundle holds for proofs and examples.

    Each `why_no_...` completes a sentence after "since".
    """

    proofs: Literal["trees", "network"] | None
    has_backward_graph: bool
    max_nodes: _Count  # Each row's budget in branch and bound.
    why_no_proofs: str | None = None
    why_no_examples: str | None = None
    has_column_search: bool = False  # A table's examples come from a search without gradients.


@dataclass(frozen=True)
class Band:
    """The range of free scores, those without gradients, in which a cascade takes gradients."""

    low: float
    high: float  # Exclusive.


@dataclass(frozen=True)
class Variant:
    """The fields of `Manifest` that differ for another scorer under the same guarantee."""

    scorer: str
    threshold: Annotated[float, msgspec.Meta(ge=0)]  # A margin up to this is flagged.
    risk: RiskCurve
    expected_brittle_ratio: _Share


@dataclass(frozen=True)
class Manifest:
    """A calibration's settings and results, as manifest.json stores them."""

    model: ModelSpec
    preprocessing: Preprocessing
    norm: str
    eps: Annotated[float, msgspec.Meta(gt=0)]
    effort: str
    seed: int
    scorer: str
    threshold: Annotated[float, msgspec.Meta(ge=0)]  # A margin up to this is flagged.
    risk: RiskCurve
    guarantee: Guarantee
    expected_brittle_ratio: _Share  # The share of the held-out rows that were flagged.
    sha256: dict[str, str]  # Of each file that serving reads.
    written_by: str  # The release that wrote it.
    features_tensor: str | None = None  # The tensor of the user's model that the scorer reads.
    band: Band | None = None
    # A rival gets a gradient only if its free margin is at most this many times the row's least.
    rival_ratio: Annotated[float, msgspec.Meta(ge=1)] | None = None
    activations: tuple[str, ...] = ()  # Inner tensors that model.onnx returns, for the gradients.
    logits_only: Variant | None = None  # Set unless the scorer itself reads only logits.
    class_names: tuple[str, ...] | None = None  # The user's, one for each decision or label.
    verification: Verification | None = None
    only_eps: bool = False  # Rows were attacked or verified only at eps, so no other is served.
    gates: tuple[Gate, ...] = ()
    accepted: tuple[str, ...] = ()  # The checks on the data that --accept let pass.
    settings: dict[str, Any] = field(default_factory=dict)  # As asked for. --like inherits them.
    label_names: tuple[str, ...] | None = None  # The classes, as the labels or the model name them.
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if (self.scorer == "cascade") != (self.band is not None):
            raise ValueError("a band goes with the cascade scorer, and with no other")
        if self.class_names is not None and len(self.class_names) != self.model.decisions:
            raise ValueError("the class names do not fit the classes")
        rule = self.model.decision
        if self.format_version < 5 and (rule.top_k > 1 or rule.min_confidence is not None):
            raise ValueError("top_k and min_confidence need format_version 5")
        has_proofs = self.verification is not None and self.verification.proofs is not None
        if self.scorer == VERIFIED and not (has_proofs and self.threshold == as_float32(self.eps)):
            raise ValueError("the verified scorer goes with proofs, and eps as its threshold")

    @property
    def needs_report(self) -> bool:
        """Whether the gates, settings and label names are in report.json alone."""
        return self.format_version < 6

    @property
    def threads(self) -> int | None:
        """How many threads the model may use, or None for any number.

        Trees get one, since several would sum them in an order that changes with the batch's size.
        """
        return 1 if self.verification is not None and self.verification.proofs == "trees" else None

    @cached_property
    def text(self) -> bytes:
        """The content of manifest.json. A manifest that was read keeps the text that it had."""
        fields = {"format": FORMAT, "format_version": None, **msgspec.to_builtins(self)}
        fields["model"][_INPUT_MAP_KEY] = fields["model"].pop("input_map")
        return _laid_out(msgspec.json.encode(fields))

    @property
    def calibration_id(self) -> str:
        """The first 12 digits of the manifest's SHA-256, which change whenever a verdict could.

        White space and a byte order mark do not change it.
        """
        return hashlib.sha256(self.text).hexdigest()[:12]


def decode(text: bytes) -> Manifest:
    text = text.removeprefix(b"\xef\xbb\xbf")
    try:
        fields = msgspec.json.decode(text)
        _check_format(fields)
        model = fields.get("model")
        if isinstance(model, dict):
            model["input_map"] = model.pop(_INPUT_MAP_KEY, {})
        manifest = msgspec.convert(fields, Manifest)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise GuardError(
            f"manifest.json is damaged ({one_line(error)}); restore it or calibrate again"
        ) from error
    vars(manifest)["text"] = _laid_out(text)  # The cache of that property.
    return manifest


def _laid_out(text: bytes) -> bytes:
    """JSON with our white space, so that an editor's line ends or indents change no id."""
    return msgspec.json.format(text) + b"\n"


def _check_format(fields: object) -> None:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise GuardError("manifest.json is not a bundle's; give the folder that calibrate wrote")
    version = fields.get("format_version")
    if version in range(1, FORMAT_VERSION + 1):
        return
    newer = isinstance(version, int) and version > FORMAT_VERSION
    raise GuardError(
        f"its format_version is {'missing' if version is None else quote(version)}, and this "
        f"release reads 1 to {FORMAT_VERSION}; "
        + ("upgrade margin-guard" if newer else "calibrate again")
    )
