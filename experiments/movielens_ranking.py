"""Top-10 ranking quality of implicit_als on MovieLens-100K, split u1, compared with the most popular items.

Every rating counts as one interaction, and a user's test items are the relevant ones. Both methods exclude
a user's training items. Put u1.base and u1.test from GroupLens's ml-100k.zip in RANKFILL_DATA/ratings/.
"""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from _data import require_dataset
from _labels import get_column_label
from _script import (
    add_seeds_argument,
    aggregate_seeds,
    build_parser,
    extract_curves,
    is_standard_run,
    load_or_compute,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill import implicit_als, observe, recommend
from rankfill.comparison.curves import Panel, plot_panels

LIST_LENGTH = 10
RANKS = (4, 8, 16, 32, 64)
SCORE_COLUMNS = ["precision_at_10", "recall_at_10", "ndcg_at_10"]


def read_interactions(name: str) -> pd.DataFrame:
    path = require_dataset(f"ratings/{name}", "https://grouplens.org/datasets/movielens/100k/")
    return pd.read_table(path, names=["user", "item"], usecols=[0, 1]).assign(strength=1.0)


def recommend_popular_items(train: pd.DataFrame, users: pd.Index) -> Array:
    """Return for each user the items with the most training interactions, except the user's own."""
    popular_items = train["item"].value_counts().index
    known_items = train.groupby("user")["item"].unique()
    return np.array([popular_items.drop(known_items[user])[:LIST_LENGTH] for user in users])


def score_recommendations(recommendations: Array, relevant_items: pd.Series) -> list[float]:
    """Return the `SCORE_COLUMNS`, averaged over the users."""
    hits = np.array([np.isin(*pair) for pair in zip(recommendations, relevant_items, strict=True)])
    relevant_counts = relevant_items.map(len).to_numpy()
    discounts = 1 / np.log2(np.arange(LIST_LENGTH) + 2)
    ideal_gains = discounts.cumsum()[np.minimum(relevant_counts, LIST_LENGTH) - 1]
    return [hits.mean(), np.mean(hits.sum(axis=1) / relevant_counts), np.mean(hits @ discounts / ideal_gains)]


def measure_ranking(arguments: Namespace) -> pd.DataFrame:
    train = read_interactions("u1.base")
    relevant_items = read_interactions("u1.test").groupby("user")["item"].unique()
    users = relevant_items.index
    observed = observe(train, columns=("user", "item", "strength"))
    popularity_scores = score_recommendations(recommend_popular_items(train, users), relevant_items)
    ranks = RANKS[:2] if arguments.quick else RANKS
    rows = []
    for rank, seed in product(ranks, range(2 if arguments.quick else arguments.seeds)):
        recommendations = recommend(implicit_als(observed, rank, seed=seed), users, LIST_LENGTH)
        rows.append(("implicit_als", rank, *score_recommendations(recommendations, relevant_items)))
    rows += [("popularity", rank, *popularity_scores) for rank in ranks]
    runs = pd.DataFrame(rows, columns=["method", "rank", *SCORE_COLUMNS])
    return aggregate_seeds(runs, ["method", "rank"], SCORE_COLUMNS)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    add_seeds_argument(parser, 5)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, "movielens_ranking", partial(measure_ranking, arguments))
    # The popularity baseline has no rank: the figure repeats it, and the summary has it once.
    summary = table.assign(rank=table["rank"].where(table["method"] != "popularity")).drop_duplicates()
    print(summary.round(4).to_string(index=False, na_rep=""))
    panels = [
        Panel(extract_curves(table, "rank", column), {"xlabel": "Rank", "ylabel": get_column_label(column)})
        for column in SCORE_COLUMNS
    ]
    committed = is_standard_run(parser, arguments)
    figure = plot_panels(panels)
    save_table_and_figure(
        table, figure, "movielens_ranking", arguments.out, committed=committed, summary=summary
    )


if __name__ == "__main__":
    main()
