"""A Gaussian process on frozen features: the whole posterior, with no training loop.

The axes used throughout:

    n   rows                                 c   classes
    l   labelled rows                        v   views: ways to turn a row into features
    m   inducing rows: the labelled rows, or a sample of them where there are thousands
    u   a sample of the unlabelled rows

``unlabelled`` prepares what needs no labels, with ``readers`` and ``names``. ``classes``,
``multi_label`` and ``numbers`` each add their kind of label, through ``fitting``. ``posterior`` is
the result, and ``estimators`` offers it to scikit-learn.
"""
