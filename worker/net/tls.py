"""TLS contexts from an operator's files."""

import ssl

from ..protocol.errors import SetupError


def server_context(cert_file: str | None, key_file: str | None) -> ssl.SSLContext | None:
    if not cert_file:
        if key_file:
            raise SetupError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    load_certificate(context, cert_file, key_file)
    return context


def load_certificate(context: ssl.SSLContext, cert_file: str, key_file: str | None) -> None:
    """For new connections. The files are tried first, since a failure would leave `context` without a key."""
    try:
        for each in (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), context):
            each.load_cert_chain(cert_file, key_file, password=str)  # which keeps OpenSSL from asking for one
    except ssl.SSLError:
        raise SetupError(
            f"{key_file or cert_file} must hold the unencrypted PEM key of the PEM in {cert_file}"
        ) from None
    except OSError as error:
        raise SetupError(f"cannot read --tls-cert or --tls-key: {error.strerror}") from None


def client_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise SetupError(f"{ca_file} holds no PEM certificate") from None
    except OSError as error:
        raise SetupError(f"cannot read {ca_file}: {error.strerror}") from None
