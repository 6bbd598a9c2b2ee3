"""An agent's conversations, written for this benchmark: tool calls, JSON answers and edits.

Each has five turns. Its earlier answers are scripted, so that every mode gets the same prompts.
"""

import json
import random
from typing import Any, NamedTuple

_NAMES = ("Ann Weber", "Raj Patel", "Mia Rossi", "Tom Novak", "Eva Silva", "Ken Ito", "Ida Berg")
_CITIES = ("Paris", "Tokyo", "Cairo", "Lima", "Oslo", "Perth", "Quito", "Delhi", "Turin")
_ITEMS = ("lamp", "kettle", "monitor", "backpack", "printer", "chair", "camera", "router")
_FAULTS = ("arrived broken", "never came", "is the wrong colour", "stopped working")


def _object(**fields: Any) -> dict[str, Any]:
    kinds = {
        name: {"type": kind} if isinstance(kind, str) else kind for name, kind in fields.items()
    }
    return {
        "type": "object",
        "properties": kinds,
        "required": [*kinds],
        "additionalProperties": False,
    }


TOOLS = {
    "find_order": _object(customer_name="string", order_number="integer"),
    "send_replacement": _object(order_number="integer", item="string", delivery_city="string"),
}
CALL = {"anyOf": [_object(name={"const": name}, arguments=each) for name, each in TOOLS.items()]}
TICKET = _object(
    customer_name="string",
    order_number="integer",
    problem_summary="string",
    priority={"enum": ["low", "normal", "high"]},
    is_resolved="boolean",
)
_SYSTEM = "You are a shop's support agent. Your tools and their arguments: " + json.dumps(
    {name: [*each["properties"]] for name, each in TOOLS.items()}
)


class Turn(NamedTuple):
    messages: list[dict[str, str]]
    schema: dict[str, Any] | None  # that binds the answer

    def as_text(self) -> str:
        """For a model with no chat template."""
        lines = (f"{each['role']}: {each['content']}\n" for each in self.messages)
        return f"{''.join(lines)}assistant: "


def conversation(chance: random.Random) -> list[Turn]:
    name, city, item, fault = map(chance.choice, (_NAMES, _CITIES, _ITEMS, _FAULTS))
    number = chance.randrange(1000, 9999)
    find = {"customer_name": name, "order_number": number}
    send = {"order_number": number, "item": item, "delivery_city": city}
    note = (
        f"Dear {name}, we are sorry that your {item} {fault}. A new one is on its way to {city}, "
        "and should arrive on Monday. You need not send anything back."
    )
    script: list[tuple[str, dict[str, Any] | None, Any]] = [
        (
            f"I am {name}. The {item} of order {number} {fault}. Find the order.",
            CALL,
            {"name": "find_order", "arguments": find},
        ),
        (
            f"Result: a {item}, sent to {city}. Send a replacement.",
            CALL,
            {"name": "send_replacement", "arguments": send},
        ),
        ("Result: it will arrive on Monday. Write a short note to the customer.", None, note),
        (
            "Repeat the note, with Friday in place of Monday.",
            None,
            note.replace("Monday", "Friday"),
        ),
        ("Close the ticket, in JSON.", TICKET, None),
    ]
    messages, turns = [{"role": "system", "content": _SYSTEM}], []
    for question, schema, answer in script:
        messages.append({"role": "user", "content": question})
        turns.append(Turn([*messages], schema))
        content = answer if isinstance(answer, str) else json.dumps(answer)
        messages.append({"role": "assistant", "content": content})
    return turns
