"""Counting in words. It stands apart so that the report formats need not import the comparer."""


def count(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{ending * (number != 1)}"
