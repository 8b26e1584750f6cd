"""How to reach a bucket: the AWS_* variables first, then the profile in ~/.aws."""

import os
from datetime import timedelta
from typing import Any

import boto3
from botocore.config import Config
from obstore.auth.boto3 import Boto3CredentialProvider
from obstore.store import S3Store

RETRIES: Any = {
    # From 3 s in all, and about 20 s as a rule, which outlasts S3's SlowDown and R2's limit of
    # one write a second to a key.
    "max_retries": 12,
    "backoff": {
        "init_backoff": timedelta(seconds=0.25),
        "max_backoff": timedelta(seconds=3),
        "base": 3,
    },
    # Several times a request's own limit, or one that stalls would never be tried again.
    "retry_timeout": timedelta(seconds=100),
}
# A stall ends a request, and a slow link does not.
TIMEOUTS = {"read_timeout": "30s", "timeout": "10min"}
# Given any client option, obstore ignores the variables of them all.
CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "timeout",
    "user_agent",
)
# boto3 renews what expires within ten minutes.
CREDENTIAL_LIFE = timedelta(minutes=10)


class S3Settings:
    def __init__(self) -> None:
        self._session = boto3.Session(region_name=_variable("AWS_REGION"))
        self._endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")

    def store(self, bucket: str, prefix: str) -> S3Store:
        config: Any = {}
        credentials, endpoint = None, self._endpoint
        if self._session.available_profiles:
            if self._session.get_credentials():
                credentials = Boto3CredentialProvider(self._session, ttl=CREDENTIAL_LIFE)
            if self._session.region_name:
                config["region"] = self._session.region_name
            if not endpoint and ".amazonaws.com" not in (url := self.client().meta.endpoint_url):
                endpoint = config["endpoint"] = url
        options: Any = {"allow_http": (endpoint or "").startswith("http://"), **TIMEOUTS}
        options |= {
            name: text for name in CLIENT_OPTIONS if (text := _variable(f"AWS_{name.upper()}"))
        }
        return S3Store(
            bucket,
            prefix=prefix or None,
            config=config,
            client_options=options,
            retry_config=RETRIES,
            credential_provider=credentials,
        )

    def client(self) -> Any:
        """boto3's, for the requests that obstore lacks."""
        config = Config(retries={"mode": "standard"})
        return self._session.client("s3", endpoint_url=self._endpoint, config=config)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
