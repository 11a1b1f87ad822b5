"""Small corpora for each task. They are model-written."""

import json

GERMAN = [
    ("The house is small.", "Das Haus ist klein."),
    ("We are going home now.", "Wir gehen jetzt nach Hause."),
    ("She reads a book every evening.", "Sie liest jeden Abend ein Buch."),
    ("The train was late again.", "Der Zug hatte wieder Verspätung."),
    ("I would like some water.", "Ich möchte etwas Wasser."),
    ("Where is the station?", "Wo ist der Bahnhof?"),
]
PARAGRAPHS = [tuple(map(" ".join, zip(*GERMAN[start : start + 3], strict=True))) for start in range(4)]
QUESTIONS = [
    ("What is the capital of France?", "It is Paris, on the Seine."),
    ("Who wrote Hamlet?", "William Shakespeare"),
    ("How many legs has a spider?", "A spider has eight."),
    ("I am cold. What should I do?", "Put on a coat. Then drink some tea."),
    ("What's the colour of the sky?", "It's blue."),
]
CORRECTIONS = [
    ("She go to school every day.", "She goes to school every day."),
    ("They was late again.", "They were late again."),
    ("I has two brother.", "I have two brothers."),
]


def read_pairs_of(path):
    return [tuple(json.loads(line).values()) for line in path.read_text("utf-8").splitlines()]
