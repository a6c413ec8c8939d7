"""k-NN imputation of the missing values of a mixed-type table.

imputer.py         selects the columns to impute, fits a model for each on first use, and cross-validates it
column_model.py    the model of one column: two learned metrics, and a stacked ensemble
linear_models.py   Gaussian conditional means for the initial imputation, and Nyström kernel ridge regression
formatting.py      formats imputed values like the rest of their column, and writes them into a copy of the table
"""
