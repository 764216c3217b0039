"""One interface to whatever model a user brings. Strategies see nothing else of it.

``protocol`` says what can be asked of a model. Our estimators implement it themselves, and
``model.adapt`` gives it to other libraries'. Strategies and the learner use it through
``Model``, for what needs no rows, and ``Pool``, for checked answers about one set of rows.
"""
