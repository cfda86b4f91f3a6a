"""Refuses at start-up what SPECTRE cannot serve exactly."""

from __future__ import annotations

import errno
import math
import socket
from typing import Any

from spectre.host import envs, model_config_of, resolving_view
from spectre.host.features import REFUSALS
from spectre.link.endpoints import is_loopback, is_same_user_only, replica_ports, require_private_folder
from spectre.link.keys import KeyFileError, load_drafter_keys, load_target_keys
from spectre.link.protocol import MAX_REPLICAS
from spectre.link.transport import LinkError
from spectre.plugin.unchecked_key import check_admin_key
from spectre.settings import CONSENT_HEADER, MAX_WIDTH, Settings, SettingsError

# These verify a chain with their own causal mask. Others would need one built each round.
_CHAIN_BACKENDS = ("fa3", "fa4", "flashinfer", "triton", "trtllm_mha", "trtllm_mla")
_PADDING_BACKENDS = ("flashinfer", "triton")


def check_given(args: Any, settings: Settings) -> None:
    """What can be told from the flags alone, before any model is read."""
    _check_features(args, settings)
    _check_width(args)
    _check_link(args, settings)


def check_resolved(server_args: Any, settings: Settings) -> None:
    from spectre.host import (
        current_platform,
        hybrid_gdn_config,
        ragged_verify_compact_enabled,
        uses_ssm_state,
    )

    args, model = resolving_view(server_args), model_config_of(server_args)
    _check_features(args, settings)
    is_recurrent = uses_ssm_state(model)
    kinds = {
        "a model that does not generate text": not model.is_generation,
        "an encoder-decoder model": model.is_encoder_decoder,
        "a model with recurrent layers other than Gated DeltaNet": is_recurrent
        and not hybrid_gdn_config(model),
    }
    if settings.role == "draft":
        kinds["a model that must keep its sliding window's KV apart"] = model.is_hybrid_swa
        # Its pool is sized as if every layer were a full one.
        kinds["a model whose sliding-window layers hold more KV a token than its full ones"] = (
            math.prod(window_shape(model, args.tp_size))
            > model.get_num_kv_heads(args.tp_size) * model.head_dim
        )
    for kind, applies in kinds.items():
        if applies:
            raise SettingsError(f"{kind} cannot have the {settings.role} role; choose another --model-path")
    if settings.role == "target":
        if (args.grpc_mode or args.grpc_port is not None) and not settings.opt_in:
            raise SettingsError(
                f"over gRPC a request's {CONSENT_HEADER} header is lost, so it could not opt out; "
                "serve over HTTP alone, or add --spectre-opt-in"
            )
        # Some models tell of their window only once loaded, so the worker asks again.
        check_sliding_window(model.is_hybrid_swa or model.attention_chunk_size is not None, args, args)
        has_adapters = args.enable_lora or args.lora_paths
        if ragged_verify_compact_enabled() and needs_one_length(model, is_recurrent, has_adapters):
            raise SettingsError(
                "a model with recurrent layers, multimodal positions or LoRA cannot verify a length for each "
                "request; unset SGLANG_RAGGED_VERIFY_MODE"
            )
        backends = list(_CHAIN_BACKENDS)
        if current_platform.is_out_of_tree():
            backends.append(current_platform.get_default_attention_backend())
        for backend in (
            args.attention_backend,
            args.prefill_attention_backend,
            args.decode_attention_backend,
        ):
            if backend is not None and backend not in backends:
                raise SettingsError(
                    f"attention backend {backend} cannot verify; use one of {', '.join(backends)}"
                )
            if backend in _PADDING_BACKENDS and ragged_verify_compact_enabled():
                raise SettingsError(
                    f"attention backend {backend} cannot verify a length for each request; "
                    "unset SGLANG_RAGGED_VERIFY_MODE, or use fa3 or trtllm_mha where the GPU has it"
                )


def needs_one_length(model: Any, is_recurrent: bool, has_adapters: Any) -> bool:
    """SGLang works out recurrent states, multimodal positions and each row's adapter for one width only."""
    return bool(is_recurrent or model.model_is_mrope or has_adapters)


