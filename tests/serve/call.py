"""A realtime connection through the stock SDK, with each event checked against the SDK's types."""

import base64
import json
from contextlib import contextmanager

from openai import omit
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(RealtimeServerEvent)


class Call:
    def __init__(self, connection):
        self.connection, self.seen = connection, []
        self.settings = self.until("session.created").session

    def send(self, type, **fields):
        self.connection.send({"type": type, **fields})

    def until(self, type):
        """The next event of this type. `seen` then has all since the last wait."""
        self.seen = []
        while True:
            self.seen.append(
                event := EVENT.validate_python(json.loads(self.connection.recv_bytes()))
            )
            if event.type == type:
                return event
            assert event.type != "error", event.error

    def of(self, type):
        return [event for event in self.seen if event.type == type]

    @property
    def kinds(self):
        return list(dict.fromkeys(event.type for event in self.seen))

    @property
    def sound(self):
        return b"".join(base64.b64decode(e.delta) for e in self.of("response.output_audio.delta"))

    def update(self, **settings):
        self.connection.session.update(session={"type": "realtime", **settings})
        return self.until("session.updated").session

    def add(self, item, **place):
        self.connection.conversation.item.create(item=item, **place)
        return self.until("conversation.item.done").item.id

    def write(self, text, **place):
        return self.add(typed(text), **place)

    def append(self, data, size=4801):
        """In pieces that end in half a sample."""
        for start in range(0, len(data), size):
            piece = base64.b64encode(data[start : start + size]).decode()
            self.connection.input_audio_buffer.append(audio=piece)

    def respond(self, **settings):
        self.connection.response.create(response=settings)
        return self.until("response.done").response

    def truncate(self, item_id, ms):
        """Gives what is left of the transcript."""
        self.connection.conversation.item.truncate(
            item_id=item_id, content_index=0, audio_end_ms=ms
        )
        self.until("conversation.item.truncated")
        self.connection.conversation.item.retrieve(item_id=item_id)
        return self.until("conversation.item.retrieved").item.content[0].transcript

    def refused(self, type, **fields):
        self.send(type, event_id="mine", **fields)
        error = self.until("error").error
        assert error.event_id == "mine"
        return error


@contextmanager
def calling(client, model=omit, **query):
    options = {"extra_query": query, "websocket_connection_options": {"proxy": None}}
    with client.realtime.connect(model=model, **options) as connection:
        yield Call(connection)


def typed(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def held(server):
    """What the session named "call" holds."""
    return [each["content"] for each in server.get("/v1/sessions/call")["messages"]]
