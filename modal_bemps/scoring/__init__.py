"""Scores from votes. Tensors in, tensors out, on any device, in blocks of bounded memory.

The names and axes used throughout:

    P[n, e, c]   the votes: member e's probability of class c at candidate row n
    R[j, e, c]   the same members' votes at row j of the estimation pool
    m[n, c]      the mean of P over members;  D = P - m
    r[j, c]      the mean of R over members;  V = R - r
    y            a label that row n might get

Labelling row n as y reweights member e by ``P[n, e, y]``, which moves the prediction at j from
``r[j]`` to ``q[n, j, y]``. Nothing is retrained. For a convex function G,

    gain[n, j] = sum_y m[n, y] G(q[n, j, y]) - G(r[j])        score[n] = mean_j gain[n, j]

With several labels per row, the votes are P[n, e, l, 2]: each label is a question with two
classes, and a row's gain is the sum over its labels.

Subtracting G(r) cancels nearly every digit when members nearly agree, so the built-in rules
work from the deviations D and V instead.
"""
