"""A private certificate authority, and the files of a server that it has signed."""

import trustme


def write_certificate(folder, *hosts, **options):
    """Returns the paths of the server's certificate, its key and the authority's certificate."""
    authority = trustme.CA()
    issued = authority.issue_cert(*(hosts or ["127.0.0.1"]), **options)
    paths = [folder / name for name in ("cert.pem", "key.pem", "authority.pem")]
    for path, pem in zip(paths, (issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem), strict=True):
        pem.write_to_path(path)
    return paths
