"""Data quality checks: label errors, target leakage, outliers and near duplicates.

audit.py            combines the checks into a data frame and a list of findings
label_errors.py     label error scores, and columns that leak the target
outliers.py         k-NN outlier scores after robust whitening, and the cells that cause them
near_duplicates.py  exact and near duplicates, by record linkage
spill_tree.py       approximate all-rows search, which the checks use on large tables
"""
