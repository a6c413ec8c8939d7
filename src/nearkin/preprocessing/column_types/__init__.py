"""The column types. To add one, write a module with a subclass of `Column`, and append that to `COLUMN_TYPES`.

A column has one value per row, but its `Encoding` may map that to any number of coordinates. One encoding handles all
the columns that use it, so it can also combine them.
"""

from nearkin.preprocessing.column_types.base import Column
from nearkin.preprocessing.column_types.categorical import CategoryColumn, OrderedColumn
from nearkin.preprocessing.column_types.datetime import DateColumn
from nearkin.preprocessing.column_types.geo import GeoCoordinateColumn
from nearkin.preprocessing.column_types.numeric import BooleanColumn, NumberColumn
from nearkin.preprocessing.column_types.text import TextColumn
from nearkin.preprocessing.column_types.vector import EmbeddingColumn, SparseColumn

# A column gets the last type that accepts it. This is also the order of the coordinates, so add new types last.
COLUMN_TYPES: list[type[Column]] = [
    NumberColumn,
    BooleanColumn,
    DateColumn,
    OrderedColumn,
    CategoryColumn,
    GeoCoordinateColumn,
    TextColumn,
    EmbeddingColumn,
    SparseColumn,
]
