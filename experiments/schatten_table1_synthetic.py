"""Table 1 of Zhang et al. (2016): the spread of PSNR over ten masks, on a 100 x 100 matrix of rank 5."""

from collections.abc import Sequence

from _matrices import make_random_problem
from _schatten_stability import write_stability_table


def main(argv: Sequence[str] | None = None) -> None:
    truth = make_random_problem((100, 100), 5, count=1).truth.to_dense()
    write_stability_table(truth, (50, 60, 70, 80), "schatten_table1_synthetic", __doc__, argv)


if __name__ == "__main__":
    main()
