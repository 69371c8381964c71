"""`swe17 export`: writes a run's weights as a Hugging Face folder, once or as they change."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path

from flax.traverse_util import unflatten_dict

from swe17_jax.commands.flags import parse
from swe17_jax.engine.config import addresses
from swe17_jax.errors import InputError, require
from swe17_jax.model.config import language_settings
from swe17_jax.model.hf.adapter import ADAPTER, write_adapter
from swe17_jax.model.hf.export import MODEL, check_destination, write_model
from swe17_jax.model.hf.hub import config_of
from swe17_jax.model.transformer import Params, count_parameters
from swe17_jax.options import option
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.records import Needs
from swe17_jax.run.load import read_stored
from swe17_jax.run.published import LATEST, VERSION_HELP, fetch_version, find_version, read_version
from swe17_jax.store import exports
from swe17_jax.store.backends import RUN_DIR_HELP, open_store
from swe17_jax.store.done import is_done
from swe17_jax.store.results import read_run
from swe17_jax.store.versions import History, Manifest
from swe17_jax.sync.base import read_base
from swe17_jax.sync.parts import host_memory
from swe17_jax.sync.subscriber import Subscriber
from swe17_jax.tokenizer.files import read_settings

_POLL_S = 0.5
_LINGER_S = 600  # after a run's end, for a host that takes up the last version before it leaves


@dataclasses.dataclass(frozen=True)
class ExportConfig:
    """The flags of `swe17 export`."""

    run_dir: str = option("", RUN_DIR_HELP)
    out: str = option("", "The folder to write: a new one, or an earlier export.")
    version: str = option("latest", f"The published version: {VERSION_HELP}")
    adapter: bool = option(False, "Of a run with LoRA, write only the adapters, as a folder that PEFT loads.")
    follow: bool = option(False, "Keep the folder at the latest version until the run's last step.")
    server: str = option(
        "",
        "With --follow: the vLLM servers that read the folder. Their host picks the version.",
    )


def export(config: ExportConfig) -> Manifest:
    """Writes a Hugging Face folder, and returns the version that it holds."""
    require(config.out, "--out is required")
    servers = addresses(config.server)
    require(config.follow or not servers, "--server needs --follow")
    require(
        not (config.adapter and servers), "a server reloads a whole model, so --server excludes --adapter"
    )
    store, out = open_store(config.run_dir), Path(config.out).expanduser()
    wanted = read_version(store, config.version)
    require(not config.follow or wanted == LATEST, "--follow and --version exclude each other")
    check_destination(out, ADAPTER if config.adapter else MODEL)
    subscriber = Subscriber(store)
    if config.follow and not subscriber.history.refresh():
        say(f"Waiting for the first version in {config.run_dir}")
        _await_version(subscriber, 0)
    run = read_stored(store, config.run_dir)
    files, lora = run.files, run.config.lora
    require(
        lora.rank or not config.adapter, f"--adapter needs a run with --lora.rank, unlike {config.run_dir}"
    )
    # A CPU build of vLLM 0.32 reloads a tied table, and silently keeps its packed copy of the old head.
    untie = bool(servers) and config_of(files).tied
    if untie:
        settings = language_settings(read_settings(files, "config.json")) | {"tie_word_embeddings": False}
        files = files | {"config.json": json.dumps(settings).encode()}
    model = config_of(files).with_lora(lora)
    fits = 4 * count_parameters(model) < host_memory()  # half is left for the file that is being written
    whole_base = functools.cache(lambda: read_base(store))

    def weights(version: int, needs: Needs) -> Params:
        source = subscriber if fits else Subscriber(store, history=subscriber.history, needs=needs)
        fetch_version(source, version)
        params = unflatten_dict((whole_base() if fits else read_base(store, needs)) | source.weights, sep="/")
        return params | {"head": params["embedding"]} if untie else params

    def write(version: int) -> Manifest:
        manifest = find_version(subscriber.history, version)
        if config.adapter:
            fetch_version(subscriber, manifest.version)
            # After a warm start, the adapters belong to another model than the one that the run names.
            base = "" if run.config.warm_start.tasks else run.config.model
            write_adapter(out, model, unflatten_dict(subscriber.weights, sep="/"), base, manifest.version)
        else:
            write_model(out, files, model, functools.partial(weights, manifest.version), manifest.version)
        return manifest

    if servers:
        return _grant_wishes(store, subscriber.history, servers, out, write)
    while True:
        manifest = write(wanted)
        if not config.follow or manifest.step >= read_run(store).config["steps"]:
            return manifest
        say(f"Wrote version {manifest.version}; waiting for the next")
        _await_version(subscriber, manifest.version + 1)


def _grant_wishes(
    store: Store, history: History, servers: list[str], out: Path, write: Callable[[int], Manifest]
) -> Manifest:
    """Until the run is done. The folder starts at the latest version, so that a server can start on it."""
    held, granted, going = None, None, time.monotonic()
    while True:
        if not (held and is_done(store, read_run(store).config["steps"], history.refresh())):
            going = time.monotonic()
        elif held == history.latest or time.monotonic() - going > _LINGER_S:
            return held
        wish = exports.read_wish(store, servers[0])
        if wish and wish != granted:
            try:
                held = held if held and held.version == wish.version else write(wish.version)
                exports.grant(store, servers, wish, str(out.resolve()))
                say(f"Wrote version {wish.version}; waiting for the host to ask for another")
            except InputError as error:  # a host that is long gone may have asked for one that is deleted
                say(f"Version {wish.version} cannot be written: {error}")
            granted = wish
        if not held:
            held = write(LATEST)
            say(f"Wrote version {held.version}; waiting for the host of {servers[0]} to ask for one")
        time.sleep(_POLL_S)


def _await_version(subscriber: Subscriber, version: int) -> None:
    while not subscriber.history.refresh() or len(subscriber.history) <= version:
        time.sleep(1)


def main(title: str, argv: list[str]) -> None:
    """Runs the command."""
    config = parse(title, argv, ExportConfig())
    manifest = export(config)
    print(
        f"Wrote version {manifest.version} (step {manifest.step}, digest {manifest.digest}) to {config.out}"
    )
