"""`export` prints scikit-learn's models as ONNX, with their answers. `check` runs ONNX's checker on models from stdin."""

import base64
import json
import sys

import numpy as np
import onnx


def export():
    from skl2onnx import to_onnx
    from sklearn.cluster import KMeans
    from sklearn.datasets import load_iris
    from sklearn.decomposition import PCA
    from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    iris = load_iris()
    # Noise breaks the ties between neighbours, which the two libraries settle differently.
    flowers = (iris.data + np.random.default_rng(0).normal(0, 0.01, iris.data.shape)).astype(np.float32)
    species = iris.target_names[iris.target]
    reviews = np.array(["Good film", "Bad film", "good and funny", "slow and BAD"] * 8)
    problems = {
        "logistic regression": (make_pipeline(StandardScaler(), PCA(3), LogisticRegression()), flowers, species),
        "binary logistic regression": (LogisticRegression(), flowers, iris.target % 2),
        "random forest": (RandomForestClassifier(5, random_state=0), flowers, iris.target),
        "gradient boosting": (GradientBoostingRegressor(n_estimators=5, random_state=0), flowers, flowers[:, 0]),
        "support vectors": (SVC(probability=True, random_state=0), flowers, species),
        "perceptron": (MLPClassifier([8], solver="lbfgs", max_iter=20, random_state=0), flowers, species),
        "nearest neighbours": (KNeighborsClassifier(3), flowers, iris.target),
        "k-means": (KMeans(3, random_state=0), flowers, None),
        "bag of words": (make_pipeline(CountVectorizer(), MultinomialNB()), reviews, [1, 0] * 16),
    }
    for name, (estimator, x, y) in problems.items():
        estimator.fit(x, y)
        samples = x[::13]
        methods = [method for method in ("predict", "predict_proba") if hasattr(estimator, method)]
        yield {
            "name": name,
            "onnx": base64.b64encode(to_onnx(estimator, x[:1]).SerializeToString()).decode(),
            "samples": samples.tolist(),
            "answers": [getattr(estimator, method)(samples).ravel().tolist() for method in methods],
        }


def check():
    for text in json.load(sys.stdin):
        try:
            onnx.checker.check_model(base64.b64decode(text), full_check=True)
            yield None
        except Exception as error:
            yield str(error)


json.dump(list({"export": export, "check": check}[sys.argv[1]]()), sys.stdout)
