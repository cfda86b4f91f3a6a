"""Whether a request's sender lets a drafter see it, wherever they said so.

Every answer ends up in the request's `custom_params`, which is all that the scheduler reads.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextvars import ContextVar
from enum import IntEnum
from typing import Any

from spectre.host import get_serving
from spectre.settings import CONSENT_HEADER

_FIELD = "spectre"


class Consent(IntEnum):
    NO = 0
    BASELINE = 1  # A no from whoever measures plain decoding on this server. It is no user's request.
    UNSAID = 2
    YES = 3

    @property
    def is_no(self) -> bool:
        return self < Consent.UNSAID


_IN_HEADER = {"on": Consent.YES, "baseline": Consent.BASELINE}
_IN_FIELD = {Consent.NO: False, Consent.BASELINE: "baseline", Consent.YES: True}

# SGLang passes a WebSocket's requests on without their connection.
_websocket: ContextVar[Any] = ContextVar("websocket", default=None)
# By the id of each response that SGLang stores, since a later request may continue its conversation
_stored: dict[str, Consent] = {}


def consent_in(custom_params: Any) -> Consent:
    """Anything but a plain yes is a no, since this switch guards privacy."""
    if not isinstance(custom_params, dict) or _FIELD not in custom_params:
        return Consent.UNSAID
    if custom_params[_FIELD] == _IN_FIELD[Consent.BASELINE]:
        return Consent.BASELINE
    return Consent.YES if custom_params[_FIELD] in (True, "true") else Consent.NO


def mark_request(manager: Any, obj: Any, request: Any = None) -> None:
    """Every route passes through here. One no outweighs any yes."""
    if (request := request or _websocket.get()) is None or not hasattr(obj, "sampling_params"):
        return
    body = _body_of(request)
    answers = {*_in_headers(request.headers), *_in_body(body), *_in_form(getattr(request, "_form", None))}
    said = min(answers - {Consent.UNSAID}, default=Consent.UNSAID)
    path = getattr(request, "scope", {}).get("path", "")
    if path.endswith("/responses") and get_serving().enable_response_store:
        said = _stored[obj.rid] = min(said, _stored.get(body.get("previous_response_id") or "", said))
    if said != Consent.UNSAID:
        preferred, params = manager.preferred_sampling_params or {}, obj.sampling_params
        is_batch = isinstance(params, list)
        marked = [_marked(each or {}, preferred, said) for each in (params if is_batch else [params])]
        obj.sampling_params = marked if is_batch else marked[0]


def note_websocket(_serving: Any, websocket: Any) -> None:
    _websocket.set(websocket)


def inherit_from_session(req: Any, session: Any, *args: Any, **kwargs: Any) -> None:
    """A turn's prompt holds the earlier turns, so it has no more consent than they had."""
    params = req.sampling_params
    own = consent_in(params.custom_params)
    least = session._spectre_consent = min(own, getattr(session, "_spectre_consent", own))
    if least != own:
        params.custom_params = _with_consent(params.custom_params, least)


def load_in_workers(port_args: Any, server_args: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Tokenizer workers of SGLang 0.5 load no plugin. They do unpickle this before they serve."""
    return (port_args, server_args, _LoadsPlugins(info)), {}


class _LoadsPlugins(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _after_loading_plugins, (dict(self),)


def _after_loading_plugins(info: dict[str, Any]) -> dict[str, Any]:
    from spectre.host import load_plugins
    from spectre.plugin.required_hooks import require_launch_hooks

    load_plugins()
    require_launch_hooks()
    return info


def _body_of(request: Any) -> dict[str, Any]:
    """Most routes have dropped the field by now. A body may be large, so it is seldom parsed again."""
    raw = getattr(request, "_body", b"")
    body = json.loads(raw) if b'"custom_params"' in raw or b'"previous_response_id"' in raw else None
    return body if isinstance(body, dict) else {}


def _in_headers(headers: Any) -> Iterator[Consent]:
    # A request of the gRPC bridge has only `get`.
    values = headers.getlist(CONSENT_HEADER) if hasattr(headers, "getlist") else [headers.get(CONSENT_HEADER)]
    return (_IN_HEADER.get(value.lower(), Consent.NO) for value in values if value is not None)


def _in_body(body: dict[str, Any]) -> Iterator[Consent]:
    """At the top, or one level down as in `sampling_params`, Ollama's `options` or `extra_body`."""
    holders = (holder for holder in (body, *body.values()) if isinstance(holder, dict))
    return (consent_in(holder.get("custom_params")) for holder in holders)


def _in_form(form: Any) -> Iterator[Consent]:
    """OpenAI's client writes the field like this beside an audio file."""
    values = form.getlist(f"custom_params[{_FIELD}]") if form else ()
    return (consent_in({_FIELD: value}) for value in values)


def _marked(params: dict[str, Any], preferred: dict[str, Any], said: Consent) -> dict[str, Any]:
    custom = params.get("custom_params", preferred.get("custom_params"))
    said = min(said, own) if (own := consent_in(custom)).is_no else said
    return params | {"custom_params": _with_consent(custom, said)}


def _with_consent(custom_params: Any, consent: Consent) -> dict[str, Any]:
    others = dict(custom_params) if isinstance(custom_params, dict) else {}
    others.pop(_FIELD, None)
    return others if consent == Consent.UNSAID else others | {_FIELD: _IN_FIELD[consent]}
