import pytest

from burnish.curate import convert, query


def test_a_buffers_database_takes_curated_scores(url, tmp_path):
    rows = [{"text": "a", "_scores": {"loss": loss}} for loss in (0.3, float("nan"))]
    for _ in range(2):  # an output that is made again takes the place of its old scores
        convert(rows, tmp_path / "a.jsonl", store=url).output.unlink()
    with pytest.raises(OSError, match=r"read.?only"):
        query(url, "DELETE FROM burnish_scores")
    found = query(url, "SELECT value FROM burnish_scores WHERE name LIKE 'l%' ORDER BY position")
    assert found == [{"value": 0.3}, {"value": None}]
