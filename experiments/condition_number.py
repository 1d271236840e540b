"""Recovery against the condition number: 200 x 200, rank 5, two entries per degree of freedom.

Writes condition_number.csv and condition_number.png.
"""

from collections.abc import Sequence
from functools import partial

from _matrices import make_ill_conditioned_problem, parse_trial_options, plot_recovery, run_trials
from _script import save_table_and_figure


def main(argv: Sequence[str] | None = None) -> None:
    arguments, committed = parse_trial_options(__doc__, argv, seeds=5)
    cases = [{"condition": 10.0**power} for power in range(2 if arguments.quick else 6)]
    table = run_trials(
        arguments,
        cases,
        partial(make_ill_conditioned_problem, 30 if arguments.quick else 200, oversampling=2),
    )
    print(table.pivot(index="method", columns="condition", values="recovered").round(2).to_string())
    figure = plot_recovery(table, "condition", "Condition number")
    save_table_and_figure(table, figure, "condition_number", arguments.out, committed=committed)


if __name__ == "__main__":
    main()
