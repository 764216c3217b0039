"""A Gaussian process on frozen features: the whole posterior, with no training loop.

The axes used throughout:

    n   rows                                 c   classes
    l   labelled rows                        v   views: ways to turn a row into features
    m   inducing rows: the labelled rows, or a sample of them where there are thousands
    u   a sample of the unlabelled rows

``unlabelled`` prepares what needs no labels, with ``readers``, ``neighbours``, ``names`` and
``shares``. ``classes``, ``label_sets`` and ``numbers`` each add their kind of label, through
``fitting``, and ``model`` is the result.
"""
