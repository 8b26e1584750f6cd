"""Text to IPA, by the espeak-ng program. It is GPL, so it is run and never linked."""

import re
import shutil
import subprocess
import unicodedata

from tenuto.errors import MissingExtra, TenutoError

TIMEOUT_SECONDS = 20

# eSpeak obeys control characters and [[brackets]], and would read out Markdown's marks and emoji.
_UNSPOKEN = re.compile(r"[\x00-\x1f\x7f\[\]*_#`|~\u2022\u2600-\u27bf\U0001f000-\U0001faff]")
_CLAUSE_END = re.compile(r"(?<=[,;:])\s")
_LAST_MARK = re.compile(r"([,;:.!?])\W*$")
_LANGUAGE_SWITCH = re.compile(r"\([a-z-]+\)")
_DIVIDER = "[[ppppffffpppp]]"
"""Phonemes that no text can ask for. They show where one clause's lines end."""


class Phonemizer:
    def __init__(self, language: str) -> None:
        program = shutil.which("espeak-ng")
        if program is None:
            raise MissingExtra(
                "a voice needs the espeak-ng program, which is not on PATH; install it, as with "
                "`apt install espeak-ng` or `brew install espeak-ng`"
            )
        self._command = [program, "-q", "--ipa", "-b", "1", "-v", language]
        self._spell([])  # An unknown language fails now, not in the first turn.

    def __call__(self, sentences: list[str]) -> list[list[str]]:
        """Each sentence's clauses, ending in their punctuation, which gives a voice its tune."""
        texts = [_clauses(sentence) for sentence in sentences]
        spelt = iter(self._spell([clause for clauses in texts for clause in clauses]))
        return [
            [sounds + _last_mark(clause) for clause in clauses if (sounds := next(spelt))]
            for clauses in texts
        ]

    def _spell(self, clauses: list[str]) -> list[str]:
        lines = "".join(f"{clause}\n{_DIVIDER}\n" for clause in ["", *clauses])
        try:
            done = subprocess.run(
                self._command, input=lines.encode(), capture_output=True, timeout=TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise TenutoError(f"espeak-ng did not run ({error}); reinstall it") from error
        divider, _, rest = done.stdout.decode(errors="replace").lstrip().partition("\n")
        spelt = f"\n{rest}".split(f"\n{divider}")[:-1]
        if done.returncode or not divider or len(spelt) != len(clauses):
            cause = done.stderr.decode(errors="replace").strip()[:200]
            raise TenutoError(
                f"espeak-ng gave no phonemes ({cause}); check that it has the language"
            )
        plain = (" ".join(_LANGUAGE_SWITCH.sub("", each).split()) for each in spelt)
        return [unicodedata.normalize("NFD", each) for each in plain]


def _clauses(sentence: str) -> list[str]:
    clauses = _CLAUSE_END.split(_UNSPOKEN.sub(" ", sentence))
    return [clause for clause in clauses if any(map(str.isalnum, clause))]


def _last_mark(clause: str) -> str:
    return match[1] if (match := _LAST_MARK.search(clause)) else ""
