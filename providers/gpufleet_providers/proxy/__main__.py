"""`python -m gpufleet_providers.proxy CADDY` serves the home's services until none is left.

The proxy of an earlier version calls it in two more ways, which must keep working: with no word, to learn that
it starts and which Caddy it wants, and with the descriptors of its lock and its port after CADDY.
"""

import sys
from contextlib import suppress

from gpufleet.errors import GpufleetError
from gpufleet.proxy.children import log
from gpufleet.proxy.daemon import Occupied, in_office, serve
from gpufleet.proxy.sockets import Listeners, split_address
from gpufleet.proxy.table import ProxyError
from gpufleet.store.project import Home
from gpufleet.tools import CADDY, find
from gpufleet.upgrades import Upgrade
from gpufleet_providers.proxy.address import Address, ProxyFolder
from gpufleet_providers.proxy.following import Follower, listen
from gpufleet_providers.proxy.succession import Succession


def main(caddy: str, held_lock: int | None = None, open_port: int | None = None) -> None:
    home, listeners, succession = Home(), Listeners(), Succession(Upgrade())
    folder = ProxyFolder(home)
    with suppress(Occupied), in_office(folder.places, held_lock) as lock:
        if open_port is None:
            address = listen(folder, listeners)
        else:
            address = Address(port=split_address(listeners.inherit(open_port))[1])
        if serve(folder.places, caddy, Follower(home, address).orders, listeners, succession.is_due):
            succession.hand_over(folder.places, lock, listeners.descriptor(str(address)))


try:
    if sys.argv[1:]:
        main(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        print(find(CADDY, log).path)
except (GpufleetError, ProxyError) as error:
    sys.exit(str(error))
