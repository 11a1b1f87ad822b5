"""Several hosts, through `jax.distributed`. A host is a process, and a node may hold several.

With one host, each function does the obvious thing. Otherwise all hosts must make the same calls in the same order.
"""

from transformer.hosts.joining import devices_found, is_lost_host, join
from transformer.hosts.messages import from_all, from_leader, is_leader, leader_first, note_once, on_leader
from transformer.hosts.sharing import check_shared, drop_unshared_cache

__all__ = [
    "check_shared",
    "devices_found",
    "drop_unshared_cache",
    "from_all",
    "from_leader",
    "is_leader",
    "is_lost_host",
    "join",
    "leader_first",
    "note_once",
    "on_leader",
]
