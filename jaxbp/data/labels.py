"""Class labels as network targets."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def encode_labels(labels: ArrayLike) -> tuple[NDArray[np.intp], NDArray]:
    """Return each label's class index, and the sorted classes.

    Labels are mapped by value, so 1..3, ±1 and strings all work.
    """
    values = np.asarray(labels)
    if values.ndim != 1:
        raise ValueError(f"labels must be one value per row, but their shape is {values.shape}")
    missing = np.flatnonzero(values != values)
    if missing.size:
        raise ValueError(f"labels[{missing[0]}] is NaN; drop the rows that have no label")
    classes, indices = np.unique(values, return_inverse=True)
    return indices, classes


def one_hot(labels: ArrayLike) -> NDArray[np.float32]:
    """Return `[rows, classes]` targets, with one column per distinct label in sorted order."""
    indices, classes = encode_labels(labels)
    return (indices[:, None] == np.arange(len(classes))).astype(np.float32)
