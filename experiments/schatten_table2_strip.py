"""Table 2 of Zhang et al. (2016): the spread of PSNR over ten masks, on the image Strip."""

from collections.abc import Sequence

from _schatten import STRIP_IMAGE
from _schatten_stability import STRIP_MISSING_PERCENTS, write_stability_table


def main(argv: Sequence[str] | None = None) -> None:
    write_stability_table(STRIP_IMAGE, STRIP_MISSING_PERCENTS, "schatten_table2_strip", __doc__, argv)


if __name__ == "__main__":
    main()
