"""Connections to an egress proxy are used again only if it keeps them open."""

import time

from tests.support.cli import eventually
from tests.support.upstream import Proxy, Scripted, answer, call


def test_a_proxy_that_closes_silently_after_each_reply_fails_no_call(home):
    def answer_and_close(request):
        answer(request)
        time.sleep(0.02)
        request.close()

    with (
        Scripted(answer_and_close) as egress,
        Proxy(home, "--target", egress.url, "--egress-proxy", egress.url) as proxy,
    ):
        assert [proxy.client.post("/", json=call("any")).status_code for _ in range(20)] == [200] * 20


def test_a_proxy_that_keeps_connections_has_them_used_again(home):
    with Scripted() as egress, Proxy(home, "--target", egress.url, "--egress-proxy", egress.url) as proxy:

        def two_calls_share_a_connection():
            for _ in range(2):
                proxy.client.post("/", json=call("any")).raise_for_status()
            return egress.requests[-1].sock is egress.requests[-2].sock

        eventually(two_calls_share_a_connection)
