"""Tells a kernel whether its page is the owner's alone.

The server tells it through the environment, to which Voilà adds the request's host and headers.
"""

import os

PROXY_HEADERS = ["Forwarded", "X-Forwarded-For", "X-Real-IP"]
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1", "[::1]")
_OWNERS_ALONE = "SINK_EXPLORER_OWNERS_ALONE"


def note_server(host: str, base_url: str, token_is_given: bool) -> None:
    """Record for the kernels whether the server's options are those of a page that is shared."""
    alone = host in _THIS_MACHINE and not base_url.strip("/") and not token_is_given
    os.environ[_OWNERS_ALONE] = "1" if alone else ""


def others_can_reach() -> bool:
    """False in a notebook, whose users can run any code anyway, and in an unshared dashboard."""
    given = os.environ.get
    if not given("SERVER_SOFTWARE", "").startswith("voila"):
        return False
    proxied = any(given(f"HTTP_{name.upper().replace('-', '_')}") for name in PROXY_HEADERS)
    return proxied or given("SERVER_NAME") not in _THIS_MACHINE or not given(_OWNERS_ALONE)
