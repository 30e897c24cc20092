"""This module loads the certificate of `server.tls`, and makes the contexts with which clients trust it."""

import re
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import certifi

from kimi_launch.workers.spec.errors import LaunchError

MAX_BYTES = 2**20

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


class Certificate:
    """A certificate is a server's chain with its private key. Making one raises `LaunchError` if they cannot serve."""

    def __init__(self, cert_file: str, key_file: str) -> None:
        self._source = f"server.tls.cert_file {cert_file}"
        key_source = f"server.tls.key_file {key_file}"
        # The chain is handed to clients, so a private key in the same file must stay behind.
        self.chain = "".join(f"{each}\n" for each in _CERTIFICATE.findall(_read(cert_file, self._source)))
        if not self.chain:
            raise LaunchError(
                f"{self._source} holds no PEM certificate; see that the two files are not swapped, "
                "or convert it with `openssl x509 -inform der -in FILE -out cert.pem`"
            )
        if "PRIVATE KEY-----" not in _read(key_file, key_source):
            raise LaunchError(
                f"{key_source} holds no PEM private key; give the certificate's key, "
                "or convert it with `openssl pkey -in FILE -out key.pem`"
            )

        def refuse_to_ask() -> NoReturn:
            raise LaunchError(f"{key_source} is encrypted; decrypt it with `openssl pkey -in FILE -out key.pem`")

        self.server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.server_context.options |= ssl.OP_NO_RENEGOTIATION
        try:
            self.server_context.load_cert_chain(cert_file, key_file, refuse_to_ask)
            self._fields = self._handshake(None)
        except ssl.SSLCertVerificationError as error:
            raise LaunchError(f"clients would refuse {self._source}: {error.verify_message}; get a new one") from None
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise LaunchError(
                    f"{key_source} is not the key of {self._source}; give its key, "
                    "and put the server's own certificate first in that file"
                ) from None
            reason = (error.reason or "one is damaged").lower().replace("_", " ")
            raise LaunchError(f"cannot use {self._source} with {key_source}: {reason}; get a new pair") from None

    @property
    def hosts(self) -> list[str]:
        """Returns the names and addresses for which it was issued."""
        return [host for kind, host in self._fields.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]

    def is_valid_for(self, host: str) -> bool:
        with suppress(ssl.SSLError, ValueError):
            self._handshake(host)
            return True
        return False

    def ca_bundle(self) -> str:
        """Returns the authorities that this machine trusts, or those of SSL_CERT_FILE, and then the chain."""
        authorities = ssl.get_default_verify_paths().cafile or certifi.where()
        known = _CERTIFICATE.findall(Path(authorities).read_text(errors="replace"))
        return "\n".join([*known, self.chain])

    def client_context(self, *, check_hostname: bool = False) -> ssl.SSLContext:
        """Returns a context that trusts this chain alone."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.chain)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = check_hostname
        return context

    def _handshake(self, host: str | None) -> dict[str, Any]:
        """Connects a client to a server in memory, so that OpenSSL judges the dates and names as a client's will."""
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self.client_context(check_hostname=host is not None).wrap_bio(down, up, server_hostname=host)
        server = self.server_context.wrap_bio(up, down, server_side=True)
        for side in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        return client.getpeercert() or {}


def _read(path: str, source: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {source}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise LaunchError(f"{source} is larger than the limit of 1 MiB; give a PEM file")
    return data.decode("ascii", errors="replace")
