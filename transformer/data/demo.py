"""A synthetic English→Chinese corpus, from a small model-written grammar.

It can't be translated word by word: Chinese puts times and places before the verb, asks with a final 吗 or
with a question word left in place, negates the past with 没, and counts with measure words.
"""

import random

SUBJECTS = [
    ("I", "我"), ("you", "你"), ("we", "我们"), ("they", "他们"), ("the children", "孩子们"),
    ("he", "他"), ("she", "她"), ("the teacher", "老师"), ("my friend", "我的朋友"), ("the doctor", "医生"),
]  # fmt: skip
VERBS = [
    ("buy", "bought", "买"),
    ("sell", "sold", "卖"),
    ("draw", "drew", "画"),
    ("borrow", "borrowed", "借"),
]
# Each has the English singular and plural, then the Chinese measure word and noun.
THINGS = [
    ("book", "books", "本", "书"), ("cat", "cats", "只", "猫"), ("car", "cars", "辆", "车"),
    ("map", "maps", "张", "地图"), ("chair", "chairs", "把", "椅子"), ("shirt", "shirts", "件", "衬衫"),
]  # fmt: skip
NUMBERS = [
    ("one", "一"), ("two", "两"), ("three", "三"), ("four", "四"), ("five", "五"), ("six", "六"),
    ("seven", "七"), ("eight", "八"), ("nine", "九"), ("ten", "十"), ("twelve", "十二"), ("twenty", "二十"),
]  # fmt: skip
PLACES = [
    ("at school", "在学校"), ("in Beijing", "在北京"), ("at the market", "在市场"), ("in the park", "在公园"),
    ("at home", "在家"), ("in Shanghai", "在上海"),
]  # fmt: skip
PAST = [("yesterday", "昨天"), ("last week", "上周"), ("last year", "去年")]
FUTURE = [("tomorrow", "明天"), ("next week", "下周"), ("next year", "明年")]
SIZES = {"train": 20_000, "valid": 200, "test": 500}


def demo_pairs(split: str) -> list[tuple[str, str]]:
    """Return the pairs of "train", "valid" or "test". No sentence is in two splits."""
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < sum(SIZES.values()):
        pairs.update([_random_pair(rng)])
    shuffled = list(pairs.items())
    rng.shuffle(shuffled)
    earlier_splits = list(SIZES)[: list(SIZES).index(split)]
    return shuffled[sum(SIZES[name] for name in earlier_splits) :][: SIZES[split]]


def _random_pair(rng: random.Random) -> tuple[str, str]:
    past = rng.random() < 0.5
    subject, zh_subject = rng.choice(SUBJECTS)
    verb, past_verb, zh_verb = rng.choice(VERBS)
    singular, plural, measure, noun = rng.choice(THINGS)
    number, zh_number = rng.choice(NUMBERS)
    place, zh_place = rng.choice([*PLACES, ("", "")])
    time, zh_time = rng.choice([*(PAST if past else FUTURE), ("", "")])
    things, zh_things = f"{number} {singular if number == 'one' else plural}", zh_number + measure + noun
    auxiliary = "did" if past else "will"
    will, done = ("", "了") if past else ("会", "")

    match rng.choice(["statement", "negation", "question", "how many"]):
        case "statement":
            english = f"{subject} {past_verb if past else 'will ' + verb} {things} {place} {time}."
            chinese = f"{zh_subject}{zh_time}{will}{zh_place}{zh_verb}{done}{zh_things}。"
        case "negation":
            english = f"{subject} {auxiliary} not {verb} {things} {place} {time}."
            chinese = f"{zh_subject}{zh_time}{'没' if past else '不会'}{zh_place}{zh_verb}{zh_things}。"
        case "question":
            english = f"{auxiliary} {subject} {verb} {things} {place} {time}?"
            chinese = f"{zh_subject}{zh_time}{will}{zh_place}{zh_verb}{done}{zh_things}吗？"
        case _:
            english = f"how many {plural} {auxiliary} {subject} {verb} {place} {time}?"
            chinese = f"{zh_subject}{zh_time}{will}{zh_place}{zh_verb}{done}几{measure}{noun}？"
    english = " ".join(english[:-1].split()) + english[-1]
    return english[0].upper() + english[1:], chinese
