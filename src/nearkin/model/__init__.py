"""A fitted model as plain data.

member.py             one ensemble member: an encoder, an optional embedding, a neighbor source and its weightings
scenarios.py          an ensemble and calibration set for each kind of query, and the routing of queries to them
ensemble.py           `Model`: the training rows and the scenarios
metadata.py           the source of each training row, and the inputs to tuning
row_updates.py        adding and removing training rows
cross_validation.py   the calibration set, intervals, label sets and importances of a model, computed on demand
conformal.py          conformal prediction from held-out predictions
importance.py         permutation importance
duplicate_leakage.py  detection of duplicate rows that would leak between folds
output_guard.py       the check that an output path overwrites no data
serialization/        the model file
"""
