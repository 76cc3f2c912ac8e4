import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._supervisor.client.capture import HeadAndTail


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(max_size=12), max_size=12), st.integers(0, 40))
def test_what_is_kept_does_not_depend_on_how_it_came(chunks, limit):
    kept, whole = HeadAndTail(limit), b"".join(chunks)
    for chunk in chunks:
        kept.add(chunk)
    head, tail = whole[: (limit + 1) // 2], whole[len(whole) - limit // 2 :]
    assert (kept.value(), kept.is_truncated) == (
        (head + tail, True) if len(whole) > limit else (whole, False)
    )


def test_output_that_comes_in_tiny_pieces_takes_about_its_size():
    kept = HeadAndTail(40_000)
    tracemalloc.start()
    try:
        for _ in range(30_000):
            kept.add(bytes(2))
        assert tracemalloc.get_traced_memory()[0] < 60_000
    finally:
        tracemalloc.stop()
