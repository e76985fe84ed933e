"""scikit-learn pipelines as skl2onnx converts them by default, with ZipMap and string labels."""

import jax
import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import ensemble, impute, linear_model, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import onnx2jax
from tests.models import assert_close, onnxruntime, rng
from tests.padded import check_padded

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

X = rng.standard_normal((80, 4)).astype(np.float32)
TARGET = X[:, 0] + X[:, 1] * X[:, 2]
NAMES = np.array(["low", "high", "top"])
TWO, THREE = NAMES[np.digitize(TARGET, [0])], NAMES[np.digitize(TARGET, [-0.5, 0.5])]
CLASSIFIERS = [
    ensemble.RandomForestClassifier(7, random_state=0),
    ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
    linear_model.LogisticRegression(),
    svm.SVC(),
    svm.SVC(probability=True, random_state=0),
]


def check_pipeline(estimator, x, y=None, **options):
    model = to_onnx(estimator.fit(x, y), x[:1], **options)
    loaded = onnx2jax.load(model)
    for got, want in zip(loaded.run({"X": x}).values(), onnxruntime(model, {"X": x}), strict=True):
        if isinstance(want, list):
            got, want = ([[row[key] for key in want[0]] for row in rows] for rows in (got, want))
        assert_close(got, want)
    return model


@pytest.mark.parametrize("y", [TWO, THREE], ids=["binary", "multiclass"])
@pytest.mark.parametrize("classifier", CLASSIFIERS, ids=lambda classifier: type(classifier).__name__)
def test_classifiers(classifier, y):
    check_pipeline(make_pipeline(preprocessing.StandardScaler(), classifier), X, y)


@pytest.mark.parametrize(
    "regressor", [ensemble.GradientBoostingRegressor(n_estimators=5), svm.SVR()], ids=str
)
def test_regressors_after_an_imputer(regressor):
    check_pipeline(make_pipeline(impute.SimpleImputer(), regressor), np.where(X > 1.5, np.nan, X), TARGET)


def test_an_imputer_by_neighbours_is_padded():
    """Its file has a branch that cannot run, for a row with no value at all."""
    x = X[:20, :2].copy()
    x[::3, 0] = x[1::3, 1] = np.nan
    model = to_onnx(impute.KNNImputer(n_neighbors=3).fit(x), x[:1])
    check_padded(model, {"X": x[:5]}, {"X": {0: 8}})


@pytest.mark.parametrize("x", [np.stack([TWO, THREE], 1).astype(object), (X[:, :2] * 2).astype(np.int64)])
def test_encoders(x):
    columns = [("hot", preprocessing.OneHotEncoder(), [0]), ("ordinal", preprocessing.OrdinalEncoder(), [1])]
    check_pipeline(make_pipeline(ColumnTransformer(columns), linear_model.Ridge()), x, TARGET)


def test_text():
    texts = np.array(["The cat sat down.", "A dog, the DOG!", "", "cat and dog sat; the end"], object)
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), stop_words=["the"])
    pipeline = make_pipeline(vectorizer, linear_model.LogisticRegression())
    check_pipeline(pipeline, texts, ["cat", "dog", "cat", "dog"], options={id(vectorizer): {"locale": "C"}})


def test_probabilities_jit_when_the_labels_and_maps_are_cut_off():
    forest = CLASSIFIERS[0].fit(X, THREE)
    model = onnx2jax.load(to_onnx(forest, X[:1]), outputs=["probabilities"])
    assert_close(jax.jit(model)(X), forest.predict_proba(X))
