import json
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx

SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 8, "ignore_eos": True}


class Client(httpx.Client):
    def __init__(self, url, key=None, **options):
        super().__init__(base_url=url, timeout=300, trust_env=False, **options)
        if key:
            self.headers["Authorization"] = f"Bearer {key}"

    def call(self, path, **body):
        return self.post(path, json=body).raise_for_status().json()

    def read(self, path):
        return self.get(path).raise_for_status().json()

    def create(self, id):
        return self.call("/v1/sessions", id=id)["id"]

    def turn(self, id, content, key=None, **options):
        body, headers = (
            SAMPLED | options | {"content": content},
            {"Idempotency-Key": key or content},
        )
        return self.post(f"/v1/sessions/{id}/turns", json=body, headers=headers)

    def said(self, id):
        messages = self.read(f"/v1/sessions/{id}")["messages"]
        return [each["content"] for each in messages if each["role"] == "user"]

    def holds(self, id):
        return self.read(f"/v1/sessions/{id}")["resident"]

    @contextmanager
    def unread(self, path, body, held_back=0):
        """A request that lasts as long as the block. Call the result to end it and get its JSON."""
        data, url = json.dumps(body).encode(), self.base_url
        cut, headers = len(data) - held_back, {"Content-Length": str(len(data)), **self.headers}
        with closing(HTTPConnection(url.host, url.port, 300)) as connection:
            connection.request("POST", url.path.rstrip("/") + path, data[:cut], headers)

            def finish():
                connection.send(data[cut:])
                return json.load(connection.getresponse())

            yield finish

    def slow_turn(self, id, content):
        return self.unread(f"/v1/sessions/{id}/turns", SAMPLED | {"content": content}, 1)


def at_listener(address, key=None):
    """A client that goes straight to one replica, as a router's mistake would."""
    return Client(address.url, key, headers=[address.header("", "127.0.0.1")])


def bits(reply):
    return reply["token_ids"], reply["logprobs"]


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
