"""Amazon Bedrock. botocore finds the region and the credentials, and signs. Everything here blocks."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult

from perdure.models.options import check_place, from_environment
from perdure.types.errors import ModelError, describe, missing_extra

_PROFILE = r"arn:|(global|us|us-gov|eu|apac|jp|au|ca|in)\."  # only the runtime host serves these
_HOST = r"bedrock-(?:mantle|runtime|runtime-fips)\.([a-z0-9-]+)\."


class Bedrock:
    remedy = "Check the AWS credentials and what they may do, or set AWS_BEARER_TOKEN_BEDROCK."

    def __init__(self, model: str, region: str | None) -> None:
        self._is_runtime = bool(re.match(_PROFILE, model))
        self._region = region
        self._lock = threading.Lock()  # a botocore session is not safe for threads

    def locate(self, address: SplitResult) -> SplitResult:
        if address.netloc:
            self._is_runtime = "bedrock-runtime" in address.netloc
            self._region = self._region or ((host := re.search(_HOST, address.netloc)) and host[1]) or None
            return address
        if not self._is_runtime:
            return address._replace(scheme="https", netloc=f"bedrock-mantle.{self._find_region()}.api.aws")
        host_name = f"bedrock-runtime.{self._find_region()}.amazonaws.com"
        return SplitResult("https", host_name, "/openai/v1" if address.path == "/v1" else address.path, "", "")

    def sign(self, url: str, body: bytes) -> dict[str, str]:
        region = self._find_region()
        with _explained():
            from botocore.auth import SigV4Auth
            from botocore.awsrequest import AWSRequest

            with self._lock:
                credentials = self._session.get_credentials()
            if credentials is None:
                raise ModelError("there are no AWS credentials.", "auth")
            request = AWSRequest("POST", url, data=body)
            service = "bedrock" if self._is_runtime else "bedrock-mantle"
            SigV4Auth(credentials.get_frozen_credentials(), service, region).add_auth(request)  # renews them if due
        return {name.lower(): value for name, value in request.headers.items()}

    def _find_region(self) -> str:
        region = self._region or from_environment(("AWS_REGION", "AWS_DEFAULT_REGION"))
        if not region:
            with _explained(), self._lock:
                region = self._session.get_config_variable("region")
        if not region:
            raise ModelError("there is no AWS region. Set AWS_REGION, or pass region.")
        self._region = check_place("The AWS region", region)
        return self._region

    @cached_property
    def _session(self) -> Any:
        import botocore.session

        return botocore.session.Session()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        from botocore import exceptions
    except ImportError:
        raise missing_extra("bedrock", "Signing in to Bedrock with AWS credentials") from None
    try:
        yield
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise ModelError(f"cannot get AWS credentials: {describe(error)}", "connection") from None
    except (exceptions.BotoCoreError, exceptions.ClientError, RuntimeError, OSError, ValueError) as error:
        raise ModelError(f"cannot get AWS credentials: {describe(error).rstrip('.')}.", "auth") from None
