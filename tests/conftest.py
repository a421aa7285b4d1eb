import os
import signal
import threading
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.chat_server import ChatServer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

PROVIDER_PREFIXES = (
    "OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "AZURE_OPENAI_", "OPENROUTER_", "GROQ_", "DEEPSEEK_", "MISTRAL_",
    "OLLAMA_", "VLLM_", "LLAMA_", "TEMPORAL_", "AWS_", "CLOUD_ML_", "GCLOUD_", "CLOUDSDK_",
)  # fmt: skip
SETTINGS = ("PERDURE_MODEL", "PERDURE_STORE", "PERDURE_TOKEN", "DISPLAY_MODE")

# No test may reach a real provider, in this process or in one that it starts.
for name in list(os.environ):
    if name.startswith(PROVIDER_PREFIXES) or name in SETTINGS:
        del os.environ[name]
# Nor may a cloud's library look for credentials in the user's files, or at a metadata address.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"), os.devnull)

# A shell starts a background job with SIGINT ignored, which the processes that tests send Ctrl-C to would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN and threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_data_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))


@pytest.fixture
def serve():
    """`serve(reply, …)` or `serve(function)` starts a `ChatServer` that lasts until the end of the test."""
    with ExitStack() as servers:

        def start(*script, **options):
            return servers.enter_context(ChatServer(script[0] if script and callable(script[0]) else script, **options))

        yield start
