"""Creates and renews the webhook's certificate, so that the chart need not render a new one."""

import base64
import logging
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from moetune_operator._kube.client import Api
from moetune_operator._resource.names import Manifest

logger = logging.getLogger("moetune")
_CONFIGURATION = "MutatingWebhookConfiguration"
_LIFE, _RENEW_BEFORE = timedelta(days=3650), timedelta(days=365)
_PEM = serialization.Encoding.PEM


def keep_current(api: Api, namespace: str, name: str) -> None:
    """Renew the certificate if it is due, and make the API server trust it.

    The Secret, the Service and the webhook's configuration are all called `name`.
    """
    if (configuration := api.get(_CONFIGURATION, "", name)) is None:
        return
    secret = api.get("Secret", namespace, name)
    found = _certificates((secret or {}).get("data", {}).get("tls.crt", ""))
    if not found or found[0].not_valid_after_utc < datetime.now(UTC) + _RENEW_BEFORE:
        wanted = _build_secret(configuration, namespace, name)
        if secret:
            api.replace(wanted)
        elif api.create(wanted) is None:
            return
        logger.info("Made a certificate for the webhook")
        found = _certificates(wanted["data"]["tls.crt"])
    clients = [webhook["clientConfig"] for webhook in configuration["webhooks"]]
    trusted = _certificates(clients[0].get("caBundle", ""))
    if any(found[0] not in _certificates(client.get("caBundle", "")) for client in clients):
        # The previous one stays trusted, since the webhook serves it until its volume is updated.
        bundle = b"".join(
            each.public_bytes(_PEM) for each in list(dict.fromkeys([found[0], *trusted]))[:2]
        )
        for client in clients:
            client["caBundle"] = _encode(bundle)
        api.replace(configuration)


def _build_secret(configuration: Manifest, namespace: str, name: str) -> Manifest:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "moetune-webhook")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + _LIFE)
        .add_extension(
            x509.SubjectAlternativeName([x509.DNSName(f"{name}.{namespace}.svc")]), False
        )
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    owner = {key: configuration[key] for key in ("apiVersion", "kind")}
    owner |= {"name": name, "uid": configuration["metadata"]["uid"]}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": namespace, "ownerReferences": [owner]},
        "type": "kubernetes.io/tls",
        "data": {"tls.crt": _encode(certificate.public_bytes(_PEM)), "tls.key": _encode(private)},
    }


def _certificates(encoded: str) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(base64.b64decode(encoded))
    except ValueError:
        return []


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
