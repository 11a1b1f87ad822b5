import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.text.checks import numbers_differ

SAME = [
    ("It costs 1,000.5 euros.", "Es kostet 1.000,5 Euro."),
    ("12,345 people", "12 345 personnes"),
    ("12,345 people", "12345人"),
    ("1,00,000 rupees", "100'000 Rupien"),
    ("3.50", "3,5"),
    ("in 2014", "在２０１４年"),
    ("in 2014", "في ٢٠١٤"),
    ("in 2014", "二〇一四年"),
    ("35,000 people", "3.5万人"),
    ("35,000 people", "3万5千人"),
    ("35,000 people", "三万五千人"),
    ("over 120 million", "1亿2000多万"),
    ("$1.5 billion", "15 亿美元"),
    ("$1.5bn", "1,5 Milliarden Dollar"),
    ("2 million", "2 miljoonaa"),
    ("2 million", "2 εκατομμύρια"),
    ("2 to 3 million", "200万到300万"),
    ("two hundred and five thousand", "205.000"),
    ("twenty-five cats", "25只猫"),
    ("5 km, up 3 points", "5千米，上升3个百分点"),
    ("3 cats", "drei Katzen"),
    ("on March 25, 2014", "2014年3月25日"),
    ("on 25/3/2014", "am 25.03.2014"),
    ("version 1.2.10", "Version 1.2.10"),
    ("at 3.30pm", "um 15:30 Uhr"),
    ("at 9:00", "九点"),
    ("in the 1990s", "in den 90er Jahren"),
    ("in 2019, 300 came", "2019，300人来了"),
    ("One of them is very tired.", "他们十分累。"),
]
DIFFERENT = [
    ("1,000 euros", "100 Euro"),
    ("1,000 euros", "1 Euro"),
    ("1.5 metres", "15 Meter"),
    ("1.5 metres", "5,1 Meter"),
    ("in 2014", "im Jahr 2015"),
    ("in 2014", "in jenem Jahr"),
    ("that year", "im Jahr 2014"),
    ("3 cats and 4 dogs", "3 Katzen und 5 Hunde"),
    ("3 cats", "四只猫"),
    ("three cats", "4 Katzen"),
    ("35,000 people", "35万人"),
    ("2 million", "2万"),
    ("2 million", "2 Milliarden"),
    ("version 1.2.10", "Version 1.2.11"),
    ("card 123456789012345678901234567890123", "Karte 123456789012345678901234567890124"),
]


@pytest.mark.parametrize(("one", "other"), SAME)
def test_the_same_numbers_in_other_forms(one, other):
    assert not numbers_differ(one, other)
    assert not numbers_differ(other, one)


@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_numbers_that_were_changed_lost_or_added(one, other):
    assert numbers_differ(one, other)
    assert numbers_differ(other, one)


@given(st.lists(st.sampled_from([*"0123456789.,:' -万亿十百三两２²٣½", " million", "pm", "one ", "s"])).map("".join))
def test_no_text_differs_from_itself(text):
    assert not numbers_differ(text, text)


def test_a_number_may_be_longer_than_python_reads_as_an_integer():
    assert numbers_differ("7" * 5000 + " million", "7" * 4999 + "8 Millionen")
