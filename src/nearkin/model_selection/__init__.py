"""Select a model's hyperparameters by cross-validation: a dataset and a target in, a `Model` out.

train.py               `train_model`, the entry point, and nested cross-validation
scenarios.py           the validation scenarios that a dataset needs
seasonality.py         significance tests for cycles and trends in date columns
ensemble_training.py   the default model: an ensemble of learned metrics
ensemble_selection.py  the ensemble weights, and the gain over the plain k-NN baseline
grid_search.py         the plain model, and running trials on folds
search_space.py        the hyperparameter candidates
split.py               cross-validation folds
refit.py               metric learning and validation after rows are removed
"""
