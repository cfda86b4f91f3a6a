"""The table of features has all that the installed SGLang has, and nothing else."""

import dataclasses
from fnmatch import fnmatchcase

import pytest

from spectre import host
from spectre.host.features import FIELDS, FLAGS, REFUSALS, ROUTES, Drafted, Plain, SameAs, words_of
from tests.host.installed import find
from tests.servers.comparisons import FIELD_CASES, ROUTE_CASES, fields_on

SCHEMAS = (
    *(f"openai.protocol.{name}Request" for name in ("Completion", "ChatCompletion", "Responses")),
    *(f"ollama.protocol.Ollama{name}Request" for name in ("Chat", "Generate")),
    "anthropic.protocol.AnthropicMessagesRequest",
)


def fields():
    names = {field.name for field in dataclasses.fields(find("srt.managers.io_struct.GenerateReqInput"))}
    for struct in ("sampling.sampling_params.SamplingParams", "managers.io_struct.VertexGenerateReqInput"):
        names.update(find(f"srt.{struct}").__struct_fields__)
    return names.union(*(find(f"srt.entrypoints.{schema}").model_fields for schema in SCHEMAS))


def routes():
    app = find("srt.entrypoints.http_server.app")
    names = {route.path for route in app.routes if hasattr(route, "path")} | app.openapi()["paths"].keys()
    if bridge := find("srt.entrypoints.grpc_bridge.RuntimeHandle"):
        names.update(f"grpc:{name}" for name in vars(bridge) if name.startswith("submit"))
    if "smg_grpc_mode" in host.ServerArgs.__struct_fields__:
        from smg_grpc_proto.generated.sglang_scheduler_pb2 import DESCRIPTOR

        names.update(
            f"smg:{method.name}" for method in DESCRIPTOR.services_by_name["SglangScheduler"].methods
        )
    return {name for name in names if not name.startswith("/spectre/")}


def flags():
    groups = find("srt.server_args.ServerArgs")._NS_BY_FIELD
    names = {
        f"{groups[name]}.{name}" for name in host.ServerArgs.__struct_fields__ if not name.startswith("_")
    }
    return names | {name for name, _ in REFUSALS if name.isupper() and hasattr(host.envs, name)}


def problems(rows, names):
    """A flag is known by its group and name. A word that only repeats earlier ones is stale too."""
    words = [word for word, _ in words_of(rows)]

    def first_word(name):
        bare = name.rpartition(".")[2] if rows is FLAGS else name
        return next((word for word in words if fnmatchcase(name if "." in word else bare, word)), None)

    found = {name: first_word(name) for name in sorted(names)}
    unclassified = [f"unclassified: {name}" for name, word in found.items() if word is None]
    return unclassified + [f"stale: {word}" for word in words if word not in found.values()]


@pytest.mark.parametrize(("rows", "names"), [(FIELDS, fields), (ROUTES, routes), (FLAGS, flags)])
def test_everything_is_classified_and_no_word_is_stale(rows, names):
    found = problems(rows, names())
    assert not found, "\n".join(
        ["Read what SGLang does with each, and mend spectre/host/features.py:", *found]
    )


def test_a_new_and_a_removed_name_are_reported():
    assert problems(FIELDS, fields() - {"top_p"} | {"top_a"}) == ["unclassified: top_a", "stale: top_p"]
    assert problems(FLAGS, flags() | {"memory.share_tails"}) == ["unclassified: memory.share_tails"]


@pytest.mark.parametrize(("rows", "others"), [(FIELDS, FIELDS), (ROUTES, ROUTES), (FLAGS, FIELDS)])
def test_what_maps_onto_another_name_ends_there(rows, others):
    named = {each.name for _, each in words_of(rows) if isinstance(each, SameAs)}
    assert named <= {name for name, each in words_of(others) if isinstance(each, Drafted | Plain)}


@pytest.mark.parametrize(("rows", "cases"), [(FIELDS, FIELD_CASES), (ROUTES, ROUTE_CASES)])
def test_all_that_is_drafted_is_compared_with_plain_decoding(rows, cases):
    assert {name for name, each in words_of(rows) if isinstance(each, Drafted)} == cases.keys()


def test_every_comparison_has_servers_to_run_on():
    assert fields_on("shared", "experts", "seeded", "vision", "adapted") == list(FIELD_CASES)
