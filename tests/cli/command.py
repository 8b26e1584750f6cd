"""Runs `tenuto` as a user does."""

import subprocess
import sys

TENUTO = [sys.executable, "-m", "tenuto"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(*arguments, input=b"", **options):
    done = subprocess.run([*TENUTO, *arguments], input=input, capture_output=True, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done
