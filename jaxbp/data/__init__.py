"""Data to train on."""

from jaxbp.data.bundled import iris, xor
from jaxbp.data.dataset import Dataset, Origin, Schema
from jaxbp.data.labels import one_hot
from jaxbp.data.limits import TableError
from jaxbp.data.preparation import Preparation
from jaxbp.data.tables import Rows, read_rows, read_table

__all__ = [
    "Dataset",
    "Origin",
    "Preparation",
    "Rows",
    "Schema",
    "TableError",
    "iris",
    "one_hot",
    "read_rows",
    "read_table",
    "xor",
]
