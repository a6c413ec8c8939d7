"""Parsing strings as numbers, dates, booleans, labels and missing values.

Files and data frames both go through `ColumnParser`, so a table has the same values from either source.
"""
