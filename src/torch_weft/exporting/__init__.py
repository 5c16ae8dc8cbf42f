"""`export`: a model as StableHLO with its weights."""
