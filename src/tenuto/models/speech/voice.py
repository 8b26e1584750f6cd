"""A Piper voice as stages: a sentence becomes phonemes, and each phrase of those becomes sound."""

import math
import os
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tenuto.errors import InvalidInput, NotFound, TenutoError, import_extra
from tenuto.media.audio import Audio
from tenuto.models.hub import read_json
from tenuto.models.hub_cache import find_snapshot
from tenuto.models.speech.phonemes import Phonemizer
from tenuto.models.speech.words import split_words, word_ends
from tenuto.ops.model import Turn
from tenuto.ops.stages import Changes, Relay, Stage
from tenuto.state.intermediate import Entries

REPOSITORY = "rhasspy/piper-voices"
LONGEST_PHRASE = 100
"""Phonemes in one step, which is about six seconds of speech."""
PAUSE_SECONDS = 0.2
PEAK = 0.9
"""Each phrase is scaled to this, since voices differ in level. Resampling needs the rest."""
QUIETEST_PEAK = 0.01

_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")


class Phrase(NamedTuple):
    phonemes: str
    words: list[tuple[str, int]]
    """The written words that end in it, and after how many of its phonemes each does."""


class Voice:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        runtime = import_extra("onnxruntime", "speech")
        path = _find(name)
        config = read_json(path.with_name(f"{path.name}.json"))
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin after a sentence would take their cores from the chat model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.rate = int(config["audio"]["sample_rate"])
            self._ids: dict[str, list[int]] = config["phoneme_id_map"]
            self._has_speakers = config["num_speakers"] > 1
            scales = [
                config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")
            ]
            if config.get("phoneme_type", "espeak") != "espeak":
                raise ValueError("its phonemes are not eSpeak's")
            self._phonemize = Phonemizer(str(config["espeak"]["voice"]))
            network = _with_durations(path)
            self._network = runtime.InferenceSession(network, options, ["CPUExecutionProvider"])
        except TenutoError:
            raise
        except Exception as error:
            raise InvalidInput(
                f"cannot load {path} as a Piper voice ({error!r:.200}); name another"
            ) from error
        self._scales = np.array(scales, np.float32)
        self._spelling = Stage(self._spell, 2)

    def phrases(self, relay: Relay, sentence: str) -> Turn[list[Phrase]]:
        """The sentence in parts that are short enough for a step."""
        relay.update({"voice.sentence": sentence})
        spelt = (yield from relay.run(self._spelling))["voice"]
        return _with_words(spelt["phrases"], split_words(sentence), spelt["words"])

    def speak(self, relay: Relay, phrase: Phrase) -> Turn[Audio]:
        """The phrase's sound, which also stays in the buffer for `spoken`."""
        relay.update({"voice.phrase": phrase.phonemes})
        entries = yield from relay.run(Stage(self._synthesize, 2 * len(phrase.phonemes)))
        sounds, ends = entries["sounds"], entries["voice"]["ends"]
        words = tuple((word, float(ends[count])) for word, count in phrase.words)
        return Audio(sounds[str(len(sounds) - 1)], self.rate, words=words)

    def _spell(self, batch: list[Entries]) -> list[Changes]:
        sentences = [each["voice"]["sentence"] for each in batch]
        texts = [[sentence, *split_words(sentence)] for sentence in sentences]
        spelt = iter(self._phonemize([text for some in texts for text in some]))
        changes: list[Changes] = []
        for _, *words in texts:
            phrases = _pack(next(spelt))
            alone = [" ".join(next(spelt)).rstrip(",;:.!?") for _ in words]
            changes.append({"voice.phrases": phrases, "voice.words": alone})
        return changes

    def _synthesize(self, batch: list[Entries]) -> list[Changes]:
        # One by one, since a batch would be padded to its longest phrase.
        changes: list[Changes] = []
        for each in batch:
            samples, ends = self._sound(each["voice"])
            changes.append({f"sounds.{len(each.get('sounds', ()))}": samples, "voice.ends": ends})
        return changes

    def _sound(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        """The samples, and the second by which each number of phonemes has been said."""
        phrase, ids = entries["phrase"], self._ids
        groups = [ids[symbol] + ids["_"] if symbol in ids else [] for symbol in f"^{phrase}"]
        tokens = np.array([[token for group in (*groups, ids["$"]) for token in group]], np.int64)
        # The network draws its own noise and takes no seed, so to repeat itself it must have none.
        noise = 0 if entries["repeatable"] else 1
        inputs = {
            "input": tokens,
            "input_lengths": np.array([tokens.size], np.int64),
            "scales": self._scales * np.array([noise, 1 / entries["speed"], noise], np.float32),
        }
        if self._has_speakers:
            inputs["sid"] = np.zeros(1, np.int64)
        samples, *_, durations = map(np.ravel, self._network.run(None, inputs))
        seconds = durations.cumsum() * (len(samples) / durations.sum() / self.rate)
        ends = seconds[np.cumsum(list(map(len, groups))) - 1]
        samples = samples * (PEAK / max(np.abs(samples).max(), QUIETEST_PEAK))
        pause = PAUSE_SECONDS if phrase[-1] in ".!?" else 0
        return np.pad(samples, (0, int(pause * self.rate))), ends


def _with_durations(path: Path) -> Any:
    """The network, with one more output: how long each token lasts, which is all that it rounds."""
    onnx = import_extra("onnx", "speech")
    network = onnx.load(path, "protobuf")
    rounding = next(node for node in network.graph.node if node.op_type == "Ceil")
    if rounding.output[0] not in [each.name for each in network.graph.output]:
        network.graph.output.add(name=rounding.output[0])
    return network.SerializeToString()


def _with_words(phrases: list[str], words: list[str], alone: list[str]) -> list[Phrase]:
    """What has no sound of its own, such as a dash, goes with the next word that has."""
    texts, silent = [], ""
    for word, sounds in zip(words, alone, strict=True):
        silent += word
        if sounds:
            texts.append(silent)
            silent = ""
    ends = list(zip(texts, word_ends([*filter(None, alone)], " ".join(phrases)), strict=True))
    found, start = [], 0
    for phonemes in phrases:
        stop = start + len(phonemes) + 1
        inside = [(text, end - start) for text, end in ends if start <= end < stop]
        found.append(Phrase(phonemes, inside))
        start = stop
    return found


def _pack(clauses: list[str]) -> list[str]:
    """As many whole clauses to a phrase as fit."""
    phrases: list[str] = []
    for part in (part for clause in clauses for part in _cut(clause)):
        if phrases and len(phrases[-1]) + len(part) < LONGEST_PHRASE:
            phrases[-1] += f" {part}"
        else:
            phrases.append(part)
    return phrases


def _cut(clause: str) -> list[str]:
    """Between words, into parts of like length: a last word on its own would sound odd."""
    parts = math.ceil(len(clause) / LONGEST_PHRASE)
    return textwrap.wrap(clause, min(len(clause) // parts + 15, LONGEST_PHRASE))


def _find(name: str | os.PathLike[str]) -> Path:
    """An .onnx file as it is; for a voice's name, the cached copy, downloaded if there is none."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise NotFound(
            f"there is no voice {os.fspath(name)!r:.200}; name a Piper voice, such as "
            "en_US-ljspeech-medium, or its .onnx file"
        )
    locale, language, speaker, quality = match.groups()
    file = f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"
    return find_snapshot(REPOSITORY, [f"{file}.json", file]) / file
