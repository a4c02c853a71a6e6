import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from jupyter_dtrain.runtime.system.peer_connection import PeerConnection


@pytest.mark.parametrize(("token", "expected"), [("right", (1, 0)), ("wrong", (None, None))])
def test_agents_accept_only_peers_with_the_jobs_token(token, expected):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        peer = PeerConnection(socket.create_connection(listener.getsockname()))
        leader = PeerConnection(listener.accept()[0])
        seen_by_peer = pool.submit(peer.authenticate, token, 1)
        assert (leader.authenticate("right", 0), seen_by_peer.result()) == expected
    peer.close()
    leader.close()
