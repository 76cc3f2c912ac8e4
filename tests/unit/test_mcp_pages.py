import re
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_run._remote import mcp_pages as pages

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
awkward = st.lists(
    st.sampled_from([b"a", b"\n", b"\0", b'"', b"\xff", "é".encode(), "😀".encode()]), max_size=150
)
outputs = awkward.map(b"".join)
rooms = st.integers(40, 200)


def transcript_of(data, step, **options):
    transcript = pages.Transcript(**options)
    for start in range(0, len(data), step):
        transcript.add(data[start : start + step])
    transcript.add(b"", is_last=True)
    return transcript


def all_pages(transcript, room):
    found = []
    while transcript.unread:
        before = transcript.unread
        found.append(transcript.next_page(room))
        assert pages.size(found[-1]) <= room and transcript.unread < before
    return "".join(found)


@quick
@given(outputs, st.integers(1, 9), rooms, st.integers(1, 300))
def test_pages_fit_and_add_up_however_the_output_came(data, step, room, head):
    with mock.patch.object(pages, "KEPT_HEAD_BYTES", head):
        assert all_pages(transcript_of(data, step), room) == data.decode(errors="replace")


@quick
@given(outputs, st.integers(1, 9), rooms)
def test_what_was_not_kept_is_counted(data, step, room):
    whole = data.decode(errors="replace")
    with mock.patch.multiple(pages, KEPT_HEAD_BYTES=20, KEPT_TAIL_BYTES=30):
        seen = all_pages(transcript_of(data, step), room)
    head, count, tail = re.fullmatch(r"(?s)(.*?)(?:\[(\d+) bytes were not kept]\n(.*))?", seen).groups("")
    assert whole.startswith(head) and whole.endswith(tail) and len((head + tail).encode()) < 90
    assert len((head + tail).encode()) + int(count or 0) == len(whole.encode())


@quick
@given(outputs, st.integers(120, 400))
def test_both_ends_and_the_last_page_fit(data, room):
    whole, transcript = data.decode(errors="replace"), transcript_of(data, 7)
    page = transcript.both_ends(room, 1)
    first, _, last = re.sub(r"\n\[\d+ bytes left out.*]\n", "|", page).partition("|")
    assert pages.size(page) <= room and whole.endswith(last) and first + all_pages(transcript, room) == whole
    page = transcript_of(data, 7).last_page(room)
    assert pages.size(page) <= room and whole.endswith(re.sub(r"\[\d+ bytes skipped]\n", "", page))


def test_a_terminals_output_is_plain_text_wherever_it_was_cut():
    data = "\x1b]0;title\x07\x1b[1;31mré\x1b[0md\r\n10%\r".encode()
    for step in range(1, len(data)):
        assert all_pages(transcript_of(data, step, is_terminal=True), 99) == "réd\n10%\r"
