"""The picker's gRPC port: Envoy's external processor, and gRPC's health check."""

import contextlib
import ssl
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from worker.net.http import join_host_port, listen
from worker.net.tls import load_certificate
from worker.protocol.errors import RequestError, SetupError

from ..config.router_settings import RouterSettings
from . import messages
from .channel import Channel
from .picking import Picker

MESSAGE_OVERHEAD_BYTES = 1 << 20
SELF_SIGNED_DAYS = 3650


@contextlib.asynccontextmanager
async def serving_picker(picker: Picker, settings: RouterSettings) -> AsyncIterator[int]:
    """Gives the port. It serves until the block ends, and then lets running requests finish."""
    message_bytes = min(settings.limits.max_body_bytes + MESSAGE_OVERHEAD_BYTES, (1 << 31) - 1)
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": message_bytes}
    server = grpc.aio.server(handlers=_handlers(picker), options=list(options.items()))
    with listen(settings.host, settings.picker_port or 0, "--picker-port") as probe:  # which names a taken port's cause
        host, port = probe.getsockname()[:2]
    if settings.picker_plaintext:
        server.add_insecure_port(join_host_port(host, port))
    else:
        server.add_secure_port(join_host_port(host, port), _credentials(settings.tls_cert, settings.tls_key))
    await server.start()
    try:
        yield port
    finally:
        await server.stop(settings.drain_s)


def _handlers(picker: Picker) -> list[Any]:
    async def process(_: object, context: Any) -> None:
        await picker.process(Channel(context))

    async def check(request: Any, context: Any) -> Any:
        if request.service not in ("", "liveness", "readiness", messages.PROCESSOR):
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        try:
            if request.service != "liveness":
                await picker.status.readiness()
        except RequestError:
            return messages.HealthCheckResponse(status=messages.NOT_SERVING)
        return messages.HealthCheckResponse(status=messages.SERVING)

    processor = grpc.stream_stream_rpc_method_handler(
        process, messages.ProcessingRequest.FromString, messages.ProcessingResponse.SerializeToString
    )
    health = grpc.unary_unary_rpc_method_handler(
        check, messages.HealthCheckRequest.FromString, messages.HealthCheckResponse.SerializeToString
    )
    return [
        grpc.method_handlers_generic_handler(messages.PROCESSOR, {"Process": processor}),
        grpc.method_handlers_generic_handler(messages.HEALTH, {"Check": health}),
    ]


def _credentials(cert_file: str | None, key_file: str | None) -> Any:
    """The operator's files are read again for each connection, so a renewed certificate needs no restart."""
    if cert_file is None:
        return grpc.ssl_server_credentials([_self_signed()])

    def read() -> Any:
        load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert_file, key_file)
        pair = Path(key_file or cert_file).read_bytes(), Path(cert_file).read_bytes()
        return grpc.ssl_server_certificate_configuration([pair])

    def renewed() -> Any:
        with contextlib.suppress(SetupError, OSError):  # the last good one stays
            return read()

    return grpc.dynamic_ssl_server_credentials(read(), renewed)


def _self_signed() -> tuple[bytes, bytes]:
    """A key and its certificate, in PEM. Gateways expect TLS of a picker, and do not check its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "warmroute")])
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(SELF_SIGNED_DAYS)
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key_pem, builder.sign(key, hashes.SHA256()).public_bytes(pem)
