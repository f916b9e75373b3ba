"""The piecewise JSON reader against the standard library's, with pieces of a few bytes."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfright.protocol.errors import RequestError
from selfright.server.http import json_body

awkward_text = st.text('"\\[]{},é a', max_size=8)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | awkward_text,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(awkward_text, inner, max_size=4),
    max_leaves=20,
)


def depth_and_items(value):
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    measures = [depth_and_items(item) for item in inner]
    return 1 + max((d for d, _ in measures), default=0), 1 + sum(n for _, n in measures)


@given(documents, st.integers(1, 9), st.sampled_from([None, 1]))
def test_any_document_is_read_and_measured_exactly(document, piece, indent):
    body = b" " + json.dumps(document, indent=indent, ensure_ascii=False).encode() + b"\n"
    depth, items = depth_and_items(document)
    with mock.patch.object(json_body, "_PIECE", piece):
        assert json_body.parse_json(body, depth, items) == document
        with pytest.raises(RequestError, match="--max-json-depth"):
            json_body.parse_json(body, depth - 1, items)
        with pytest.raises(RequestError, match="--max-json-items"):
            json_body.parse_json(body, depth, items - 1)


def test_equal_ids_in_a_long_array_share_an_object_and_other_numbers_keep_their_types():
    ids, others = [1000, 70_000] * 100_000, [1, 1.0, True, None, -1]
    parsed = json_body.parse_json(json.dumps({"a": ids, "b": ids + others}).encode(), 8, 8)
    assert parsed["a"] == ids and len(set(map(id, parsed["a"]))) == 2
    assert repr(parsed["b"][-5:]) == repr(others)


@given(documents, st.integers(1, 9), st.data())
def test_a_damaged_document_is_refused_unless_it_is_still_json(document, piece, data):
    body = bytearray(json.dumps(document).encode())
    body[data.draw(st.integers(0, len(body) - 1))] = data.draw(st.sampled_from(b',:"[]{} 0\xff'))
    with mock.patch.object(json_body, "_PIECE", piece):
        try:
            expected = json.loads(body.decode())
        except ValueError:
            with pytest.raises(RequestError):
                json_body.parse_json(bytes(body), 256, 1000)
        else:
            assert json_body.parse_json(bytes(body), 256, 1000) == expected
