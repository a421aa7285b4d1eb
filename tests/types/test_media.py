import base64
import contextlib
import io
import wave

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import ConfigError, MediaPart, TextPart
from perdure.types.media import decode_text, parse_part, sniff


def silence():
    with io.BytesIO() as file:
        with wave.open(file, "wb") as audio:
            audio.setparams((1, 2, 8000, 0, "NONE", ""))
            audio.writeframes(bytes(16))
        return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


PNG, PDF, WAV = b"\x89PNG\r\n\x1a\n\xff\xfe\xfd\xfc\xfb", b"%PDF-1.7\n", silence()
PNG_URL = f"data:image/png;base64,{b64(PNG)}"
IMAGE = MediaPart("image/png", PNG)


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (PNG, "image/png"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "image/jpeg"),
        (b"GIF89a\1\0", "image/gif"),
        (b"RIFF\n\0\0\0WEBPVP8 ", "image/webp"),
        (b"\0\0\0\x18ftypheic", "image/heic"),
        (PDF, "application/pdf"),
        (WAV, "audio/wav"),
        (b"ID3\4\0", "audio/mpeg"),
        (b"\xff\xfb\x90\x64", "audio/mpeg"),
        (b"OggS\0\2", "audio/ogg"),
        (b"fLaC\0\0\0\x22", "audio/flac"),
        (b"", None),
        (b"BMW sales rose", None),
        (b"ID3 tags hold titles", None),
        (b"see %PDF-1.7", None),
        (b"RIFF\0\0\0\0AVI ", None),
        ("text".encode("utf-16"), None),
    ],
)
def test_signatures(data, media_type):
    assert sniff(data) == media_type


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_read_however_it_was_saved(encoding):
    assert decode_text("Un café à 3 €\r\n".encode(encoding)) == "Un café à 3 €\r\n"


@pytest.mark.parametrize("data", [bytes(range(256)), b"\0\1\2", b"\xde\xad\xbe\xef", b"\x1f\x8b\x08", b"\xff\xfe\xfd"])
def test_other_bytes_are_not_text(data):
    assert decode_text(data) is None


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "text", "content": "hi"}, TextPart("hi")),
        ({"type": "text", "text": "hi"}, TextPart("hi")),
        ({"type": "input_text", "text": "hi"}, TextPart("hi")),
        ({"type": "image_url", "url": "https://a.test/1"}, MediaPart("image/*", url="https://a.test/1")),
        (
            {"type": "image_url", "url": "http://a.test/x.JPG?v=1"},
            MediaPart("image/jpeg", url="http://a.test/x.JPG?v=1"),
        ),
        ({"type": "image_url", "url": "https://a.test/x.pdf"}, MediaPart("image/*", url="https://a.test/x.pdf")),
        ({"type": "image_url", "url": PNG_URL}, IMAGE),
        ({"type": "image_url", "url": PNG_URL.replace("png", "jpeg")}, IMAGE),
        ({"type": "image_url", "url": PNG_URL.rstrip("=").replace("/v", "_v\n")}, IMAGE),
        ({"type": "image_url", "image_url": {"url": PNG_URL, "detail": "low"}}, IMAGE),
        ({"type": "input_image", "image_url": PNG_URL, "file_id": None}, IMAGE),
        ({"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}}, MediaPart("audio/wav", WAV)),
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}}, MediaPart("audio/mpeg", bytes(3))),
        (
            {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{b64(PDF)}", "filename": "a.pdf"}},
            MediaPart("application/pdf", PDF, filename="a.pdf"),
        ),
        ({"type": "input_file", "file_data": b64(PDF)}, MediaPart("application/pdf", PDF)),
        ({"type": "input_file", "file_url": "https://a.test/1"}, MediaPart("application/pdf", url="https://a.test/1")),
        ({"type": "input_file", "file_data": "data:text/csv,a%2Cb"}, TextPart("a,b")),
    ],
)
def test_parts_in_every_shape(part, expected):
    assert parse_part(part) == expected


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"content": "hi"}, 'with a "type"'),
        ({"type": "text", "text": 1}, "needs a string"),
        ({"type": "video_url", "url": "https://a.test"}, "unknown type 'video_url'"),
        ({"type": "image_url"}, "has no content"),
        ({"type": "input_image", "file_id": "file-1"}, "file_id"),
        ({"type": "image_url", "url": "file:///photo.png"}, "AgentInput.binary"),
        ({"type": "image_url", "url": "data:image/png;base64,@@"}, "not valid base64"),
        ({"type": "image_url", "url": "data:image/png;base64,"}, "no data"),
        ({"type": "input_file", "file_data": "data:application/zip;base64,UEsDBA=="}, "application/zip"),
    ],
)
def test_a_bad_part_is_refused_by_name(part, message):
    with pytest.raises(ConfigError, match=message):
        parse_part(part)


KEYS = st.sampled_from(["text", "url", "image_url", "input_audio", "file", "data", "file_data", "format", "filename"])
STRINGS = st.builds(str.__add__, st.sampled_from(["", "data:", "data:;base64,", "https://["]), st.text(st.characters()))
FIELDS = st.recursive(st.none() | STRINGS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=3)


@settings(max_examples=300)
@given(
    st.sampled_from(["text", "image_url", "input_audio", "file"]) | FIELDS, st.dictionaries(KEYS, FIELDS, max_size=2)
)
def test_any_part_is_parsed_or_refused(kind, fields):
    with contextlib.suppress(ConfigError):
        part = parse_part({"type": kind, **fields})
        assert isinstance(part, TextPart) or part.data or part.url
