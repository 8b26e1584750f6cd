"""Files that arrive as text. Each step is one pass in C, whatever the text holds."""

import base64
import binascii

from tenuto.errors import InvalidInput


def from_base64(text: str | bytes) -> bytes:
    """Raises ValueError. Encoders differ in line breaks, padding and the last two letters."""
    data = text.encode() if isinstance(text, str) else text
    letters = data.translate(None, b" \t\r\n\f\v").rstrip(b"=")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)


def from_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma or header[:5].lower() != "data:":
        raise InvalidInput(
            f"{url[:60]!r} is not a data URL; give a file as a pathlib.Path, or as "
            '"data:image/jpeg;base64,..."'
        )
    try:
        data = payload.encode()
        if b"%" in data:
            # Quoted-printable has the same escapes, and `unquote` makes objects of each.
            data = binascii.a2b_qp(data.replace(b"=", b"=3D").replace(b"%", b"="))
        return from_base64(data) if header[-7:].lower() == ";base64" else data
    except ValueError as error:
        raise InvalidInput(f"the data URL is not valid base64 ({error}); encode it again") from None
