"""The vLLM engine against fake servers, and the contract that it shares with the JAX engine."""

import asyncio
import contextlib

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from swe17_jax.engine.config import EngineConfig
from swe17_jax.engine.vllm import engine as vllm_engine
from swe17_jax.errors import Error, InputError
from swe17_jax.model.transformer import Transformer
from swe17_jax.presets.tiny_tasks import arithmetic_tasks
from swe17_jax.store import exports, layout, ledger
from swe17_jax.store.folder import FolderStore
from swe17_jax.tasks.files import dump_tasks
from swe17_jax.tokenizer.text import Tokenizer
from tests.engine.contract import Contract, assert_of_version, request
from tests.engine.test_jax_engine import generate, kept_sets, run
from tests.engine.vllm.fake import GENERATE, Fake
from tests.engine.vllm.site import Site
from tests.support.checkpoints import KIMI, byte_tokenizer_files
from tests.support.cluster import Cluster
from tests.support.commands import call, json_lines

KEY = "sk-not-for-logs"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site"), servers=2) as made:
        yield made


@pytest.fixture
def serve(site, monkeypatch):
    monkeypatch.setattr(vllm_engine, "_FIRST_REST_S", 0.02)
    monkeypatch.setattr(vllm_engine, "_POLL_S", 0.02)
    with contextlib.ExitStack() as stack:
        yield lambda number=0, **flags: stack.enter_context(
            Fake(site.addresses[number], site.folder / "model", **flags)
        )


def alone(site, **settings):
    return site.start("vllm", addresses=site.addresses[:1], **settings)


def asked_of(server):
    return sum(path == GENERATE for path, _ in server.calls)


class TestJax(Contract):
    kind = "jax"


class TestVllm(Contract):
    kind = "vllm"

    @pytest.fixture(autouse=True)
    def servers(self, serve):
        serve(0), serve(1)


def test_a_sampling_mask_gives_the_same_sets_and_needs_no_long_lists(site, serve):
    async def play():
        return await (await alone(site))[0].generate(request(0))

    server, listed = serve(), run(play())
    server.kill()
    serve(masks=True, max_logprobs=5)
    masked = run(play())
    assert [*map(set, kept_sets(masked))] == [*map(set, kept_sets(listed))] and masked.kept_sizes.max() > 5
    np.testing.assert_array_equal(masked.logprobs, listed.logprobs)


def test_turns_of_one_seed_draw_anew_and_stay_with_their_server(site, serve):
    async def scenario():
        engine, _ = await site.start("vllm")
        for server in servers:
            server.calls.clear()
        await asyncio.gather(*(engine.generate(request(0, 9, context=name)) for name in "ab"))
        await engine.generate(request(0, 20, context="b"))

    servers = serve(0), serve(1)
    run(scenario())
    assert [*map(asked_of, servers)] == [1, 2]
    assert len({body["sampling_params"]["seed"] for _, body in servers[1].calls}) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tokenizer": Tokenizer(byte_tokenizer_files())}, "another tokenizer.*--tokenizer"),
        ({"processed": False}, "before top-p.*--logprobs-mode processed_logprobs"),
        ({"max_logprobs": 15}, "--max-logprobs 16"),
        ({"max_model_len": 100}, "--max-model-len 128"),
        ({"forced": {"repetition_penalty": 1.3}}, "another distribution.*--logits-processors"),
        ({"forced": {"temperature": 0.6}}, "another distribution"),
        ({"forced": {"top_p": 0.7}}, "another distribution"),
        ({"forced": {"max_tokens": 3}}, "after 3 tokens"),
        ({"absent": [GENERATE]}, "--enable-scale-out"),
        ({"absent": ["/pause"]}, "VLLM_SERVER_DEV_MODE=1"),
        ({"key": KEY}, "set VLLM_API_KEY"),
    ],
)
def test_the_probe_refuses_a_server_and_names_the_fix(site, serve, flags, cause):
    serve(**flags)
    with pytest.raises(Error, match=cause):
        run(alone(site))


@pytest.mark.parametrize("compare", [True, False])
def test_a_server_with_other_weights_is_refused_unless_the_comparison_is_off(site, serve, compare):
    server, engine = (
        serve(),
        site.engine("vllm", addresses=site.addresses[:1], follows=False, compare=compare),
    )
    engine.stage(flatten_dict(site.models[1].params, sep="/"))
    with pytest.raises(Error, match=r"other weights.*--model") if compare else contextlib.nullcontext():
        run(engine.switch(1))
    assert "/pause" not in dict(server.calls)


