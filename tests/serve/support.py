import base64
import io
import json
import socket
import time
from contextlib import contextmanager

import openai
from PIL import Image

from tests.serve.process import Server
from tests.serve.puppet import PROGRAM

CONTEXT = 16384
GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"max_tokens": 10_000, "ignore_eos": True, "temperature": 0, "logit_bias": {"70": 100}}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}},
            "required": ["city"],
        },
    },
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def user(text):
    return [{"role": "user", "content": text}]


def picture(colour):
    Image.new("RGB", (48, 32), colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


class PuppetServer(Server):
    def __init__(self, model, *arguments, key=None):
        super().__init__(model, *arguments, program=PROGRAM)
        self.client = self.client_for(key or "unused")
        if key:
            self.http.headers["Authorization"] = f"Bearer {key}"

    def client_for(self, key, strict=True):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=strict,
        )

    def chat(self, messages, **options):
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            model="tiny", messages=messages, **GREEDY | options
        )

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def direct(self, **directions):
        self.post("/puppet", **directions)

    def wait_for(self, **figures):
        """The server's stats, once they show these figures."""
        deadline = time.monotonic() + 60
        while not (stats := self.get("/v1/stats")).items() >= figures.items():
            assert time.monotonic() < deadline, f"wanted {figures}, but still {stats}"
            time.sleep(0.01)
        return stats

    @contextmanager
    def unread_request(self, path, **body):
        """A request from a client that reads nothing, and hangs up at the end of the block."""
        data, address = json.dumps(body).encode(), self.http.base_url
        head = (
            f"POST {path} HTTP/1.1\r\nHost: {address.host}\r\nContent-Length: {len(data)}\r\n"
            f"Authorization: {self.http.headers.get('Authorization', 'none')}\r\n\r\n"
        )
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.connect((address.host, address.port))
            connection.sendall(head.encode() + data)
            yield


def events(response):
    lines = [line for line in response.text.split("\n") if line.startswith("data: ")]
    return [line[6:] if line == "data: [DONE]" else json.loads(line[6:]) for line in lines]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
