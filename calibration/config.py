"""Every setting of the calibration commands, declared once.

A field of a class below is a flag of the commands that take that class, a keyword of their Python
functions and, if it is `recorded` or `derived`, something that `--like` inherits. Its annotation
gives its type and range, and tells `calibration.cli.options` how to parse it. The command line
imports this module, so it must load without torch or onnx.
"""

import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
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
from calibration.data.reading import Reading, Size, names_in
from calibration.data.since import Since
from calibration.data.units import BoundsChoice, Numbers
from guard.backends.devices import DEVICES
from guard.bundle.framing import INTERPOLATIONS
from guard.bundle.manifest import VERIFIED
from guard.bundle.preprocessing import Preprocessing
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
_SEGMENTS = "Give the flagged share and the recall for each value, or band, of these columns."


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
    """One declaration. `Settings.declared` fills in the name and the annotation."""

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
        """`value` as the declared type, if that is simple. Others are checked against the data."""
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
    """What every group of settings can do. A bad value raises `GuardError` as it is made."""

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
        """Decorate a function that takes these as `**keywords`, so that `help` lists them."""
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

    label_column: str | None = recorded("A table's labels.", "NAME")
    id_column: str | None = recorded("A table's ids, for the output.", "NAME")
    columns: Names = derived(
        "A table's features, in the model's order.  [default: all]", default=()
    )
    drop_columns: Names = setting("A table's columns that are no features.", default=())
    decimal: str | None = recorded(
        "A table's decimal mark.  [default: the one that its cells show]", choices=(".", ",")
    )
    encoding: str | None = setting(
        "A text file's, such as cp1250.  [default: UTF-8, UTF-16 or Windows-1252]", "NAME"
    )
    resize: Size = derived("Resize image files. One number is the shorter side.")
    crop: Size = derived("Then keep their centre.")
    interpolation: str | None = derived(
        "Pillow's filter for --resize.  [default: bilinear]", choices=INTERPOLATIONS
    )
    since: Since | None = setting("Read a capture from that UTC day on.", "7d|DATE")
    limit: _Positive | None = setting("Use the first N rows.")
    sample: _Positive | None = setting("Use N rows at random.")
    seed: _Count = setting("For --sample.", default=0)
    accept: Names = setting(
        "Go on past these checks on the data, which can be false alarms.", "CHECK,...", default=()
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

    device: str = setting("Where gradients are computed.", default="cpu", choices=DEVICES)
    ray: str | None = setting("Start Ray on this machine, or join a cluster.", "local|ADDRESS")


@dataclass(frozen=True)
class ProblemSettings(RunSettings):
    """The model, its decision and the threat model, for every command that takes MODEL."""

    makes_promise: ClassVar[bool] = False  # The command takes its rows as a sample of traffic.

    norm: str = recorded("How a change is measured.", default="linf", choices=NORM_ORDERS)
    effort: str = recorded("How hard the attack searches.", default="standard", choices=EFFORTS)
    _: KW_ONLY
    seed: _Count = recorded("For everything that is random.", default=0)
    like: FilePath | None = setting(
        "Take this bundle's settings, unless a flag says otherwise.", "BUNDLE"
    )
    mean: Numbers | None = derived(
        "The model receives (data - mean) / std. One value, or one for each channel.  [default: 0]",
        "M[,M...]",
    )
    std: Numbers | None = derived("See --mean.  [default: 1]", "S[,S...]")
    channels: str | None = setting(
        "The order in which the model takes colours.  [default: as its file declares, else rgb]",
        choices=("rgb", "bgr"),
    )
    bounds: BoundsChoice = derived(
        "The range of valid data. auto is 0,1 for uint8 images, and otherwise none.", default="auto"
    )
    tolerances: TolerancesChoice | None = derived(
        "A TOML file that says how far each column of a table may be off, in place of the next six "
        "flags. With it, eps is 1 unless given. `guard tolerances DATA` writes a first one.",
        "FILE",
    )
    scale: ScaleChoice = derived("Each feature's unit for eps and margins.  [default: 1]")
    feature_bounds: FeatureBounds = derived("Each feature's valid range. A side may be left open.")
    freeze: Names = derived("Features that cannot change.", default=())
    integer: Names = derived(
        "Features that move by whole numbers, auto to find them, or none.  [default: auto for a "
        "table with named columns]",
        default=(),
    )
    categorical: Costs | None = derived(
        "Features that may become any of their categories. COST is that change's size, 1 by "
        "default."
    )
    may_be_missing: Costs | None = derived(
        "Features whose value may vanish, or appear. COST is that change's size, 1 by default."
    )
    cutoff: Numbers | None = recorded(
        "Guard these cut-offs on the probability of class 1.  [default: the top class]", "P[,P...]"
    )
    multi_label: bool = derived("Each output is a label, cut at 0.5 or --cutoff.", default=False)
    top_k: _Positive | None = recorded("The decision is the set of the K highest classes.", "K")
    min_confidence: _Probability | None = recorded(
        "The decision is the highest class if its probability exceeds P, and otherwise -1.", "P"
    )
    flips: Flips | None = derived("Only these changes of the decision count.")
    class_names: ClassNames | None = derived(
        "A name for each class, in their order.", "NAME,...|FILE"
    )
    input: str | None = derived("The input to measure, among several.", "NAME")
    hold: Mapping[str, float] | None = derived("The value of each other input.")
    output: str | None = derived("The class scores, among several outputs.", "NAME")
    drop_output: Names = recorded(
        "Outputs that nobody acts on. They are left out of the bundle, and the decision rule need "
        "not explain them.",
        default=(),
    )
    score_type: str | None = recorded(
        "What a model's one bare score is, where its values do not tell.",
        choices=("logit", "probability"),
    )
    reference_column: str | None = setting(
        "A table's column with the probability of class 1, or the class, that the model of record "
        "gave each row. The run stops if MODEL differs from it.",
        "NAME",
    )
    trust_model: bool = setting(
        "Load a pickle, a .pt2 file or a Hugging Face model's own code. Each can run any code.",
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
        """Those that are given, of the six flags that a tolerances file replaces."""
        given = self.given({name: getattr(self, name) for name in _COLUMN_FLAGS})
        return [self.declared()[name].flag for name in given]

    @property
    def known_eps(self) -> float | None:
        """The eps, unless the command has none, or is yet to choose it."""
        return None if getattr(self, "flag_share", None) else getattr(self, "eps", None)


@dataclass(frozen=True)
class _Eps(Settings):
    eps: _Distance = recorded(
        "A row is brittle if a change this large, in data units, flips it. Such as 2/255."
    )


@dataclass(frozen=True)
class EpsSettings(ProblemSettings, _Eps):
    """A problem at one eps. `eps`, `norm` and `effort` may be given by position."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps is None:
            raise GuardError("--eps is missing; give one, such as 2/255, or a bundle as the model")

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
    """`guard calibrate`. With `flag_share`, `eps` is a placeholder until it is chosen."""

    makes_promise = True

    flag_share: _FlagShare | None = setting(
        "In place of --eps: take the largest that flags about this share of traffic."
    )
    recall: _Share = recorded("The share of brittle inputs to flag.", default=0.95)
    confidence: _Share = recorded("How sure that promise is.", default=0.95)
    scorer: str = recorded(
        "auto takes verified for trees in Linf, and otherwise the better of logit and pseudo, "
        "which are free. gradient and cascade cost gradients.",
        default="auto",
        choices=("auto", "logit", "pseudo", "gradient", "cascade", VERIFIED),
    )
    features: str = recorded(
        "What the pseudo-margin reads beside the logits. auto tries the model's inner layers.",
        "auto|none|TENSOR",
        default="auto",
    )
    budget: _Budget = recorded(
        "The cascade's mean compute, as a multiple of the plain model's.", default=3.0
    )
    report_examples: _Examples = recorded(
        "Rows of your data that the page beside the bundle shows.", default=6
    )
    segments: Names = recorded(_SEGMENTS, "COL,...", default=())
    max_nodes: _Nodes = recorded("A served row's budget for a tree proof.", default=1000)
    prove: _Count = recorded(
        "Try proofs on N random rows of a network, for the report. Trees always get them.",
        default=0,
    )
    only_eps: bool = recorded(
        "Only decide each row at eps, for a fraction of the time. Unless its flag is proven, the "
        "bundle serves no other eps.",
        default=False,
    )
    adaptive_attack: bool | None = recorded(
        "The report's attack on the flag.  [default: on, unless --only-eps]"
    )
    clever: bool | None = recorded(
        "The report's cross-check by CLEVER.  [default: on, unless --only-eps]"
    )

    @classmethod
    def of(cls, keywords: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Self:
        given = cls.given(keywords)
        if "flag_share" not in given:
            if not (given.keys() & {"eps", "tolerances"} or inherited):
                raise GuardError(
                    "--eps is missing; give the size of the changes that matter, such as --eps "
                    "2/255, or the share of traffic that you can review, such as --flag-share 0.1"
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
    """`guard verify`"""

    max_nodes: _Nodes = setting("Each row's budget, for trees.", default=1_000_000)


@dataclass(frozen=True, kw_only=True)
class RobustAccuracySettings(EpsSettings):
    """`guard robust-accuracy`"""

    makes_promise = True

    attack_rows: Annotated[int, _within("20 or more", ge=20)] = setting(
        "How many rows to attack.", default=500
    )
    confidence: _Share = setting("The confidence of the interval.", default=0.95)


@dataclass(frozen=True, kw_only=True)
class MarginsSettings(ProblemSettings):
    """`guard margins`"""

    method: str = setting("How margins are found.", default="attack", choices=("attack", "clever"))
    save_examples: bool = setting(
        "Keep the attack's examples too, and for a table what they change.", default=False
    )
    radius: _Distance | None = setting(
        "CLEVER's ball, in data units.  [default: twice each row's first-order distance]"
    )
    target: str | None = setting("CLEVER's distance to this class alone.", "CLASS")
    batches: Annotated[int, _within("5 to 10,000", ge=5, le=10_000)] = setting(
        "CLEVER's batches.", default=50
    )
    batch_samples: Annotated[int, _within("1 to 4,096", ge=1, le=4096)] = setting(
        "Points in each of CLEVER's batches.", default=64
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
    """`guard audit`"""

    name: str | None = setting(
        "The model's name.  [default: the capture's, or the bundle folder's]"
    )
    sidecar: bool | None = setting(
        "Audit the scorer that a sidecar serves.  [default: as the capture was served]"
    )
    effort: str | None = setting("The attack's.  [default: the bundle's]", choices=EFFORTS)
    full: bool = setting(
        "Give every row the full attack. By default each is only decided at eps.", default=False
    )
    prove: _Count = setting(
        "Try proofs on N random rows of a network. Trees always get them.", default=0
    )
    segments: Names = setting(_SEGMENTS, "COL,...", default=())


@dataclass(frozen=True, kw_only=True)
class CompareSettings(RunSettings):
    """`guard compare`"""

    eps: _Distance | None = setting("Judge both at this eps.  [default: the bundles']")
    effort: str | None = setting(
        "The attack's.  [default: the higher of the bundles']", choices=EFFORTS
    )
    only_eps: bool = setting("Only decide each row at eps, which costs far less.", default=False)
    report_examples: _Examples = setting(
        "Rows of your data that the page shows of each kind. 0 keeps all data out of it.", default=6
    )
    segments: Names = setting(_SEGMENTS, "COL,...", default=())


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(DataSettings):
    """`guard score` and `guard predict`"""

    eps: float | None = setting("Flag at this eps.  [default: the calibrated one]")
