"""Fitted estimators and pipelines of scikit-learn as MODEL, against their own predictions."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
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
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import calibration
from calibration.inputs.problem import load_problem
from guard import GuardError
from support.native import applicants, lgb, verified, xgb

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TYPED, RISK = applicants()
FRAME = TYPED.astype({"job": object, "term": int})
NUMBERS = FRAME[["net income", "balance"]].fillna(50)
BAD, GRADE = (RISK > 0).astype(int), np.digitize(RISK, [-0.7, 0.7])


def prepared(classifier, encoder=None, scaler=None, **options):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), scaler or StandardScaler())
    columns = make_column_transformer(
        (encoder or OneHotEncoder(handle_unknown="ignore"), ["job", "term"]),
        (numbers, ["net income", "balance"]),
        **options,
    )
    return make_pipeline(columns, classifier)


def boosting(**options):
    return HistGradientBoostingClassifier(max_iter=10, max_depth=4, learning_rate=0.3, **options)


IMPUTED = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(drop="first"))
ORDINAL = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
WITH_PROOFS = {
    "boosting with categories": (boosting(), TYPED, GRADE),
    "boosting behind a scaler": (prepared(boosting(categorical_features=[0]), ORDINAL), FRAME, BAD),
    "forest": (prepared(RandomForestClassifier(10, max_depth=5, random_state=0)), FRAME, BAD),
    "tree with gaps": (DecisionTreeClassifier(max_depth=5), FRAME.drop(columns="job"), GRADE),
    "converted boosting": (prepared(GradientBoostingClassifier(n_estimators=10)), FRAME, BAD),
    "xgboost on a sparse matrix": (
        prepared(xgb(), None, MaxAbsScaler(), sparse_threshold=1),
        FRAME,
        BAD,
    ),
    "lightgbm on encoded targets": (prepared(lgb(), TargetEncoder(), MinMaxScaler()), FRAME, BAD),
    "logistic": (prepared(LogisticRegression(), IMPUTED, RobustScaler()), FRAME, BAD),
    "search": (GridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2), NUMBERS, GRADE),
}
OTHERS = {
    "network": (make_pipeline(PCA(), MLPClassifier(8, max_iter=60, random_state=0)), NUMBERS, BAD),
    "no probabilities": (make_pipeline(SelectKBest(k=1), LinearSVC()), NUMBERS, BAD),
    "calibrated": (CalibratedClassifierCV(LinearSVC(), cv=2), NUMBERS, BAD),
}


@pytest.mark.parametrize("kind", WITH_PROOFS | OTHERS)
def test_every_decision_is_the_models_own_and_every_example_flips_it(kind):
    model, frame, labels = (WITH_PROOFS | OTHERS)[kind]
    model.fit(frame, labels)
    verified(model, frame[:40], model.predict, proves=kind in WITH_PROOFS, effort="fast")


def test_classes_keep_their_names_and_a_dropped_column_is_not_needed():
    labels = np.where(BAD, "default", "repaid")
    model = prepared(LogisticRegression()).fit(FRAME.assign(customer="x"), labels)
    problem = load_problem(model, FRAME)
    assert problem.preprocessing.columns == tuple(FRAME)
    assert np.array(problem.dataset.classes)[problem.prediction].tolist() == list(
        model.predict(FRAME)
    )


def test_a_category_that_the_encoder_fails_on_is_refused_as_it_would_be():
    known = FRAME.dropna()
    model = prepared(LogisticRegression(), OneHotEncoder()).fit(known, BAD[known.index])
    with pytest.raises(GuardError, match=r"'pilot'.*no answer"):
        load_problem(model, known.replace("nurse", "pilot"))
    with pytest.raises(GuardError, match="no answer for a missing value"):
        load_problem(model, FRAME)


REFUSED = {
    "LinearRegression, which is no classifier": lambda: LinearRegression().fit(NUMBERS, RISK),
    "not fitted": LogisticRegression,
    "--cutoff": lambda: FixedThresholdClassifier(LogisticRegression()).fit(NUMBERS, BAD),
    "several outputs": lambda: DecisionTreeClassifier().fit(NUMBERS, np.c_[BAD, GRADE]),
    "cannot convert the model's FunctionTransformer": lambda: make_pipeline(
        FunctionTransformer(np.tanh), LogisticRegression()
    ).fit(NUMBERS, BAD),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_refused_by_name(cause):
    with pytest.raises(GuardError, match=cause):
        load_problem(REFUSED[cause](), NUMBERS)


def test_proofs_through_an_imputer_are_those_of_the_linear_model():
    """A missing value cannot move, and any other moves the logit by its weight."""
    frame = FRAME[["net income", "balance"]]
    steps = SimpleImputer(add_indicator=True), LogisticRegression(max_iter=1000)
    model = make_pipeline(*steps).fit(frame, BAD)
    reach = 0.5 * frame.notna().to_numpy() @ np.abs(model[-1].coef_[0, :2])
    is_robust = np.abs(model.decision_function(frame)) > reach
    found = calibration.verify(model, frame[:150], eps=0.5)
    np.testing.assert_array_equal(found.proven, is_robust[:150])
    np.testing.assert_array_equal(found.confirmed, ~is_robust[:150])
