"""The Gaussian process of ``posterior`` as scikit-learn estimators."""
