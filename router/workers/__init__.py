"""The worker groups, as the router sees them. Start at registry.py.

discovery.py finds their addresses, connector.py keeps a connection to each, and group.py is the router's
handle on one. selector.py chooses the groups for a prompt, by the costs in placement.py.
membership.py and peers.py report the groups and the routers that come and go, to events.py.
"""
