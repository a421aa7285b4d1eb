import pytest

from tests.compaction.long_run import CORPORA, counter, long_run
from tests.support.needs import missing


@pytest.fixture(autouse=True)
def tokenizer():
    try:
        counter()
    except OSError as error:
        missing(f"the tokenizer cannot be downloaded: {error}")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("corpus", CORPORA)
async def test_two_thousand_turns_fit_a_small_window(corpus):
    run = await long_run(corpus, 2_000)
    assert (run.answer, run.overflows, len(run.counts)) == ("done", 0, 2_001)
    assert run.summaries > 1
    assert run.share_within_a_tenth(1) >= 0.95


@pytest.mark.parametrize("stated", [128_000, None])
@pytest.mark.parametrize("corpus", CORPORA)
async def test_an_overstated_or_unknown_window_is_learnt(corpus, stated):
    run = await long_run(corpus, 150, stated=stated)
    assert run.answer == "done"
    assert 1 <= run.overflows <= 3