def window_shape(model: Any, ranks: int) -> tuple[int, int]:
    """The KV heads that each rank has of a sliding-window layer, and their size."""
    if not model.is_hybrid_swa_compress:
        return model.get_num_kv_heads(ranks), model.head_dim
    return max(1, model.hf_text_config.swa_num_key_value_heads // ranks), model.swa_head_dim


def backend_of(flags: Any, phase: str) -> str:
    """The attention backend for "prefill" or "decode"."""
    return getattr(flags, f"{phase}_attention_backend") or flags.attention_backend


def check_sliding_window(has_window: bool, backends: Any, speculation: Any) -> None:
    """FlashInfer plans a verify without the window, so a chain's later tokens would see too far back."""
    verifies = backend_of(backends, speculation.speculative_attention_mode)
    if has_window and verifies == "flashinfer":
        raise SettingsError(
            "FlashInfer cannot verify a sliding-window model exactly; "
            "use --attention-backend triton, or fa3 where the GPU has it"
        )
    decodes = backend_of(backends, "decode")
    if has_window and decodes == "triton" != verifies:
        raise SettingsError(
            f"{verifies} would verify with another sliding window than triton decodes with; "
            "choose one --attention-backend for both"
        )


def check_http_port(args: Any) -> None:
    if args.node_rank == 0:
        _check_port(args.host, args.port, "--port")
    settings = args._spectre
    if settings.role == "draft" and args.port in (ports := replica_ports(settings, args.dp_size)):
        raise SettingsError(
            f"--port and --spectre-zmq-port are both {args.port}; change one"
            if len(ports) == 1
            else f"--port {args.port} is among the replicas' link ports, {ports[0]} to {ports[-1]}; "
            "change it or --spectre-zmq-port"
        )


def _check_features(args: Any, settings: Settings) -> None:
    for name, refused in REFUSALS:
        value = getattr(envs, name).get() if name.isupper() else getattr(args, name)
        if settings.role in refused.roles and refused.applies(value):
            feature = refused.feature.replace("{value}", str(value).upper())
            raise SettingsError(refused.message.format(role=settings.role, feature=feature))


def _check_width(args: Any) -> None:
    width, steps = args.speculative_num_draft_tokens, args.speculative_num_steps
    if width is not None and not 2 <= width <= MAX_WIDTH:
        raise SettingsError(f"--speculative-num-draft-tokens must be from 2 to {MAX_WIDTH}, not {width}")
    if steps is not None and not 1 <= steps < MAX_WIDTH:
        raise SettingsError(f"--speculative-num-steps must be from 1 to {MAX_WIDTH - 1}, not {steps}")
    if width is not None and steps is not None and width != steps + 1:
        raise SettingsError("--speculative-num-draft-tokens must be --speculative-num-steps plus 1; drop one")


def _check_link(args: Any, settings: Settings) -> None:
    check_admin_key(args)
    is_draft = settings.role == "draft"
    addresses = [(settings.zmq_addr, settings.zmq_port)] if is_draft else settings.drafter_addresses
    try:
        if settings.keys:
            (load_drafter_keys if is_draft else load_target_keys)(settings.keys)
        for host, port in addresses if is_same_user_only(settings) else ():
            if not is_loopback(host):
                raise SettingsError(
                    f"a drafter sees every prompt, so {'listening on' if is_draft else 'reaching'} {host} "
                    "needs encryption: run `spectre keygen` and pass --spectre-keys DIR, or waive it with "
                    "--spectre-insecure on both sides"
                )
            require_private_folder(host, port)
    except (KeyFileError, LinkError) as error:
        raise SettingsError(str(error)) from None
    if is_draft and args.node_rank == 0:
        _check_link_ports(settings.zmq_addr, replica_ports(settings, args.dp_size))


def _check_link_ports(host: str, ports: range) -> None:
    if len(ports) > MAX_REPLICAS + 1:
        raise SettingsError(f"a drafter can have {MAX_REPLICAS + 1} replicas; lower --dp-size")
    several = f", from which the replicas take {len(ports)} ports in a row" if len(ports) > 1 else ""
    for port in ports:
        _check_port(host, port, f"--spectre-zmq-port{several}")


def _check_port(host: str, port: int, flag: str) -> None:
    host = host.strip("[]")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SettingsError(
                f"port {port} is in use; stop what holds it, or choose another {flag}"
            ) from None
        raise SettingsError(
            f"cannot listen on {host}:{port} ({error}); check the address and {flag}"
        ) from None
