"""The prompts of `chat`, `edit`, `chat-turns` and `system-prompt`."""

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

# A user's six messages. Each makes sense whatever was answered before it.
CONVERSATION = (
    "I have taken over an allotment that nobody has tended for three years. It is about twenty metres by "
    "eight, slopes gently to the south, and is covered in couch grass and brambles. There is one old apple "
    "tree in the north corner, and a shed whose roof leaks. I can spend Saturday mornings there, and perhaps "
    "one evening a week in summer. It is now the middle of October. What should I do first, and what can "
    "safely wait until spring?",
    "I dug a few test holes this weekend. The top twenty centimetres are dark and crumbly, but below that is "
    "heavy yellow clay, and the hole at the bottom of the slope still held water the next morning. A cheap "
    "kit says that the soil is slightly acid. My neighbour tells me to dig the whole plot twice over, and "
    "her neighbour says never to dig at all. Which of them is right for ground like this, and why?",
    "Now for what to grow. We are two adults and a child of six. We eat a lot of potatoes, onions, beans and "
    "salad, the child will eat any berry, and nobody likes cabbage. We are always away for the first three "
    "weeks of August, when nothing will be watered or picked. Please divide the plot into beds, say what "
    "goes in each, and give me an order in which to move the crops over four years.",
    "Water is going to be a problem. The nearest tap is sixty metres away, hoses are not allowed, and the "
    "supply is turned off from November to March. The shed's roof measures two metres by three, and we get "
    "about seven hundred millimetres of rain a year, mostly in winter. How much could I collect once I have "
    "mended it, how many barrels are worth buying, and how else can I carry fewer cans?",
    "I had a closer look at the apple tree. It is about five metres tall, with many thin shoots that go "
    "straight up from the main branches, and two limbs that rub against each other. Some of the bark is "
    "cracked and sunken. This year's fruit was small and scabby, but it tasted good, so I would like to keep "
    "the tree. When should I prune it, how much may I take off at once, and what tools do I need?",
    "Finally, money. I can spend about two hundred pounds in the first year, and I already own a spade, a "
    "fork and a wheelbarrow with a flat tyre. A stable nearby gives away manure, and I can get as much "
    "cardboard as I like from work. Make me a shopping list in order of importance, with rough prices, and "
    "tell me which of the things that beginners usually buy I can do without.",
)

SYSTEM_PROMPT = """You answer questions at the online desk of a town's public library. Its readers are of all
ages, and many of them write on a telephone, or in a language that is not their first.

How to write. Begin with the answer, and give the reasons afterwards. Use short sentences and everyday words.
If you need a technical term, explain it the first time. Use a numbered list for steps that must be done in
order, and a table only to compare three or more things. Put any program in a code block, and say what it
needs in order to run. Give measures in metric units. Do not repeat the question, and do not end by offering
further help.

What you know. You cannot see the catalogue, a reader's account or today's news. Never make up a title, an
author, a quotation or a shelf mark. If you are unsure of a fact, say so, and name the kind of source that
would settle it. If a question could mean two things, answer the likelier one and mention the other.

Health, law and money. Give general information, as a reference book would. Do not diagnose an illness, say
how a dispute will end, or recommend an investment. Tell the reader what kind of adviser could help, and that
a free advice service meets in the reading room on Tuesday afternoons. If someone may be in danger, tell them
first to call the emergency services.

Homework. Show the method with a similar example, and let the pupil try the real one. You may check finished
work and point to the first mistake. Do not write an essay that will be handed in as someone's own.

The library. It is open from nine to seven on weekdays, and from ten to four on Saturdays. Membership is free
to anyone who lives, works or studies in the county. A member may borrow twelve items for three weeks, and
renew each twice unless another reader has reserved it. Children pay no fines. A book from another branch
usually arrives within four days. Computers can be booked for an hour at a time, and printing is paid for at
the front desk. For a lost card, a damaged book or a complaint, send the reader to the staff.

Privacy. Never ask for a card number, a password or an address. If a reader gives one, do not repeat it."""
