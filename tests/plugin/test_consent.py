"""The ways in that no tiny text model serves: audio forms, WebSockets and gRPC."""

import contextvars
from types import SimpleNamespace

import pytest
from starlette.datastructures import FormData, Headers

import spectre
from rigs.servers import free_port
from spectre.host.release import VERSION
from spectre.plugin.target import consent

OFF = (b"x-request-id-spectre", b"off")


def marked(request, preferred=None, **params):
    obj = SimpleNamespace(sampling_params=params)
    consent.mark_request(SimpleNamespace(preferred_sampling_params=preferred), obj, request)
    return obj.sampling_params.get("custom_params")


def request_with(*headers, **parsed):
    return SimpleNamespace(headers=Headers(raw=list(headers)), **parsed)


def test_a_form_a_repeated_header_and_a_websocket_opt_out():
    assert marked(request_with()) is None
    assert marked(request_with(_form=FormData({"custom_params[spectre]": "false"}))) == {"spectre": False}
    assert marked(request_with((OFF[0], b"on"), OFF)) == {"spectre": False}

    def over_websocket():
        consent.note_websocket(None, request_with(OFF))
        return marked(None)

    assert contextvars.copy_context().run(over_websocket) == {"spectre": False}


@pytest.mark.parametrize(
    ("header", "field", "expected"),
    [
        (b"Baseline", None, "baseline"),
        (b"baseline", True, "baseline"),
        (b"on", "baseline", "baseline"),
        (b"baseline", False, False),
        (b"off", "baseline", False),
        (b"baselin", None, False),
    ],
)
def test_a_baseline_outweighs_a_yes_and_a_users_no_outweighs_it(header, field, expected):
    params = {} if field is None else {"custom_params": {"spectre": field}}
    assert marked(request_with((OFF[0], header)), **params) == {"spectre": expected}


def test_other_custom_parameters_stay():
    preferred = {"custom_params": {"a": 1}}
    assert marked(request_with(OFF), preferred) == {"a": 1, "spectre": False}
    assert marked(request_with(OFF), preferred, custom_params={"b": 2}) == {"b": 2, "spectre": False}


@pytest.mark.skipif(VERSION != "0.5.23", reason="later, only the Rust server has gRPC, and that is refused")
@pytest.mark.parametrize("flags", [{"grpc_port": 50051}, {"smg_grpc_mode": True}])
def test_a_target_serves_grpc_only_to_those_who_opt_in(models, flags):
    def resolve(**more):
        args = spectre.server_args("target", model_path=str(models.target), zmq_port=free_port(), **more)
        args.resolve_once()
        return args

    with pytest.raises(spectre.SettingsError, match="add --spectre-opt-in"):
        resolve(**flags)
    assert resolve(**flags, opt_in=True)._spectre.opt_in
