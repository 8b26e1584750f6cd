"""The server that a client's program was started against. Importing this shuts out all others."""

import atexit
import json
import os
import sys
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

URL, KEY = sys.argv[1], "bob-key"
CALL = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'

_server, _strays = urlsplit(URL), []


def say(*replies):
    """The model's next replies."""
    body = json.dumps({"say": replies}).encode()
    urlopen(Request(f"{URL}/puppet", body, {"X-Api-Key": KEY})).close()


def _allow_only_the_server(event, arguments):
    if event not in ("socket.connect", "socket.getaddrinfo"):
        return
    host, port, *_ = arguments[1] if event == "socket.connect" else arguments
    if (os.fsdecode(host), port) != (_server.hostname, _server.port):
        _strays.append(host)
        raise PermissionError(f"{host} is not the test's server")


@atexit.register
def _fail_if_any_strayed():
    """Clients swallow the errors of their telemetry."""
    if _strays:
        print(f"it tried to reach {_strays}", flush=True)
        os._exit(1)


sys.addaudithook(_allow_only_the_server)
