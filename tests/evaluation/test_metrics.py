import ir_measures
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ir_measures import RR, R, SetR, nDCG
from scipy import stats

from hybrid_rrf.evaluation.metrics import Difference, Judge

ids = st.sampled_from("abcdefghijkl")


@given(
    st.dictionaries(ids, st.integers(0, 4), min_size=1),
    st.lists(ids, min_size=1, unique=True),
    st.integers(1, 14),
)
def test_the_metrics_equal_those_of_ir_measures(grades, ranked, k):
    measures = {"candidate_recall": SetR, "recall": R @ k, "ndcg": nDCG @ k, "mrr": RR @ k}
    run = {id_: -float(rank) for rank, id_ in enumerate(ranked)}
    theirs = ir_measures.calc_aggregate(measures.values(), {"q": grades}, {"q": run})
    for name, [ours] in Judge([grades], k).all([ranked]).items():
        assert ours == pytest.approx(theirs[measures[name]]), name


def test_an_empty_result_scores_zero():
    assert [list(values) for values in Judge([{"a": 1}], 10).all([[]]).values()] == [[0]] * 4


@pytest.mark.parametrize("count", [5, 6, 12, 30, 59, 300, 100_000])
def test_the_interval_equals_scipys(count):
    gains = np.random.default_rng(count).normal(0.1, 0.3, count)
    ours, theirs = Difference.of(gains), stats.ttest_1samp(gains, 0).confidence_interval()
    assert (ours.low, ours.high) == pytest.approx(theirs, abs=1e-7)
