"""The files that a review writes."""

from pathlib import Path

import pytest

from nerp.classifier.review.item import ReviewItem
from nerp.classifier.review.output import check_replaceable, write_review
from nerp.errors import NerpError


def test_edited_csv_is_not_replaceable():
    out = Path("review.csv")
    write_review([ReviewItem("a.png", "a.png", None, "=ant", 0.5, "Reason.", ())], ["=ant", "bee"], out)
    assert out.read_text() == f"path,label,suggestion,reason\n{Path('a.png').absolute()},,'=ant,Reason.\n"
    check_replaceable(out)
    out.write_text(out.read_text().replace(",,", ",bee,"))
    with pytest.raises(NerpError, match="may contain edited labels"):
        check_replaceable(out)
