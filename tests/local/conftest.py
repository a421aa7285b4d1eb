import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from perdure.models import Local, ModelError, ModelRequest
from perdure.types.messages import Message
from tests.support.needs import missing

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A template with a place for tools, calls and results, in the manner of most recent models.
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


@pytest.fixture(autouse=True)
def local_extra():
    if not all(map(find_spec, ("mistralrs", "huggingface_hub", "jinja2", "tokenizers"))):
        missing("the 'local' extra is not installed")


@pytest.fixture(autouse=True)
def private_shelf(tmp_path, monkeypatch, local_extra):
    """Quantised weights go to a temporary folder, while downloads stay where they are kept between test runs."""
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HOME", constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """mistral.rs's threads spin while they wait for each other, which is slow beside other tests."""
    monkeypatch.setenv("CANDLE_NUM_THREADS", "1")
    monkeypatch.setenv("RAYON_NUM_THREADS", "1")


@pytest.fixture
async def small():
    """A real model of 270 MB, downloaded once and loaded once a process."""
    model = Local(SMALL, max_output_tokens=24)
    try:
        await model.load()
    except ModelError as error:
        if not any(cause in str(error) for cause in ("Cannot download", "HTTP", "HF_HUB_OFFLINE")):
            raise
        missing(str(error))
    return model


@pytest.fixture
def small_folder(small):
    from huggingface_hub import try_to_load_from_cache

    return Path(try_to_load_from_cache(SMALL, "config.json")).parent


@pytest.fixture
def copy(small_folder, tmp_path):
    """The small model in a folder that a test may change."""
    folder = tmp_path / "my model"
    folder.mkdir()
    for path in small_folder.iterdir():
        (folder / path.name).symlink_to(path)
    return folder


def fake_files(**changes):
    """The files of a model whose weights are never read. None leaves one out."""
    files = {
        "config.json": '{"max_position_embeddings": 2048}',
        "tokenizer.json": "{}",
        "tokenizer_config.json": json.dumps({"chat_template": TOOL_TEMPLATE}),
        "model.safetensors": "0" * 3_000_000,
        **changes,
    }
    return {name: text.encode() for name, text in files.items() if text is not None}


def question(text, **options):
    return ModelRequest([Message.user(text)], **options)


async def ask(model, request):
    *deltas, reply = [event async for event in model.stream(request)]
    return deltas, reply
