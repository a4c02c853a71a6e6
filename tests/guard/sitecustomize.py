"""Keeps the tests, and every Python that they start, on this machine, and speeds up their imports."""

import gc
import os
import sys

_OWN_NAMES = (None, "", "localhost", "::", "::1", "0.0.0.0", os.uname().nodename)
# Set only inside a network namespace that a test has made, from which no route leads out.
_OWN_NETWORKS = ("127.", "::ffff:127.", *os.environ.get("TESTS_OWN_NETWORK", "").split())


def _refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in _OWN_NAMES and not host.startswith(_OWN_NETWORKS):
        raise PermissionError(f"tests must not reach {host}")


sys.addaudithook(_refuse_other_hosts)

# jsonschema works without this module, whose import would cost every Ray worker two seconds.
sys.modules["rfc3987_syntax"] = None

# Importing an SDK or a framework spends a fifth of its time in garbage collections that free nothing.
gc.set_threshold(50_000)

if _address := os.environ.get("TESTS_PRELOADED_PYTHON"):
    _command = " ".join(getattr(sys, "orig_argv", ()))
    if any(
        f"from jupyter_dtrain.{name} import main" in _command
        for name in ("follower.main", "client.backend_calls")
    ):
        import preloading

        preloading.hand_over(f"{_address}.socket", detach=True)

# A job's own Ray processes start as they do for users, since its variables and paths are under test there.
if "TEST_RAY_NODE" in os.environ and "DTRAIN_JOB_ID" not in os.environ and "/ray/_private/" in sys.argv[0]:
    import preloading

    preloading.join_ray_node(os.environ["TEST_RAY_NODE"])
