from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.orchestrator.tokenizer.detokenizer import Detokenizer
from kimi_launch.orchestrator.tokenizer.stop_strings import StopFilter
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary

quick = settings(derandomize=True, deadline=None, database=None)


@quick
@given(st.binary() | st.text().map(str.encode), st.integers(1, 5))
def test_pieces_add_up_to_the_text_decoded_whole(data, width):
    tokens = [data[start : start + width] for start in range(0, len(data), width)]
    detokenizer = Detokenizer(Vocabulary(tokens))
    text = "".join(map(detokenizer.add, range(len(tokens)))) + detokenizer.flush()
    assert text == data.decode(errors="replace")


@quick
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_is_cut_where_a_search_of_everything_so_far_would_cut_it(pieces, stops):
    stop_filter, seen, passed = StopFilter(stops), "", ""
    for piece in pieces:
        seen += piece
        passed += stop_filter.add(piece)
        if matches := [seen.index(stop) for stop in stops if stop in seen]:
            assert stop_filter.matched
            assert passed + stop_filter.add("a") + stop_filter.flush() == seen[: min(matches)]
            return
        held = seen.removeprefix(passed)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert not stop_filter.matched
    assert passed + stop_filter.flush() == seen
