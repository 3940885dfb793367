"""An identity provider that publishes its keys and signs tokens."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.upstream import Scripted


class Issuer(Scripted):
    def __init__(self):
        super().__init__(self._publish)
        self.keys = {"first": ec.generate_private_key(ec.SECP256R1())}

    def bearer(self, key=None, kid="first", algorithm="ES256", **changes):
        claims = {"iss": self.url, "aud": "audit", "exp": time.time() + 300, "email": "carol@example.com", **changes}
        claims = {name: value for name, value in claims.items() if value is not None}
        key = None if algorithm == "none" else key or self.keys[kid]
        return {"authorization": f"Bearer {jwt.encode(claims, key, algorithm, {'kid': kid})}"}

    def _publish(self, request):
        export = jwt.algorithms.ECAlgorithm.to_jwk
        keys = [{**export(key.public_key(), as_dict=True), "kid": kid} for kid, key in self.keys.items()]
        documents = {
            "/.well-known/oauth-authorization-server": {"jwks_uri": f"{self.url}/keys"},
            "/keys": {"keys": keys},
        }
        request.reply(json.dumps(documents.get(request.target)).encode(), 200 if request.target in documents else 404)
