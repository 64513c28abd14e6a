"""What a grid search costs beside a single fit. The whole search is one run."""

from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

import e2am_track as e2am

e2am.autolog(project="forests")

X, y = load_digits(return_X_y=True)
RandomForestClassifier(200, random_state=0).fit(X, y)
GridSearchCV(RandomForestClassifier(random_state=0), {"max_depth": [6, None], "n_estimators": [50, 200]}, cv=3).fit(
    X, y
)

for run in e2am.load("results/forests"):
    print(f"{run.run_name}: {run.energy_j:.1f} J for {run.samples:,} rows")
