"""Measure the coverage of 90% prediction intervals and sets, and the audit's precision on flipped labels.

python benchmarks/evidence.py [TABLE ...]
"""

import logging
import sys

import numpy as np
import tables
from accuracy import FOLD_COUNT, load_sample, make_default_model
from sklearn.model_selection import KFold


def measure_coverage(X, y, is_classification):
    """Return the coverage, the mean set size (or interval width in standard deviations), and the novel fraction."""
    is_covered, sizes, is_novel = [], [], []
    for train, test in KFold(FOLD_COUNT).split(X):
        model, queries = make_default_model(X, is_classification).fit(X.iloc[train], y[train]), X.iloc[test]
        is_novel += [explanation.far for explanation in model.explain(queries)]
        if is_classification:
            prediction_sets = model.predict_set(queries, 0.9)
            is_covered += [label in labels for label, labels in zip(y[test], prediction_sets, strict=True)]
            sizes += map(len, prediction_sets)
        else:
            lower, upper = model.predict_interval(queries, 0.9).T
            is_covered.extend((lower <= y[test]) & (y[test] <= upper))
            sizes.extend((upper - lower) / y.std())
    return np.mean(is_covered), np.mean(sizes), np.mean(is_novel)


def measure_audit_precision(X, y):
    """Flip 5% of the labels `y`, and return the precision of the audit's top 5% of rows."""
    rng = np.random.default_rng(0)
    flipped_indices = rng.choice(len(y), len(y) // 20, replace=False)
    y_noisy = y.copy()
    y_noisy[flipped_indices] = (y[flipped_indices] + rng.integers(1, y.max() + 1, len(flipped_indices))) % (y.max() + 1)
    return np.isin(
        make_default_model(X, True).fit(X, y_noisy).audit()["row"][: len(flipped_indices)], flipped_indices
    ).mean()


def main():
    logging.getLogger("nearkin").setLevel(logging.ERROR)
    print("| Table | Covered | Size | Far |\n|---|---|---|---|")
    for name in sys.argv[1:] or tables.list_accuracy_suite():
        print("| {} | {:.1%} | {:.2f} | {:.1%} |".format(name, *measure_coverage(*load_sample(name))), flush=True)
    precision = measure_audit_precision(*tables.load_table("pendigits")[:2])
    print(f"\npendigits: {precision:.1%} of the top suspects were flipped")


if __name__ == "__main__":
    main()
