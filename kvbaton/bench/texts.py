"""The prompts of the workloads that need real text, because drafts cannot guess random tokens."""

QUESTIONS = (
    "Explain why the seasons change, as you would to a curious child.",
    "Plan a week of simple vegetarian dinners for two people.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "What is the difference between a virus and a bacterium?",
    "Plan a three-day walking trip for a beginner, with a packing list.",
    "Write a SQL query that finds each customer's latest order, and explain it.",
    "Explain how compound interest works, with an example.",
    "Write a polite email that asks a landlord to repair a broken heater.",
)

EDIT_REQUEST = """Here is a Python file.

```python
class Warehouse:
    def __init__(self, name, capacity):
        self.name = name
        self.capacity = capacity
        self.stock = {}

    def used_space(self):
        return sum(self.stock.values())

    def receive(self, item, quantity):
        if quantity <= 0:
            raise ValueError("the quantity must be positive")
        if self.used_space() + quantity > self.capacity:
            raise ValueError(f"{self.name} has no room for {quantity} of {item}")
        self.stock[item] = self.stock.get(item, 0) + quantity

    def ship(self, item, quantity):
        available = self.stock.get(item, 0)
        if quantity > available:
            raise ValueError(f"{self.name} has only {available} of {item}")
        if quantity == available:
            del self.stock[item]
        else:
            self.stock[item] = available - quantity

    def running_low(self, threshold=5):
        return sorted(item for item, count in self.stock.items() if count < threshold)


def transfer(source, target, item, quantity):
    source.ship(item, quantity)
    try:
        target.receive(item, quantity)
    except ValueError:
        source.receive(item, quantity)
        raise


def report(warehouses):
    lines = []
    for warehouse in warehouses:
        percent = 100 * warehouse.used_space() / warehouse.capacity
        lines.append(f"{warehouse.name}: {percent:.0f}% full")
        for item in warehouse.running_low():
            lines.append(f"  reorder {item}")
    return lines
```

Rename the method used_space to occupied, and repeat the whole file with that change."""
