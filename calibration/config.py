"""Every setting of the calibration commands, declared once.

A field of a class below is a flag of the commands that take that class, a keyword of their Python
functions and, if it is `recorded` or `derived`, something that `--like` inherits. Its annotation
gives its type and range, and tells `calibration.cli.options` how to parse it. Its help is its only
description, from which docs/reference.md is generated. The command line imports this module, so it
must load without torch or onnx.
"""

import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from enum import Enum
from functools import partial
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeAlias,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import msgspec

from calibration.checks import CHECKS
from calibration.data.reading import Reading, Since, Size, names_in
from calibration.data.units import BoundsChoice, Numbers
from guard.backends.devices import DEVICES
from guard.bundle.manifest import VERIFIED
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.resize_crop import INTERPOLATIONS
from guard.errors import GuardError, quote

_Function = TypeVar("_Function", bound=Callable[..., Any])

Names: TypeAlias = tuple[str, ...]  # A keyword may be one name, or any iterable of them.
Costs: TypeAlias = Mapping[Any, float | None] | Iterable[str | int]  # None is the usual cost.
Range: TypeAlias = tuple[float | None, float | None]
FeatureBounds: TypeAlias = Sequence[Range] | Mapping[Any, Range] | None
ScaleChoice: TypeAlias = Literal["std", "range"] | Sequence[float] | Mapping[Any, float] | None
Flips: TypeAlias = str | Mapping[str | int, str | int] | Iterable[str | tuple[str | int, str | int]]
ClassNames: TypeAlias = Sequence[str] | os.PathLike[str] | str
FilePath: TypeAlias = os.PathLike[str] | str
TolerancesChoice: TypeAlias = FilePath | Mapping[str, Any]  # A file, or what it would hold.

NORM_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
EFFORTS = ("fast", "standard", "thorough")
_EPS_UNTIL_CHOSEN = 1e-6
_COLUMN_FLAGS = ("scale", "feature_bounds", "freeze", "integer", "categorical", "may_be_missing")
_SEGMENTS = (
    "Also give the flagged share and the recall for each value of these columns. A column with "
    "many numbers is cut into up to five bands, and segments of under 30 rows are pooled. The "
    "model need not take the column. Its common values appear in the results."
)
_PROVE = (
    "Try proofs on N random rows of a network, to bound the recall against any attack. Trees "
    "always get proofs."
)


class Group(Enum):
    """The headings under which a command's help lists its flags, in their order."""

    COMMON = "Common options"
    FLAG = "The flag and its guarantee"
    THREAT = "Threat model"
    COLUMNS = "Threat model for each feature"
    DECISION = "The decision to guard"
    MODEL = "Loading the model"
    TABLES = "Reading tables"
    IMAGES = "Reading images"
    ROWS = "Choosing and checking rows"
    SEARCH = "Attacks and proofs"
    CLEVER = "With --method clever"
    OUTPUT = "Reports and output"
    GATES = "Gates for a release pipeline"
    HARDWARE = "Hardware"
    TLS = "TLS"


def _within(remedy: str, **limits: Any) -> msgspec.Meta:
    """A number's range. The error for one outside it ends in "give" and the `remedy`."""
    return msgspec.Meta(description=remedy, **limits)


_Count = Annotated[int, _within("a whole number, 0 or more", ge=0)]
_Positive = Annotated[int, _within("a whole number, 1 or more", ge=1)]
_Distance = Annotated[float, _within("a positive distance, such as 2/255", gt=0)]
_Share = Annotated[float, _within("a share between 0 and 1, such as 0.95", gt=0, lt=1)]
_FlagShare = Annotated[float, _within("a share between 0 and 1, such as 0.1", gt=0, lt=1)]
_Probability = Annotated[float, _within("a probability between 0 and 1", gt=0, lt=1)]
_Budget = Annotated[float, _within("a multiple of plain compute, 1.25 or more", ge=1.25)]
_Nodes = Annotated[int, _within("1 to 1,000,000,000", ge=1, le=10**9)]
_Examples = Annotated[int, _within("0 to 100", ge=0, le=100)]