@pytest.mark.slow
def test_busy_broken_and_silent_servers_are_tried_again_and_the_key_is_never_shown(
    site, serve, monkeypatch, capsys
):
    async def scenario():
        engine, _ = await alone(site, timeout_s=5)
        expected = await engine.generate(request(0))
        server.faults = ["cut", "abort", 429, 503, "hang"]
        assert (await engine.generate(request(0))).tokens.tolist() == expected.tokens.tolist()
        assert not server.faults
        server.faults = [400]
        with pytest.raises(Error, match=r"400: no: Bearer \[key\]"):
            await engine.generate(request(0))

    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr(vllm_engine, "_LONGEST_REST_S", 1.5)
    server = serve(key=KEY)
    run(scenario())
    log = capsys.readouterr().err
    assert [line.split()[-2] for line in log.splitlines() if "leaving it alone" in line] == [
        "0.02",
        "0.04",
        "1",
        "1.5",
        "1.5",
    ]
    assert KEY not in log


def test_a_dead_server_costs_no_turn_and_comes_back_at_the_next_version(site, serve):
    async def scenario():
        (engine, move_to), requests = await site.start("vllm", 1), [request(seed) for seed in range(6)]
        first.faults = ["hang"] * 3
        playing = asyncio.ensure_future(generate(engine, requests))
        while first.faults:
            await asyncio.sleep(0.01)
        first.kill()
        assert_of_version(site, 1, requests, await playing)
        first.restart()  # with version 0
        await asyncio.sleep(0.1)
        assert_of_version(site, 1, requests, await generate(engine, requests))
        await asyncio.sleep(0.1)
        assert await move_to(2)
        second.kill()
        assert_of_version(site, 2, requests, await generate(engine, requests))
        first.kill(), first.restart()
        assert_of_version(site, 2, requests, await generate(engine, requests))

    first, second = serve(0), serve(1)
    run(scenario())


def test_a_restart_under_many_turns_costs_one_reload(site, serve):
    async def scenario():
        (engine, _), requests = await alone(site, version=1), [request(n, 4, 2 + 9 * n) for n in range(6)]
        server.kill(), server.restart(), server.calls.clear()
        assert all(samples.versions.min() == 1 for samples in await generate(engine, requests))

    server = serve()
    run(scenario())
    assert [path for path, _ in server.calls].count("/pause") == 1


def test_a_server_that_restarts_with_other_settings_is_probed_again(site, serve):
    async def scenario():
        engine, move_to = await alone(site)
        server.kill(), serve(forced={"repetition_penalty": 1.3})
        await engine.generate(request(0))
        await move_to(1)

    server = serve()
    with pytest.raises(Error, match="another distribution"):
        run(scenario())


def test_an_evaluation_refuses_a_server_that_a_host_moves(site, serve):
    async def scenario():
        (_, move_to), (engine, _) = await alone(site), await alone(site, follows=False)
        await engine.generate(request(0))
        await move_to(1)
        await engine.generate(request(0))

    serve()
    with pytest.raises(Error, match="changed by another process"):
        run(scenario())


def test_machines_with_one_loopback_address_keep_their_own_wishes(tmp_path, monkeypatch):
    store, servers = FolderStore(tmp_path), ["http://127.0.0.1:8000", "http://gpu:8000"]
    exports.make_wish(store, servers, wish := exports.Wish(3, "ticket"))
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert [exports.read_wish(store, server) for server in servers] == [None, wish]


def test_it_gives_up_when_no_server_answers(site):
    with pytest.raises(Error, match="patience_s"):
        run(alone(site, patience_s=0.5))


def test_it_says_which_export_it_lacks(site, serve, capsys):
    serve()
    engine = vllm_engine.VllmEngine(
        EngineConfig(kind="vllm", servers=site.addresses[0], timeout_s=1, patience_s=0.5),
        *(
            site.config,
            site.tokenizer,
            site.engine("vllm")._sampling,
            128,
            FolderStore(site.folder / "empty"),
        ),
    )
    with pytest.raises(Error, match="patience_s"):
        run(engine.switch(0))
    assert f"swe17 export --follow --server={site.addresses[0]}" in capsys.readouterr().err


