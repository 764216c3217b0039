"""A Gaussian process on frozen features: the whole posterior, with no training loop.

The axes in the shape comments:

    n   rows                                 c   classes, or labels
    l   labelled rows                        v   views: ways to turn a row into features
    h   held-out rows: the first few thousand labelled ones, each left out in turn to calibrate
    m   inducing rows: the labelled rows, or a sample of them where there are thousands
    u   a sample of the unlabelled rows      d   feature columns

A fit goes through the modules in this order:

1. ``unlabelled`` computes what needs no labels: the ``features``, and the prior from the ``names``.
2. ``classes``, ``multi_label`` or ``numbers`` fits a ``gaussian_process`` to its kind of label.
   ``classes`` also uses ``calibration``.
3. ``posterior`` is the result. ``estimators`` offers it to scikit-learn, and ``saving`` stores it.

For a tagger each word is a row: ``tags`` fits the process, ``chain`` joins a sentence's words, and
``tagger`` is the estimator.
"""