@dataclass(frozen=True)
class Setting:
    """The declaration of one setting. `Settings.declared` fills in its name and annotation."""

    group: Group
    help: str
    metavar: str | None = None
    _: KW_ONLY
    default: Any = None
    choices: Collection[str] = ()
    inherit: Literal["report", "manifest"] | None = None
    name: str = ""
    annotation: Any = None

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def types(self) -> frozenset[Any]:
        return types_in(self.annotation)

    def is_given(self, value: Any) -> bool:
        """Whether `value` is the user's choice, and so overrides an inherited one."""
        if self.annotation == BoundsChoice:  # None is a choice here, since the default is "auto".
            return not isinstance(value, str) or value != self.default
        if TolerancesChoice | None == self.annotation:  # An empty mapping is an empty file.
            return value is not None
        if value is False:  # No keyword switches off what the manifest holds.
            return self.inherit != "manifest"
        return value is not None and not (isinstance(value, list | tuple | dict) and not value)

    def checked(self, value: Any) -> Any:
        """Check `value` and convert it to the declared type, unless that check needs the data."""
        if self.annotation == Names:
            return names_in(value)
        if value is None:
            return None
        if self.choices and value not in tuple(self.choices):
            choices = ", ".join(map(quote, self.choices))
            raise GuardError(f"{self.flag} is {quote(value)}; give one of {choices}")
        if self.types == {bool}:
            return bool(value)
        if not self.types <= {int, float}:
            return value
        try:
            number = int(value) if self.types == {int} else float(value)
            if math.isfinite(number) and float(number) == float(value):
                return msgspec.convert(number, self.annotation)
        except (TypeError, ValueError, OverflowError, msgspec.ValidationError):
            pass
        shown = f"{value:g}" if isinstance(value, float) else quote(value)
        raise GuardError(f"{self.flag} is {shown}; give {_remedy(self.annotation) or 'a number'}")


def setting(*arguments: Any, **options: Any) -> Any:
    """A field for a setting that belongs to one run, from the arguments of `Setting`."""
    declared = Setting(*arguments, **options)
    return field(default=declared.default, metadata={"setting": declared})


# A setting that report.json records under its name, where --like finds it.
recorded = partial(setting, inherit="report")
# A setting that --like inherits too, and that `BaseConfig` works out from the manifest.
derived = partial(setting, inherit="manifest")


