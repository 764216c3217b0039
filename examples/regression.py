"""Predicting a number from few labels: BEMPS against random picks. It takes seconds.

The data are scikit-learn's 442 diabetes patients (Efron, Hastie, Johnstone and Tibshirani 2004).
"""

from sklearn.datasets import load_diabetes
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

from modal_bemps import ActiveLearner, FewShotRegressor, bemps_coremse, random_sampling

X, y = load_diabetes(return_X_y=True, as_frame=True)
X_pool, X_test, y_pool, y_test = train_test_split(X, y, random_state=0)

for strategy in (bemps_coremse, random_sampling):
    learner = ActiveLearner(FewShotRegressor(unlabelled=X_pool, random_state=0), strategy)
    pool = X_pool
    for _ in range(5):
        _, batch = learner.query(pool, n_instances=10)
        learner.teach(batch, y_pool[batch.index])
        pool = pool.drop(batch.index)
        error = root_mean_squared_error(y_test, learner.predict(X_test))
        print(f"{strategy.__name__}, {len(learner.y_training)} labels: RMSE {error:.1f}")
