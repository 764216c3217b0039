"""One interface to whatever model a user brings. Strategies see nothing else of it.

``Model`` wraps the estimator, and ``Pool`` holds its checked answers about one set of rows.
``Outputs`` and its subclasses get those answers from each kind of estimator.
"""