def types_in(annotation: Any) -> frozenset[Any]:
    """The members of a union, without None and without their ranges."""
    if get_origin(annotation) is Annotated:
        return types_in(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return frozenset().union(*map(types_in, get_args(annotation)))
    return frozenset({annotation} - {NoneType})


def _remedy(annotation: Any) -> str | None:
    if isinstance(annotation, msgspec.Meta):
        return annotation.description
    return next(filter(None, map(_remedy, get_args(annotation))), None)


@dataclass(frozen=True)
class Settings:
    """The base of each command's settings. A bad value raises `GuardError` at construction."""

    def __post_init__(self) -> None:
        for name, each in self.declared().items():
            object.__setattr__(self, name, each.checked(getattr(self, name)))

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        return {
            each.name: replace(each.metadata["setting"], name=each.name, annotation=each.type)
            for each in fields(cls)
        }

    @classmethod
    def given(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that make a choice. One that is None or empty counts as left out."""
        declared = cls.declared()
        if unknown := keywords.keys() - declared.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        return {name: value for name, value in keywords.items() if declared[name].is_given(value)}

    @classmethod
    def of(cls, keywords: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Self:
        """Each setting from the user's `keywords`, or else `inherited`, or else its default."""
        names = {name for name, each in cls.declared().items() if each.inherit}
        taken = {name: value for name, value in (inherited or {}).items() if name in names}
        return cls(**cls.given(taken) | cls.given(keywords))

    @classmethod
    def as_keywords(cls, function: _Function) -> _Function:
        """Decorate a function that takes settings as `**keywords`, so that `help` lists them."""
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Settings:"]
        for name, each in cls.declared().items():
            own.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
            )
            lines.append(f"    {name}: {each.help}")
        vars(function)["__signature__"] = signature.replace(parameters=own)
        function.__doc__ = "\n".join(lines)
        return function


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """How to read DATA, for every command that takes it."""

    label_column: str | None = recorded(
        Group.COMMON,
        "Read the true classes from this column of a table. Labels are optional, except for "
        "robust accuracy. They give the model's accuracy, and help to catch mistakes in the "
        "setup.",
        "NAME",
    )
    id_column: str | None = recorded(
        Group.TABLES,
        "Read each row's id from this column of a table, and copy it to the output.",
        "NAME",
    )
    columns: Names = derived(
        Group.TABLES,
        "Give the model these columns of a table, in this order. By default it gets every column "
        "but the labels, the ids, an index and those of --drop-columns.",
        default=(),
    )
    drop_columns: Names = setting(
        Group.TABLES,
        "Leave out these columns, which the model does not take. Put a name that holds a comma in "
        "double quotes.",
        default=(),
    )
    decimal: str | None = recorded(
        Group.TABLES,
        "Read a table's numbers with this decimal mark. By default it is the one that the cells "
        "show.",
        choices=(".", ","),
    )
    encoding: str | None = setting(
        Group.TABLES,
        "Read a text file in this encoding, such as cp1250. By default it is the first of UTF-8, "
        "UTF-16 and Windows-1252 that fits.",
        "NAME",
    )
    resize: Size = derived(
        Group.IMAGES,
        "Resize image files. One number sets the shorter side, and HxW sets the height and the "
        "width. Give the size that the model is served with.",
    )
    crop: Size = derived(
        Group.IMAGES, "After any resize, keep a centre of this size, as torchvision does."
    )
    interpolation: str | None = derived(
        Group.IMAGES,
        "Resize with this filter of Pillow's, which is bilinear by default. Give the one that the "
        "model is served with.",
        choices=INTERPOLATIONS,
    )
    since: Since | None = setting(
        Group.ROWS,
        "Read a capture only from this time on. Give a span such as 36h, 7d or 2w, or a date with "
        "the year first. A capture keeps whole UTC days, so 1d is yesterday and today.",
        "7d|DATE",
    )
    limit: _Positive | None = setting(
        Group.ROWS, "Use only the first N rows. If the data may be sorted, give --sample instead."
    )
    sample: _Positive | None = setting(Group.ROWS, "Use only N rows, chosen at random.")
    seed: _Count = setting(Group.ROWS, "Seed the random choice of --sample.", default=0)
    accept: Names = setting(
        Group.ROWS,
        "Go on past these checks on the data, which can raise false alarms. When a check stops a "
        "run, the message gives its name. --like does not inherit this.",
        "CHECK,...",
        default=(),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None and self.sample is not None:
            raise GuardError("--limit and --sample both choose the rows; give only one")
        for name in (name for name in self.accept if name not in CHECKS):
            raise GuardError(f"--accept names {quote(name)}; give one of {', '.join(CHECKS)}")

    @property
    def reading(self) -> Reading:
        return Reading.of(vars(self))


@dataclass(frozen=True, kw_only=True)
class RunSettings(DataSettings):
    """Where the work is done, for every command that attacks."""

    device: str = setting(
        Group.HARDWARE,
        "Compute gradients on this device. cuda needs a CUDA build of torch.",
        default="cpu",
        choices=DEVICES,
    )
    ray: str | None = setting(
        Group.HARDWARE,
        "Spread the work over Ray, which needs the ray extra. local starts Ray on this machine. "
        "HOST:PORT or auto joins a cluster, and the command must then run on one of its nodes.",
        "local|ADDRESS",
    )


@dataclass(frozen=True)
class ProblemSettings(RunSettings):
    """The model, its decision and the threat model, for every command that takes MODEL."""

    makes_promise: ClassVar[bool] = False  # The command takes its rows as a sample of traffic.

    norm: str = recorded(
        Group.THREAT,
        "Measure the size of a change in this norm. linf is the largest change of any one value, "
        "l2 is the Euclidean length, and l1 is the sum of all changes.",
        default="linf",
        choices=NORM_ORDERS,
    )
    effort: str = recorded(
        Group.SEARCH,
        "Set how hard the attack searches. Try thorough if standard draws a warning, or for l2 "
        "and l1 on a model that was adversarially trained in linf.",
        default="standard",
        choices=EFFORTS,
    )
    _: KW_ONLY
    seed: _Count = recorded(
        Group.SEARCH,
        "Seed everything that is random: --sample, the split of the rows, the scorer's training, "
        "CLEVER's samples, the restarts of --effort thorough and the bundle's probes.",
        default=0,
    )
    like: FilePath | None = setting(
        Group.COMMON,
        "Take this bundle's settings as the defaults, as for a retrained model. A flag that you "
        "give replaces the bundle's value. Flags that belong to one run, such as --limit, "
        "--sample, --encoding, --device and --ray, are not inherited.",
        "BUNDLE",
    )
    mean: Numbers | None = derived(
        Group.COMMON,
        "Normalise the data, so that the model receives (data - mean) / std. Give one value, or "
        "one for each channel in the model's order. The default is 0.",
        "M[,M...]",
    )
    std: Numbers | None = derived(
        Group.COMMON,
        "Divide by this after subtracting --mean. The default is 1. Pixels are read as 0 to 1, so "
        "give 1/255 for a model that takes floats from 0 to 255.",
        "S[,S...]",
    )
    channels: str | None = setting(
        Group.IMAGES,
        "Give the model its colours in this order. The data itself is RGB. By default the order "
        "is the one that the model's file declares, or else rgb.",
        choices=("rgb", "bgr"),
    )
    bounds: BoundsChoice = derived(
        Group.THREAT,
        "Keep every change within this range of valid data. auto means 0,1 for pixels, and no "
        "bounds for other data.",
        default="auto",
    )
    tolerances: TolerancesChoice | None = derived(
        Group.COMMON,
        "Read how far each column of a table may be off from this TOML file, which `guard "
        "tolerances` can draft. The norm is then linf, and eps multiplies the file's amounts and "
        "is 1 by default. The file replaces --scale, --feature-bounds, --freeze, --integer, "
        "--categorical and --may-be-missing.",
        "FILE",
    )
    scale: ScaleChoice = derived(
        Group.COLUMNS,
        "Divide each feature's change by its scale before the norm is taken, so that eps and "
        "margins are in those units. Give a value for every feature, or some by name, as in "
        "age=5,income=1000. std and range measure the scales on the data. The default is 1.",
    )
    feature_bounds: FeatureBounds = derived(
        Group.COLUMNS,
        "Keep each feature within its own range, as in age=18:120,income=0:, where an empty side "
        "is open. A feature without a name goes by its number, from 0.",
    )
    freeze: Names = derived(
        Group.COLUMNS,
        "Never change these features, whatever the other flags say of them.",
        default=(),
    )
    integer: Names = derived(
        Group.COLUMNS,
        "Move these features only by whole numbers. auto takes every feature that holds only "
        "whole numbers, and is the default for a table with named columns. none lets them take "
        "fractions.",
        default=(),
    )
    categorical: Costs | None = derived(
        Group.COLUMNS,
        "Let these features, or one-hot groups, change to any of their categories. COST is the "
        "size of that change, and is 1 by default. A change counts only if its cost is at most "
        "eps, so give a cost if eps is below 1 or --flag-share chooses it.",
    )
    may_be_missing: Costs | None = derived(
        Group.COLUMNS,
        "Let a value of these features go missing, or a missing one appear. COST is the size of "
        "that change, as for --categorical.",
    )
    cutoff: Numbers | None = recorded(
        Group.DECISION,
        "For a model of two classes, guard these cut-offs on the probability of class 1. The "
        "decision is then the number of cut-offs that the probability exceeds. By default the "
        "decision is the one that the model's graph makes, or else the highest class.",
        "P[,P...]",
    )
    multi_label: bool = derived(
        Group.DECISION,
        "Treat each score as a label of its own, which is on if its probability exceeds 0.5 or "
        "--cutoff. A change of any label is then a flip, and --cutoff may have a value for each "
        "label.",
        default=False,
    )
    top_k: _Positive | None = recorded(
        Group.DECISION,
        "Guard the set of the K highest classes, where K is below the number of classes. A new "
        "order within the set is no flip. This cannot go with --cutoff, --multi-label or "
        "--min-confidence, nor with --flips unless K is 1.",
        "K",
    )
    min_confidence: _Probability | None = recorded(
        Group.DECISION,
        "Guard a model that abstains when it is unsure. The decision is the highest class if its "
        "probability exceeds P, and otherwise -1. This cannot go with --cutoff, --multi-label, "
        "--top-k or --flips.",
        "P",
    )
    flips: Flips | None = derived(
        Group.DECISION,
        "Count only these changes of the decision, with classes by number or name. With 1:0, only "
        "a change from class 1 to class 0 counts, so rows of other classes are not brittle.",
    )
    class_names: ClassNames | None = derived(
        Group.DECISION,
        "Name the classes in their order, in a list such as good,bad or in a file with one name "
        "on each line. By default the names are the model's or the labels'.",
        "NAME,...|FILE",
    )
    input: str | None = derived(
        Group.MODEL, "For a model with several inputs, measure changes of this one.", "NAME"
    )
    hold: Mapping[str, float] | None = derived(
        Group.MODEL, "Hold each of the model's other inputs at a fixed value, as in mask=1."
    )
    output: str | None = derived(
        Group.MODEL,
        "For a model with several outputs, take the class scores from this one. If it is a label, "
        "the scores behind that label are guarded.",
        "NAME",
    )
    drop_output: Names = recorded(
        Group.MODEL,
        "Leave these outputs out of the bundle. Use it for outputs that nobody acts on, and that "
        "would stop the run because the decision does not explain them.",
        default=(),
    )
    score_type: str | None = recorded(
        Group.MODEL,
        "For a model with a single score, say whether that score is a logit or a probability. "
        "This is needed only where neither the graph nor the values show it.",
        choices=("logit", "probability"),
    )
    reference_column: str | None = setting(
        Group.MODEL,
        "Check a converted model against the original. This column of a table holds the "
        "probability of class 1, or the class, that the original gave each row. The run stops if "
        "the model differs from it by more than rounding.",
        "NAME",
    )
    trust_model: bool = setting(
        Group.MODEL,
        "Allow a pickle, a .pt2 file or a Hugging Face model's own code to be loaded. Each can "
        "run any code on this machine, so use this only if you trust the author.",
        default=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerances is None:
            return
        if self.norm != "linf":
            raise GuardError(
                "--tolerances holds each column to its own limit, which is the Linf norm; leave "
                f"--norm {self.norm} out, or give --scale in its place"
            )
        for flag in self.column_flags:
            raise GuardError(f"{flag} cannot go with --tolerances; state it in that file")

    @classmethod
    def of(cls, keywords: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Self:
        if "tolerances" in cls.given(keywords):
            inherited = {**(inherited or {}), "eps": 1.0, "norm": "linf"}
        return super().of(keywords, inherited)

    @property
    def column_flags(self) -> list[str]:
        """The flags that were given, among the six that a tolerances file replaces."""
        given = self.given({name: getattr(self, name) for name in _COLUMN_FLAGS})
        return [self.declared()[name].flag for name in given]

    @property
    def known_eps(self) -> float | None:
        """The eps, unless the command has none, or is yet to choose it."""
        return None if getattr(self, "flag_share", None) else getattr(self, "eps", None)


@dataclass(frozen=True)
class _Eps(Settings):
    eps: _Distance = recorded(
        Group.COMMON,
        "Call a row brittle if a change of this size or less flips its decision. It is in the "
        "data's units, before --mean and --std, where pixels run from 0 to 1. Like other such "
        "numbers, it may be a fraction, such as 2/255. It is required, unless another flag or a "
        "bundle supplies it.",
    )


@dataclass(frozen=True)
class EpsSettings(ProblemSettings, _Eps):
    """A problem at one eps. `eps`, `norm` and `effort` may be given by position."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is None:
            raise GuardError(
                "--eps is missing; give one, such as 2/255, or --tolerances for a table, or a "
                "bundle as the model"
            )

    def check_eps_within(self, preprocessing: Preprocessing) -> None:
        """Refuse an eps that spans the whole input space, since it is in the wrong units."""
        if preprocessing.bounds is None or preprocessing.scale is not None:
            return
        low, high = preprocessing.bounds
        diameter = (high - low) * math.prod(preprocessing.row_shape) ** (1 / NORM_ORDERS[self.norm])
        if self.eps >= diameter:
            raise GuardError(
                f"--eps {self.eps:g} spans all of the bounds [{low:g}, {high:g}]; give it in data "
                f"units, such as {self.eps:g}/255 for that many pixel levels"
            )


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(EpsSettings):
    """The settings of `guard calibrate`. With `flag_share`, `eps` starts as a placeholder."""

    makes_promise = True

    flag_share: _FlagShare | None = setting(
        Group.COMMON,
        "In place of --eps, choose the largest eps that flags about this share of traffic, such "
        "as 0.1. Add --max-flagged-ratio for a hard limit.",
    )
    recall: _Share = recorded(
        Group.FLAG,
        "Promise to flag at least this share of the brittle inputs. A higher recall needs more "
        "brittle rows, and raises more false flags.",
        default=0.95,
    )
    confidence: _Share = recorded(
        Group.FLAG,
        "Make the promise of --recall hold with this probability, over the draw of the "
        "calibration rows.",
        default=0.95,
    )
    scorer: str = recorded(
        Group.FLAG,
        "Choose how a served row's margin is estimated. logit and pseudo cost about one pass of "
        "the model. gradient costs about five and is more exact, and cascade takes gradients only "
        "for some rows, within --budget. verified flags every row that it cannot prove robust. "
        "auto takes verified for trees in linf, and otherwise the better of logit and pseudo.",
        default="auto",
        choices=("auto", "logit", "pseudo", "gradient", "cascade", VERIFIED),
    )
    features: str = recorded(
        Group.FLAG,
        "Choose what the pseudo scorer reads beside the logits: none, or the name of a tensor "
        "with up to 8,192 values a row. auto tries the penultimate layer and earlier ones.",
        "auto|none|TENSOR",
        default="auto",
    )
    budget: _Budget = recorded(
        Group.FLAG,
        "Limit the cascade scorer's mean compute to this multiple of the plain model's, in "
        "batches of 32. It must be at least 1.25.",
        default=3.0,
    )
    report_examples: _Examples = recorded(
        Group.OUTPUT,
        "Show this many rows of your data, up to 100, on the page that is written beside the "
        "bundle. The page inside the bundle shows none.",
        default=6,
    )
    segments: Names = recorded(Group.OUTPUT, _SEGMENTS, "COL,...", default=())
    max_nodes: _Nodes = recorded(
        Group.FLAG,
        "For trees, let the proof of a served row search this many nodes. The verified scorer "
        "flags a row that is still undecided then.",
        default=1000,
    )
    prove: _Count = recorded(
        Group.SEARCH,
        _PROVE,
        default=0,
    )
    only_eps: bool = recorded(
        Group.SEARCH,
        "Find only whether each row is brittle at eps, which takes a fraction of the time that "
        "whole margins take. The bundle then serves no other eps, unless its scorer is verified.",
        default=False,
    )
    adaptive_attack: bool | None = recorded(
        Group.OUTPUT,
        "Attack the flag itself, and report how often an attacker gets past it. This is on by "
        "default, except with --only-eps.",
    )
    clever: bool | None = recorded(
        Group.OUTPUT,
        "Cross-check the attack's margins in the report against CLEVER's estimates. This is on by "
        "default, except with --only-eps.",
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Self:
        given = cls.given(keywords)
        if "flag_share" not in given:
            if not (given.keys() & {"eps", "tolerances"} or inherited):
                raise GuardError(
                    "--eps is missing; give the size of the changes that matter, such as --eps "
                    "2/255, or for a table a file of --tolerances, which `guard tolerances` "
                    "drafts, or the share of traffic that you can review, such as --flag-share 0.1"
                )
            return super().of(given, inherited)
        if "eps" in given:
            raise GuardError("--flag-share chooses eps, so it cannot go with --eps; give only one")
        return super().of({"only_eps": False} | given | {"eps": _EPS_UNTIL_CHOSEN}, inherited)

    def wants(self, check: bool | None) -> bool:
        """Whether to run one of the report's two costly checks."""
        return not self.only_eps if check is None else check


@dataclass(frozen=True, kw_only=True)
class VerifySettings(EpsSettings):
    """The settings of `guard verify`."""

    max_nodes: _Nodes = setting(
        Group.SEARCH,
        "For trees, let each row's proof search this many nodes before it gives up.",
        default=1_000_000,
    )


@dataclass(frozen=True, kw_only=True)
class RobustAccuracySettings(EpsSettings):
    """The settings of `guard robust-accuracy`."""

    makes_promise = True

    attack_rows: Annotated[int, _within("20 or more", ge=20)] = setting(
        Group.SEARCH,
        "Attack this many rows, and at least 20. More rows give a narrower interval.",
        default=500,
    )
    confidence: _Share = setting(
        Group.SEARCH, "Give the interval around the estimate at this confidence.", default=0.95
    )


@dataclass(frozen=True, kw_only=True)
class MarginsSettings(ProblemSettings):
    """The settings of `guard margins`."""

    method: str = setting(
        Group.COMMON,
        "Choose how margins are found. attack gives upper bounds, or exact margins for trees in "
        "linf. clever gives CLEVER's estimates of lower bounds, which prove nothing.",
        default="attack",
        choices=("attack", "clever"),
    )
    save_examples: bool = setting(
        Group.OUTPUT,
        "Keep the attack's adversarial examples in the .npz file. For a table, also say which "
        "changes flip each row, which works in a .csv file too.",
        default=False,
    )
    radius: _Distance | None = setting(
        Group.CLEVER,
        "Sample gradients within this distance of each row, in data units. The radius also caps "
        "the estimate. By default it is twice the row's first-order distance to the boundary.",
    )
    target: str | None = setting(
        Group.CLEVER,
        "Estimate the distance to this class, by number or name, and not to the nearest one. Rows "
        "that already have this class get NaN.",
        "CLASS",
    )
    batches: Annotated[int, _within("5 to 10,000", ge=5, le=10_000)] = setting(
        Group.CLEVER, "Sample this many batches for each row, from 5 to 10,000.", default=50
    )
    batch_samples: Annotated[int, _within("1 to 4,096", ge=1, le=4096)] = setting(
        Group.CLEVER, "Sample this many points in each batch, up to 4,096.", default=64
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_examples and self.method != "attack":
            raise GuardError("--save-examples needs --method attack")
        for flag, value in (("--radius", self.radius), ("--target", self.target)):
            if value is not None and self.method != "clever":
                raise GuardError(f"{flag} needs --method clever")


@dataclass(frozen=True, kw_only=True)
class AuditSettings(RunSettings):
    """The settings of `guard audit`."""

    name: str | None = setting(
        Group.OUTPUT,
        "Give the model this name in the results and the metrics. It must be the served name for "
        "a server to export them. By default it is the capture's, or else the bundle folder's.",
    )
    sidecar: bool | None = setting(
        Group.SEARCH,
        "Audit the scorer that a sidecar serves, which reads only the logits. By default a "
        "capture is audited as it was served.",
    )
    effort: str | None = setting(
        Group.SEARCH,
        "Set how hard the full attack searches. By default the effort is the bundle's.",
        choices=EFFORTS,
    )
    full: bool = setting(
        Group.SEARCH,
        "Give every row the full attack. By default the audit finds only whether each row is "
        "brittle at eps, and skips rows that look far from the boundary.",
        default=False,
    )
    prove: _Count = setting(Group.SEARCH, _PROVE, default=0)
    segments: Names = setting(Group.OUTPUT, _SEGMENTS, "COL,...", default=())


@dataclass(frozen=True, kw_only=True)
class CompareSettings(RunSettings):
    """The settings of `guard compare`."""

    eps: _Distance | None = setting(
        Group.COMMON,
        "Judge both models at this eps. By default it is the bundles' own, so it is required if "
        "they differ. Each bundle still flags at its own eps.",
    )
    effort: str | None = setting(
        Group.SEARCH,
        "Set how hard the attack searches on both models. By default the effort is the higher of "
        "the two bundles'.",
        choices=EFFORTS,
    )
    only_eps: bool = setting(
        Group.SEARCH,
        "Find only whether each row is brittle at eps. That costs far less than whole margins, "
        "and gives no charts.",
        default=False,
    )
    report_examples: _Examples = setting(
        Group.OUTPUT,
        "Show this many rows of your data that became brittle or robust on the page of --report, "
        "and twice as many that changed their prediction. 0 keeps all data off the page.",
        default=6,
    )
    segments: Names = setting(Group.OUTPUT, _SEGMENTS, "COL,...", default=())


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(DataSettings):
    """The settings of `guard score` and `guard predict`."""

    eps: float | None = setting(
        Group.COMMON,
        "Flag at this eps in place of the calibrated one. It must lie within the range that the "
        "calibration supports.",
    )
