"""scikit-learn's models through skl2onnx, against scikit-learn itself and an exact solver."""

import warnings

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, preprocessing
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

import calibration
from calibration.inputs.problem import load_problem
from exact_forest import exact_forest_margin
from guard import GuardError
from support.graphs import ORDERS, save
from support.measuring import attack, clever
from support.outside import shared
from support.scores import assert_gives_logits_back

pytestmark = pytest.mark.slow

X, Y = datasets.load_wine(return_X_y=True)
X = np.float32((X - X.mean(0)) / X.std(0))
FOREST = ensemble.RandomForestClassifier(15, max_depth=3, random_state=0)
MODELS = {
    "logistic": [preprocessing.StandardScaler(), linear_model.LogisticRegression()],
    "polynomial": [
        *(SelectKBest(k=3), preprocessing.PolynomialFeatures(), preprocessing.Normalizer()),
        linear_model.LogisticRegression(),
    ],
    "network": [SimpleImputer(), PCA(4), MLPClassifier(8, random_state=0)],
    "linear svm": [LinearSVC()],
    "bayes": [GaussianNB()],
    "svm": [SVC()],
    "neighbours": [KNeighborsClassifier()],
    "forest": [FOREST],
    "boosting": [ensemble.GradientBoostingClassifier(n_estimators=8, random_state=0)],
}


def exported(steps, y, folder):
    with warnings.catch_warnings(action="ignore"):
        pipeline = (make_pipeline(*steps) if steps[1:] else steps[0]).fit(X, y)
        return pipeline, save(to_onnx(pipeline, X[:1]), folder)


@pytest.mark.parametrize("labels", [Y + 5, np.where(Y == 1, "yes", "no")], ids=["5 to 7", "text"])
@pytest.mark.parametrize("name", MODELS)
def test_examples_change_scikit_learns_own_prediction(tmp_path, name, labels):
    (pipeline, model), x = exported(MODELS[name], labels, tmp_path), X[::15]
    problem = load_problem(model, (X, labels))
    assert problem.accuracy == pipeline.score(X, labels)
    found = attack(model, x, effort="fast")
    assert pipeline.classes_[found["prediction"]].tolist() == pipeline.predict(x).tolist()
    assert np.all(pipeline.predict(found["example"]) != pipeline.predict(x))

    spec = problem.model.spec  # What a sidecar gets back from the scores.
    scores = problem.model.runtime.run(x)[spec.scores_output]
    assert_gives_logits_back(scores, problem.logits[::15], spec.activation)


@pytest.mark.parametrize("norm", ORDERS)
def test_a_forests_margins_are_near_the_exact_ones(tmp_path, norm):
    (_, model), x = exported([FOREST], Y, tmp_path), X[::30]
    found = attack(model, x, norm)
    rows = zip(x, found["prediction"], strict=True)
    ratio = found["margin"] / [exact_forest_margin(model, *row, norm) for row in rows]
    print(f"{norm}: mean {ratio.mean():.3f}, worst {ratio.max():.3f}")
    assert ratio.min() > 0.999
    assert ratio.mean() < 1.05
    assert attack(model, x[2:3], norm)["margin"][0] == pytest.approx(found["margin"][2], rel=1e-3)


def test_a_forests_frozen_features_stay_and_clever_is_refused():
    model, x = shared("models/sklearn_rf_iris.onnx"), np.float32(datasets.load_iris().data[::25])
    found = attack(model, x, scale="std", freeze=[0, 1], bounds=(0, 8))
    np.testing.assert_array_equal(found["example"][:, :2], x[:, :2])
    with pytest.raises(GuardError, match="CLEVER needs gradients"):
        clever(model, x)


def test_where_a_forests_votes_are_unanimous_the_pseudo_margin_reads_the_input():
    rng = np.random.default_rng(0)
    x = rng.choice(datasets.load_iris().data, 800) + rng.normal(0, 0.1, (800, 4))
    model = shared("models/sklearn_rf_iris.onnx")
    report = calibration.calibrate(model, x, eps=0.3, effort="fast", scorer="pseudo").report
    assert (report.features_tensor, report.gradients) == ("float_input", "none")
    assert report.scorers["pseudo"].auroc > report.scorers["logit"].auroc + 0.05
