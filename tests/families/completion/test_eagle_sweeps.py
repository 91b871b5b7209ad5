import math
import re
import zlib
from pathlib import Path

import pytest

from icl_lightning.report.results_file import read_results


def drawn_text(pdf):
    """The strings that a PDF's page shows, run together."""
    page = zlib.decompress(re.search(rb"(?s)stream\n(.*?)\nendstream", pdf.read_bytes())[1])
    return b"".join(re.findall(rb"(?s)\((.*?)\)", page))


@pytest.mark.real_figures
def test_the_sweeps(icl):
    assert "missed" in icl("analyze", "eagle", "--size=120", "--max-iterations=80", "--out=sweeps").out
    table = read_results(Path("sweeps/results.csv"))

    def iterations(*key):
        return {float(row.coordinates["setting"]): row.value for row in table if row[:3] == (*key, "iterations")}

    for condition, count in iterations("condition", "eagle").items():
        assert 0 < count - math.log(condition, 1.5) < 7  # The least singular value grows by half at each step.
    assert iterations("condition", "conjugate_gradients")[1e4] == math.inf
    assert list(iterations("diversity", "eagle")) == [1, 0.9, 0.36, 0.04, 0.004]  # Measured on the matrices.
    assert max(iterations("machines", "eagle").values()) < 25
    for name, words in {"sweeps": "sketch rank", "convergence": "relative error"}.items():
        assert words.encode("utf-16-be") in drawn_text(Path(f"sweeps/figures/{name}.pdf"))
    assert "--size must be" in icl("analyze", "eagle", "--size=5", status=2).err
