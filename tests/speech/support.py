import base64
import re
import subprocess

import numpy as np

from tenuto import Audio

WHISPER, VOICE = "openai/whisper-tiny", "en_US-ljspeech-medium"


def recorded(text):
    """A WAV file's bytes, as a program that writes to a pipe leaves them."""
    command = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


def noise(seed, level=0.1, seconds=1):
    samples = np.random.default_rng(seed).normal(0, level, 16_000 * seconds)
    return Audio(samples.astype(np.float32), 16_000)


def saying(text):
    """Options that make any chat model answer with this text, in quotes."""
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
    return {"response_format": schema, "temperature": 0}


def as_part(data):
    encoded = base64.b64encode(data).decode()
    return {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}


def words(text):
    return re.findall(r"[a-z']+", text.lower())