def test_two_hosts_cannot_share_a_server(site, serve):
    async def scenario():
        (first, _), _ = await alone(site), await alone(site, version=1)
        await first.generate(request(0))

    serve()
    with pytest.raises(Error, match="another host"):
        run(scenario())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda choice: choice["logprobs"]["content"][0]["top_logprobs"].pop(0), "sum to"),
        (lambda choice: choice["logprobs"]["content"][0].update(logprob=-9999.0), "not finite"),
        (lambda choice: choice.update(sampling_mask=[[511]] * 8), "outside its kept-set"),
        (lambda choice: choice.update(sampling_mask=[list(range(512))] * 8), "more tokens"),
        (lambda choice: choice.update(token_ids="text"), "does not know"),
    ],
)
def test_a_reply_that_would_train_on_something_else_is_refused(site, serve, damage, cause):
    async def scenario():
        engine, _ = await alone(site)
        server.faults = [damage]
        await engine.generate(request(0))

    server = serve()
    with pytest.raises(Error, match=cause):
        run(scenario())


@pytest.mark.slow
@pytest.mark.parametrize("routing", [True, False])
def test_routing_is_recorded_or_its_lack_is_said(tmp_path, capsys, routing):
    async def scenario():
        engine = site.engine("vllm", follows=False, compare=False)
        await engine.switch(0)
        return await engine.generate(request(0))

    site = Site(tmp_path, **KIMI)
    with Fake(site.addresses[0], tmp_path / "model", routing=routing):
        samples = run(scenario())
    fed = np.array([[*request(0).prompt, *samples.tokens[:-1]]])
    expected = Transformer(site.config).run(site.models[0].params, fed, np.arange(fed.size)[None]).routing[0]
    np.testing.assert_array_equal(samples.routing, expected if routing else expected[:0])
    assert ("returns no routing" in capsys.readouterr().err) != routing


@pytest.mark.parametrize("servers", ["", "gpu:8000", "http://me:secret@gpu:8000", "http://gpu:port"])
def test_bad_addresses_are_refused_without_being_repeated(servers):
    with pytest.raises(InputError, match="server") as error:
        EngineConfig(kind="vllm", servers=servers)
    assert "secret@" not in str(error.value)


def test_eval_and_calibrate_use_a_server(site, serve, tmp_path, capsys, laptop):
    (tmp_path / "tasks.jsonl").write_bytes(dump_tasks(arithmetic_tasks()[1][:2]))
    flags = f"--model={site.folder / 'model'}", f"--tasks={tmp_path / 'tasks.jsonl'}", "--samples=2"
    flags += "--engine=vllm", f"--engine.servers={site.addresses[0]}/v1/", "--agent.max_tokens=4"
    server = serve(absent=["/pause"])
    assert json_lines(capsys, "eval", *flags)[0]["unparseable_frac"] == 1
    assert (
        call(capsys, "tasks", "calibrate", *flags, "--min_rate=0", f"--out={tmp_path / 'out.jsonl'}")[0] == 0
    )
    assert (
        sum(body["sampling_params"]["max_tokens"] == 4 for path, body in server.calls if path == GENERATE)
        == 8
    )


@pytest.mark.slow
def test_a_jax_host_and_a_vllm_host_feed_one_run(site, serve, tmp_path):
    """With LoRA, so the one gets a base and adapters, and the other a merged model."""

    def kinds():
        groups = (g for entry in ledger.read_ledger(store) for g in ledger.load_groups(store, entry))
        return {
            bool(np.isnan(g.episodes[0].segments[0].samples.entropy[0])) for g in groups if g.versions.max()
        }

    store = FolderStore(tmp_path / "run")
    serve(key=KEY)
    with Cluster(store, tmp_path / "logs", {"VLLM_API_KEY": KEY}) as cluster:
        plugin = site.start_trainer(cluster, "--steps=9999", "--lora.rank=2")
        site.follow(cluster, tmp_path / "served")
        cluster.start("vllm", "rollout", plugin, "--engine=vllm", f"--engine.servers={site.addresses[0]}")
        cluster.wait(kinds, "a step on the server's groups")
        cluster.start("jax", "rollout", plugin)
        cluster.wait(lambda: kinds() == {False, True}, "a step on the other host's")
        step = ledger.count_steps(store)
        cluster.wait(lambda: store.get(layout.metrics(step)), "its metrics")
        rows = cluster.ask("report")[1:]
    assert (
        rows[0]["mismatch_max"] < 1e-3 and "entropy" not in rows[0] and any("entropy" in row for row in rows)
    )
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
