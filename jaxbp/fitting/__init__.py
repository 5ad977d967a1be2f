"""From a table to a model that predicts, with no settings to choose."""

from jaxbp.fitting.cross_validation import Evaluation, cross_validate
from jaxbp.fitting.fit import fit
from jaxbp.fitting.model import Answers, Model

__all__ = ["Answers", "Evaluation", "Model", "cross_validate", "fit"]
