"""A reference implementation of k-NN voting, row by row in exact fractions. It imports nothing from nearkin."""

import math
from fractions import Fraction


def compute_distance(a, b, metric):
    differences = [abs(float(x) - float(y)) for x, y in zip(a, b, strict=True)]
    return sum(differences) if metric == "manhattan" else math.sqrt(sum(d * d for d in differences))


def compute_row_weights(distances, k, weights, ties):
    """Return each neighbor's weight, summing to 1. `distances` maps each eligible row to its distance."""
    order = sorted(distances, key=lambda row: (distances[row], row))
    if ties == "first":
        votes = dict.fromkeys(order[:k], Fraction(1))
    else:
        kth_distance = distances[order[k - 1]]
        tied = [row for row in order if abs(distances[row] - kth_distance) <= 1e-9 * kth_distance]
        nearer = [row for row in order if distances[row] < kth_distance and row not in tied]
        votes = dict.fromkeys(nearer, Fraction(1)) | dict.fromkeys(tied, Fraction(k - len(nearer), len(tied)))
    if weights == "distance":
        exact_matches = {row: vote for row, vote in votes.items() if distances[row] == 0}
        votes = exact_matches or {row: vote / Fraction(distances[row]) for row, vote in votes.items()}
    total = sum(votes.values())
    return {row: vote / total for row, vote in votes.items()}


def iter_query_distances(X, Q, metric):
    """Yield, per query, a map from eligible rows to distances. If `Q` is None, each row of `X` is left out in turn."""
    for i, query in enumerate(X if Q is None else Q):
        yield {row: compute_distance(query, X[row], metric) for row in range(len(X)) if Q is not None or row != i}


def regress(X, y, Q, k, weights="uniform", ties="fair", metric="euclidean"):
    """Return the predicted value for each query."""
    return [
        float(
            sum(
                weight * Fraction(float(y[row]))
                for row, weight in compute_row_weights(distances, k, weights, ties).items()
            )
        )
        for distances in iter_query_distances(X, Q, metric)
    ]


def classify(X, y, Q, k, weights="uniform", ties="fair", metric="euclidean"):
    """Return the predicted labels and the class probabilities."""
    classes = sorted(set(y))
    labels, probabilities = [], []
    for distances in iter_query_distances(X, Q, metric):
        neighbors = compute_row_weights(distances, k, weights, ties)
        votes = {label: float(sum(w for row, w in neighbors.items() if y[row] == label)) for label in classes}
        tied = [label for label in classes if votes[label] >= max(votes.values()) * (1 - 1e-12)]
        if ties == "fair":
            min_distances = {label: min(distances[row] for row in neighbors if y[row] == label) for label in tied}
            tied = [label for label in tied if min_distances[label] <= min(min_distances.values()) * (1 + 1e-9)]
        labels.append(tied[0])
        probabilities.append(list(votes.values()))
    return labels, probabilities
