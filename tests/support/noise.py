"""Noise for the demo's English-Chinese pairs. The sentences are model-written."""

from transformer.data.demo import demo_pairs

GOOD = demo_pairs("train")[:600]
FOREIGN = [
    "Je ne sais pas où il habite.",
    "Nous avons mangé trop tard hier.",
    "Il fait froid ce matin.",
    "Meine Schwester liest gern Bücher.",
    "Der Zug ist schon abgefahren.",
    "¿Dónde está la estación de tren?",
    "Mi hermano trabaja en un banco.",
    "Wij gaan morgen naar het strand.",
]
JAPANESE = ["私は昨日学校で本を買いました。", "明日は雨が降ると思います。", "彼女は公園で絵を描いています。"]
RUSSIAN = ["Вчера мы купили три книги на рынке.", "Моя сестра живёт в большом городе."]


def noise(count):
    """Pairs by the reason for which they should be rejected."""
    pairs = demo_pairs("train")[1000 : 1000 + count]

    def each(texts):
        return [(*pair, texts[number % len(texts)]) for number, pair in enumerate(pairs)]

    return {
        "copy": [(source, source.lower().rstrip(".?")) for source, _ in pairs],
        "swapped": [pair[::-1] for pair in pairs],
        "wrong_script": [(text, target) for _, target, text in each(RUSSIAN)]
        + [(source, text) for source, _, text in each(FOREIGN)],
        "wrong_language": [(text, target) for _, target, text in each(FOREIGN)]
        + [(source, text) for source, _, text in each(JAPANESE)],
        "length": [(source, target * 3) for source, target in pairs],
        "duplicate": [(source.upper(), f" {target}") for source, target in GOOD[:count]],
    }


def noisy_pairs(count):
    """The good pairs, and then all the noise."""
    return GOOD + [pair for pairs in noise(count).values() for pair in pairs]
