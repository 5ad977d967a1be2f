"""What `sweep` and `fit` both need to judge networks: splits of the rows, scores, ranking and ensembles."""
