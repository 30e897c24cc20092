"""The named keys of the deployment under test, and its certificate."""

import json
import secrets
import ssl
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.certificates import write_certificate


class Credentials(NamedTuple):
    settings: list[str]
    user_key: str
    admin_key: str
    tls: ssl.SSLContext | None


@contextmanager
def credentials(tls):
    user_key, admin_key = secrets.token_hex(16), secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        keys = [{"name": "users", "key": user_key}, {"name": "operator", "key": admin_key, "admin": True}]
        (keys_file := Path(folder, "keys.yaml")).write_text(json.dumps(keys))
        settings, context = [f"server.api_keys_file={keys_file}"], None
        if tls:
            cert, key, authority = write_certificate(Path(folder))
            cert.write_text(cert.read_text() + authority.read_text())  # so that the run folder's ca.pem has the root
            settings.append(f"server.tls={{cert_file: {cert}, key_file: {key}}}")
            context = ssl.create_default_context(cafile=authority)
        yield Credentials(settings, user_key, admin_key, context)
