"""`tenuto serve`."""

import asyncio
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tenuto.cli.options import (
    Device,
    Memory,
    Migrate,
    Revision,
    Store,
    StoreCache,
    Threads,
    Weights,
    given,
)
from tenuto.errors import InvalidInput, import_extra


def serve(
    model: Annotated[
        str, Argument(help="A Hugging Face name, a folder, a GGUF file, or your own FILE.py:NAME.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    store: Store = None,
    memory: Memory = None,
    revision: Revision = None,
    api_keys: Annotated[
        Path | None, Option(metavar="FILE", help="One `TENANT: KEY` a line.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A site whose pages may call this server. Repeatable.")
    ] = None,
    name: Annotated[str | None, Option(help="The model's name in answers.")] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="A LoRA adapter that clients may choose. Repeatable."),
    ] = None,
    model_option: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A keyword for your own model's class. Repeatable."),
    ] = None,
    image_host: Annotated[
        list[str] | None,
        Option(help="A host to fetch image URLs from, or '*' for any public one. Repeatable."),
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="MODEL", help="A Whisper model, to take spoken questions.")
    ] = None,
    voice: Annotated[str | None, Option(help="A Piper voice, to speak answers.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="DreamZero's template and negative prompt (JSON).")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="DreamZero's precision: auto, float32 or bfloat16.")
    ] = None,
    schedule: Annotated[
        str | None, Option(help="DreamZero's denoising steps: mask5 to mask8, all16 or dynamic.")
    ] = None,
    keep_video: Annotated[
        int | None, Option(metavar="CALLS", help="Predictions that a DreamZero session keeps.")
    ] = None,
    streaming_vae: Annotated[
        bool,
        Option("--streaming-vae", help="Encode one frame a call; changes DreamZero's actions."),
    ] = False,
    actions_map: Annotated[
        bool, Option("--actions-map", help='Answer a robot with {"actions": ...}, not the array.')
    ] = False,
    device: Device = None,
    threads: Threads = None,
    host_memory: Annotated[
        str | None, Option(help="On a GPU, the host memory for state that has left it.")
    ] = None,
    cuda_graphs: Annotated[
        bool | None, Option(help="On a GPU, replay steps as CUDA graphs. On by default.")
    ] = None,
    speculate: Annotated[
        bool | None, Option(help="Check guesses from the context in one step. On by default.")
    ] = None,
    weights: Weights = None,
    kv_dtype: Annotated[
        str | None, Option(help="auto, float16, float32 or, for DreamZero, bfloat16.")
    ] = None,
    durability: Annotated[
        str | None, Option(help="When sessions reach the store: turn or suspend.")
    ] = None,
    keep_turns: Annotated[int | None, Option(help="How far a session can rewind.")] = None,
    expire_after: Annotated[
        float | None, Option(metavar="SECONDS", help="Delete sessions unchanged for this long.")
    ] = None,
    store_cache: StoreCache = None,
    migrate: Migrate = False,
    prefix_cache: Annotated[bool, Option(help="Share prefixes between requests.")] = True,
    prefix_disk: Annotated[
        str | None, Option(help="The store's room for cached prefixes: 4GiB, or 0 for none.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Turns running or waiting, before 429.")] = 256,
    max_responses: Annotated[
        int | None,
        Option(min=1, help="Responses kept for each tenant: all with --store, or 1,000."),
    ] = None,
    stall_after: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="A stall this long fails /healthz.")
    ] = 300,
    drain: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long requests may run after SIGTERM.")
    ] = 20,
    replicas: Annotated[
        int | None, Option(min=1, help="Run this many copies on Ray Serve. Needs --store.")
    ] = None,
    replica_cores: Annotated[
        int | None,
        Option(min=1, help="Cores for each: a share of this machine, or 1 on a cluster."),
    ] = None,
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The Ray cluster for the replicas, or auto.")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Log probes and polls too.")] = False,
) -> None:
    """Serve a model over HTTP: OpenAI's API, sessions, metrics and a dashboard."""
    process = import_extra("tenuto.serve.process", "serve")
    access = import_extra("tenuto.serve.http.access", "serve")
    from tenuto.serve.http.remote_images import RemoteImages
    from tenuto.serve.http.tenants import read_keys
    from tenuto.serve.recipe import Recipe
    from tenuto.serve.robot.episodes import default_path

    engine_options = given(
        store=store,
        memory=memory,
        revision=revision,
        adapters=_named(adapter, "--adapter takes NAME=PATH") if adapter else None,
        listen=listen,
        voice=voice,
        prompts=prompts,
        dtype=dtype,
        schedule=schedule,
        keep_video=keep_video,
        streaming_vae=streaming_vae or None,
        device=device,
        threads=threads,
        host_memory=host_memory,
        cuda_graphs=cuda_graphs,
        speculate=speculate,
        weights=weights,
        kv_dtype=kv_dtype,
        durability=durability,
        keep_turns=keep_turns,
        expire_after=expire_after,
        store_cache=store_cache,
        migrate=migrate,
        prefix_cache=prefix_cache,
        prefix_disk=prefix_disk,
    )
    app_options = given(
        name=name,
        api_keys=None if api_keys is None else read_keys(api_keys),
        allow_origins=allow_origin,
        image_hosts=image_host,
        max_queue=max_queue,
        max_responses=max_responses,
        stall_after=stall_after,
        actions_map=actions_map or None,
    )
    for key, text in _named(model_option or [], "--model-option takes NAME=VALUE").items():
        if key in engine_options:
            raise InvalidInput(f"{key} has a flag of its own; leave it out of --model-option")
        engine_options[key] = _json_or_text(text)
    recipe = Recipe(model, engine_options, app_options, drain, verbose)
    log = recipe.start_log()

    # What can fail quickly comes before the model, which takes a while.
    recipe.access()
    RemoteImages(image_host or ())
    if replicas is None and (ray_address is not None or replica_cores is not None):
        raise InvalidInput("--ray-address and --replica-cores need --replicas; give a number")
    with process.bind(host, port) as listener:
        if api_keys is None and not access.is_loopback(listener.getsockname()[0]):
            log.warning("without --api-keys, anyone who can reach %s can use every session", host)
        if replicas is not None:
            from tenuto.serve.cluster import command

            command.run(recipe, listener, replicas, replica_cores, ray_address)
            return
        engine, app = recipe.make(episodes=default_path(listener.getsockname()[1]))
        try:
            process.run(app, listener, drain)
        finally:
            asyncio.run(engine.close())


def _named(flags: list[str], usage: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for flag in flags:
        name, _, value = flag.partition("=")
        if not (name and value) or name in values:
            raise InvalidInput(f"{usage}, each name once, not {flag!r}")
        values[name] = value
    return values


def _json_or_text(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
