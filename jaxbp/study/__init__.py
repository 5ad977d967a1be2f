"""Studies: seeds × settings × folds in one call."""

from jaxbp.evaluation.ensembles import Prediction
from jaxbp.evaluation.scores import CrossValidation
from jaxbp.study.study import Study
from jaxbp.study.sweep import sweep

__all__ = ["CrossValidation", "Prediction", "Study", "sweep"]
