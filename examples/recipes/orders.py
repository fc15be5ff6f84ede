"""A generated task for chat.yaml: orders at a cafe, each with the ticket that the till expects."""

import json
import random
import zlib

from isotrain.trainer.data import Chat, corpus
from isotrain.trainer.data.text import NameOrFolder

NAMES = "Ada Ben Chloe Dev Emma Farid Grace Hugo Iris Jon Kim Leo Maya Noah Olga Paul Rosa Sam"
DRINKS = "latte mocha espresso cappuccino tea americano lemonade smoothie"
SIZES = {"small": "S", "little": "S", "medium": "M", "regular": "M", "large": "L", "big": "L"}
COUNTS = ("one", "two", "three", "four", "five")
PHRASES = (
    "{order} for {name}, please.",
    "Hi, I'm {name}. Could I get {order}?",
    "{name} would like {order}.",
    "Can we have {order}? The name is {name}.",
    "I'll take {order}. It's for {name}.",
)


def order(draw: random.Random) -> dict[str, str]:
    name, drink = draw.choice(NAMES.split()), draw.choice(DRINKS.split())
    size, count = draw.choice(list(SIZES)), draw.randint(1, len(COUNTS))
    words = f"{COUNTS[count - 1]} {size} {drink}{'s' * (count > 1)}"
    prompt = draw.choice(PHRASES).format(order=words, name=name)
    ticket = {"name": name, "drink": drink, "size": SIZES[size], "count": count}
    return {"prompt": prompt[0].upper() + prompt[1:], "completion": json.dumps(ticket)}


def orders(tokenizer: NameOrFolder, length: int, count: int = 400) -> Chat:
    draw = random.Random(0)
    data = "".join(json.dumps(order(draw)) + "\n" for _ in range(count)).encode()
    file = corpus.cache_folder(None) / f"orders-{zlib.crc32(data):08x}.jsonl"
    corpus.write_once(file, [data])
    return Chat(file, tokenizer, length)
