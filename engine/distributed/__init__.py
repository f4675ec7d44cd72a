"""A group's ranks: what each does, and how the group starts and drives them."""
