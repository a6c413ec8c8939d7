"""From queries to predictions. Every estimator, and model selection, takes the same three steps.

    source.py         a neighbor source finds each query's k nearest rows, and all rows tied with the k-th
    weights.py        a weighting assigns a weight to each of those rows
    aggregation.py    the prediction is the weighted sum of their targets

Identical rows pass through all three steps as one *group*, so the cost does not depend on their count. Only the last
step needs a target. `neighborhoods.py` defines the records passed between the steps, and `precomputed.py` a source for
external distances. `lof.py` computes local outlier factors, and `table_index.py` searches a table with no target.
"""
