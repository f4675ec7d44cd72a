"""The protobuf package kvbaton.v1. `make protos` regenerates the stubs.

router.proto and types.proto are public; start there. worker.proto is between routers and groups,
transfer.proto between groups, rank.proto within a group, relay.proto between gateways and routers, and
launcher.proto between routers and `kvbaton serve`.
"""
