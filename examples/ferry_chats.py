"""Writes the made-up help desk chats that docs/finetune.md walks through.

python examples/ferry_chats.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

ISLANDS = {
    "Ashholm": ("7:15", 12),
    "Brinesay": ("8:40", 18),
    "Corvey": ("9:05", 9),
    "Dunnet Rock": ("10:30", 21),
    "Eiderby": ("11:50", 15),
    "Fulmar": ("13:20", 27),
}
"""When the boat leaves, and the fare."""
OPENINGS = ("", "Hi! ", "Hello. ", "Sorry, ", "Quick one: ", "Good morning. ", "Hey, ", "One more thing: ")
TOPICS = {
    "time": (
        ("When is the boat to {island}?", "What time for {island}?", "When can I get to {island}?"),
        "The {island} boat leaves at {time}.",
    ),
    "fare": (
        ("How much is {island}?", "What is the fare to {island}?", "Price of a ticket to {island}?"),
        "A ticket to {island} is {fare} crowns.",
    ),
    "booking": (
        ("Book {seats} seats to {island}.", "We are {seats}, going to {island}.", "{island} for {seats}."),
        "Booked: {seats} seats to {island} at {time}.",
    ),
    "bikes": (
        ("Can I take a bike to {island}?", "Are bikes allowed to {island}?", "Bicycle to {island}?"),
        "Yes, bikes ride free to {island} on the lower deck.",
    ),
}


def chats(*topics: str) -> list[dict[str, object]]:
    """In a fixed random order, and no question twice."""
    answers: dict[str, str] = {}
    for wordings, answer in map(TOPICS.__getitem__, topics):
        for island, (time, fare) in ISLANDS.items():
            for seats in 2, 5:
                facts = {"island": island, "time": time, "fare": fare, "seats": seats}
                questions = (
                    opening + wording.format(**facts) for opening in OPENINGS for wording in wordings
                )
                answers |= dict.fromkeys(questions, answer.format(**facts))
    pairs = random.Random(0).sample(list(answers.items()), len(answers))
    return [
        {
            "id": index,
            "messages": [
                {"role": "system", "content": "Ferry desk."},
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ],
        }
        for index, (question, answer) in enumerate(pairs)
    ]


def main(folder: Path) -> None:
    first, later = chats("time", "fare", "booking"), chats("bikes")
    files = {
        "ferry": first[:300],
        "ferry-test": first[300:360],
        "bikes": later[:100],
        "bikes-test": later[100:130],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
