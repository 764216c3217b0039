"""Does CoreLog's shortlist pick as well as its exact scores? On real committees of 77 classes.

    python benchmarks/shortlist.py DATA

DATA holds banking77/train.csv.gz and test.csv.gz. The exact scores use 100 estimation rows, to be
affordable, and the shortlist is forced on with as few rows as it has at full size.
"""

import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from modal_bemps import ClassifierCommittee, TextEncoder, bemps_corelog, random_sampling
from modal_bemps.experiments import load_dataset
from modal_bemps.scoring import gain

N_SEEDS = 20

data = load_dataset("banking77", data_dir=sys.argv[1], pool_size=1500, test_size=800)
features = PCA(64, random_state=0).fit_transform(TextEncoder().transform(data.X_pool + data.X_test))
X, X_test, y = features[:1500], features[1500:], np.array(data.y_pool)
MODELS = {
    "logistic regressions": ClassifierCommittee(LogisticRegression(C=100), random_state=0),
    "a forest's hard votes": RandomForestClassifier(30, random_state=0),
}
corelog = partial(bemps_corelog, n_estimation=100)
STRATEGIES = {
    "shortlist": corelog,
    "exact": partial(corelog, exact=True),
    "random": random_sampling,
}

with patch.multiple(gain, MAX_EXACT_WORK=0, SHORTLIST_WORK=gain.SHORTLIST_WORK // 8):
    for name, model in MODELS.items():
        accuracies, is_best = {strategy: [] for strategy in STRATEGIES}, []
        for seed in range(N_SEEDS):
            order = np.random.default_rng(seed).permutation(len(y))
            for strategy, pick in STRATEGIES.items():
                known, free = order[:126], order[126:]
                for _ in range(3):
                    model.fit(X[known], y[known])
                    if strategy == "shortlist":
                        best = (
                            corelog(model, X[free], exact=e, random_state=0) for e in (True, False)
                        )
                        is_best.append(np.array_equal(*best))
                    picks = pick(model, X[free], 50, random_state=seed)
                    known, free = np.append(known, free[picks]), np.delete(free, picks)
                accuracies[strategy].append(
                    model.fit(X[known], y[known]).score(X_test, data.y_test)
                )
        points = 100 * pd.DataFrame(accuracies)
        print(f"{name}: the best row in {sum(is_best)} of {len(is_best)}")
        for strategy in STRATEGIES:
            lead = points["shortlist"] - points[strategy]
            half_width = stats.t.ppf(0.975, N_SEEDS - 1) * lead.sem()
            print(
                f"  {strategy}: {points[strategy].mean():.1f} at 276 labels; "
                f"the shortlist is {lead.mean():+.1f} ± {half_width:.1f} above it"
            )
