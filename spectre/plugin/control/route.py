"""The HTTP route that takes an order, checks who sent it, and collects each rank's answer."""

from __future__ import annotations

import logging
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from spectre.link.orders import MAX_ORDER_BYTES, PATH, Order, Refusal, read_order
from spectre.plugin.control import envelope, permission
from spectre.plugin.flags import settings_of

logger = logging.getLogger(__name__)


def install(server_args: Any, *args: Any, **kwargs: Any) -> None:
    """Runs in the main process, before it starts any other."""
    if settings_of(server_args) is None:
        return
    envelope.make_seal(server_args)
    _add_route()


def _add_route() -> None:
    from spectre.host import app, guard_as_admin

    guard_as_admin(PATH, _control)
    app.add_route(PATH, _control, methods=["POST"])


async def _control(request: Request) -> JSONResponse:
    from spectre.host import get_global_state, get_serving

    manager = get_global_state().tokenizer_manager
    peer = request.client.host if request.client else ""
    settings, admin_key = settings_of(manager.server_args), get_serving().admin_api_key
    if settings is None:
        return _refuse(404, peer, "this server has no SPECTRE role")
    if admin_key and not _has_key(request, admin_key):
        return _refuse(401, peer, "the admin key is missing or wrong")
    try:
        order = read_order(await _read_body(request))
    except Refusal as refusal:
        return _refuse(400, peer, str(refusal))
    try:
        is_local = permission.is_local(peer, list(request.headers))
        permission.check_additions(order, settings, is_admin=bool(admin_key), is_local=is_local)
    except Refusal as refusal:
        return _refuse(403, peer, str(refusal))
    return await _pass_on(order, manager)


def _has_key(request: Request, admin_key: str) -> bool:
    """SGLang's middleware checks it too, but adding a drafter must not depend on how the app was set up."""
    from spectre.host import AuthLevel, decide_request_auth

    header = request.headers.get("Authorization", "")
    return header.isascii() and bool(
        decide_request_auth(
            method="POST",
            path=PATH,
            authorization_header=header,
            api_key=None,
            admin_api_key=admin_key,
            auth_level=AuthLevel.ADMIN_OPTIONAL,
        ).allowed
    )


async def _read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_ORDER_BYTES:
            raise Refusal(f"the order is over {MAX_ORDER_BYTES} bytes; name fewer drafters at once")
    return body


async def _pass_on(order: Order, manager: Any) -> JSONResponse:
    """The manager's own `set_internal_state` would keep only whether each rank applied, and not why."""
    from spectre.host import SetInternalStateReq

    manager.auto_create_handle_loop()
    message = SetInternalStateReq(server_args=envelope.wrap(order, manager.server_args))
    answers = await manager.set_internal_state_communicator(message)
    if refusals := [answer.rid for answer in answers if not answer.updated]:
        partly = f" ({len(refusals)} of {len(answers)} ranks)" if len(refusals) < len(answers) else ""
        return JSONResponse({"error": f"{refusals[0]}{partly}"}, 409)
    return JSONResponse({"ranks": [answer.rid for answer in answers]})


def _refuse(code: int, peer: str, reason: str) -> JSONResponse:
    logger.warning("SPECTRE control refused for %r: %s", peer, reason)
    return JSONResponse({"error": reason}, code)
