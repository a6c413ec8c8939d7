"""Compare the default model's loss and time with CatBoost, LightGBM, a random forest and a grid-searched k-NN.

    python benchmarks/accuracy.py [set-aside | tuned-on | large | TABLE ...] [--folds N] [--peers A,B] [--keep FILE]

The peers run with default parameters and take most of the time. With --keep, their results are cached in FILE.
"""

import argparse
import json
import logging
import time
import warnings
from pathlib import Path

import numpy as np
import tables
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from nearkin import AutoKNNClassifier, AutoKNNRegressor

MAX_TABLE_ROWS, FOLD_COUNT = 6000, 3
PARAMETER_GRID = {"n_neighbors": [1, 3, 5, 9, 15, 25, 41], "weights": ["uniform", "distance"], "p": [1, 2]}

# Log-loss clips probabilities to this minimum. Otherwise a single zero would dominate a table's loss.
MIN_PROBABILITY = 1e-3


def load_sample(name):
    return tables.load_table(name, None if name.endswith("-full") else MAX_TABLE_ROWS)


def get_categorical_columns(X):
    return [*X.columns.difference(X.select_dtypes(["number", "bool"]).columns)]


def convert_categoricals(X):
    """Convert the categorical columns of `X` to the category dtype. A missing value is its own category."""
    return X.assign(
        **{
            name: X[name].astype(object).fillna("").astype(str).astype("category")
            for name in get_categorical_columns(X)
        }
    )


def make_encoding_pipeline(X, estimator):
    """Prepend standardization and one-hot encoding to `estimator`. They are fitted once, outside any grid search."""
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            X.columns.difference(get_categorical_columns(X)),
        ),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), get_categorical_columns(X)),
    )
    return make_pipeline(FunctionTransformer(convert_categoricals), encoder, estimator)


def make_default_model(X, is_classification):
    return AutoKNNClassifier() if is_classification else AutoKNNRegressor()


def make_catboost(X, is_classification):
    from catboost import CatBoostClassifier, CatBoostRegressor

    options = {"cat_features": get_categorical_columns(X), "verbose": False, "allow_writing_files": False}
    return make_pipeline(
        FunctionTransformer(convert_categoricals),
        (CatBoostClassifier if is_classification else CatBoostRegressor)(**options),
    )


def make_lightgbm(X, is_classification):
    from lightgbm import LGBMClassifier, LGBMRegressor

    # LightGBM rejects some column names, so they are replaced by indices.
    preprocessor = FunctionTransformer(lambda X: convert_categoricals(X).set_axis(range(X.shape[1]), axis=1))
    return make_pipeline(preprocessor, (LGBMClassifier if is_classification else LGBMRegressor)(verbose=-1))


def make_random_forest(X, is_classification):
    return make_encoding_pipeline(
        X, (RandomForestClassifier if is_classification else RandomForestRegressor)(random_state=0, n_jobs=-1)
    )


def make_grid_search(X, is_classification):
    if is_classification:
        return make_encoding_pipeline(X, GridSearchCV(KNeighborsClassifier(), PARAMETER_GRID, scoring="neg_log_loss"))
    return make_encoding_pipeline(
        X, GridSearchCV(KNeighborsRegressor(), PARAMETER_GRID, scoring="neg_mean_squared_error")
    )


PEERS = {"CatBoost": make_catboost, "LightGBM": make_lightgbm, "Forest": make_random_forest, "Grid": make_grid_search}


def cross_validate_model(make_model, X, y, is_classification, fold_count=FOLD_COUNT):
    """Return the log-loss or RMSE over `fold_count` folds, and the minimum fit and predict times in seconds."""
    losses, fit_seconds, predict_seconds = [], [], []
    for train, test in list(KFold(FOLD_COUNT).split(X))[:fold_count]:
        start_time = time.perf_counter()
        model = make_model(X, is_classification).fit(X.iloc[train], y[train])
        fit_end_time = time.perf_counter()
        predictions = (model.predict_proba if is_classification else model.predict)(X.iloc[test])
        fit_seconds.append(fit_end_time - start_time)
        predict_seconds.append(time.perf_counter() - fit_end_time)
        if is_classification:
            losses.extend(
                -np.log(np.maximum((predictions * (model.classes_ == y[test, None])).sum(axis=1), MIN_PROBABILITY))
            )
        else:
            losses.extend((predictions - y[test]) ** 2)
    return {
        "loss": np.mean(losses) ** (1 if is_classification else 0.5),
        "fit": min(fit_seconds),
        "predict": min(predict_seconds),
    }


def compute_geometric_mean(ratios):
    return np.exp(np.mean(np.log(ratios)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["set-aside"])
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, help=f"number of the {FOLD_COUNT} folds to run")
    parser.add_argument("--peers", type=lambda text: text.split(","), default=[*PEERS])
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("nearkin").setLevel(logging.ERROR)
    cached_results = json.loads(arguments.keep.read_text()) if arguments.keep and arguments.keep.exists() else {}
    peers, results = arguments.peers, []
    headers = ["Table", "Rows", "Loss", *(f"Over {peer}" for peer in peers), "Fit, s", f"{peers[0]}'s", "Predict, ms"]
    print("| " + " | ".join(headers) + " |\n|" + "---|" * len(headers))
    for name in (name for argument in arguments.names for name in tables.get_table_groups().get(argument, [argument])):
        table, keys = load_sample(name), [f"{name} {peer} {arguments.folds}" for peer in peers]
        for key, peer in zip(keys, peers, strict=True):
            cached_results[key] = cached_results.get(key) or cross_validate_model(PEERS[peer], *table, arguments.folds)
        if arguments.keep:
            arguments.keep.write_text(json.dumps(cached_results))
        result = cross_validate_model(make_default_model, *table, arguments.folds)
        peer_results = [cached_results[key] for key in keys]
        results.append(
            [(result["loss"] / peer_result["loss"], result["fit"] / peer_result["fit"]) for peer_result in peer_results]
        )
        cells = [name, f"{len(table.y):,}", f"{result['loss']:.4g}", *(f"{ratio:.3f}" for ratio, _ in results[-1])]
        cells += [f"{result['fit']:.1f}", f"{peer_results[0]['fit']:.1f}", f"{1e3 * result['predict']:.0f}"]
        print("| " + " | ".join(cells) + " |", flush=True)
    for peer, (loss_ratios, fit_time_ratios) in zip(peers, np.transpose(results, (1, 2, 0)), strict=True):
        print(
            f"\nLoss over {peer}'s: geometric mean {compute_geometric_mean(loss_ratios):.3f}, "
            f"median {np.median(loss_ratios):.3f}, at most {loss_ratios.max():.3f}; "
            f"{np.sum(loss_ratios < 1)} wins of {len(loss_ratios)}. "
            f"Fitting time over its own: {compute_geometric_mean(fit_time_ratios):.2f}"
        )


if __name__ == "__main__":
    main()
