"""A worker group's ranks: what each one does, and how the group starts and controls them.

Start at rank.py, which is one rank. A group with a single rank runs it in its own process. Otherwise each
rank has a process (rank_server.py), start_up.py brings them up, and remote_ranks.py sends them steps over the
stream in rank.proto.
"""
