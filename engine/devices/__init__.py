"""What hardware a host has, and where a group's ranks go on it. No network, and no device runtime."""
