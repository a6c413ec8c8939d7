"""Convert table columns to coordinates.

    cells --parsing/--> a typed polars series --column_types/--> values, in a `Dataset` --encoder.py--> coordinates

A *cell* is a raw input, and a *value* is the float64 that a model stores for it. `schema_inference.py` infers the type
and format of each training column, and `queries.py` parses queries with that schema. Files reach those two modules
through `nearkin.io`, and data frames and arrays through `dataframes.py`.
"""
