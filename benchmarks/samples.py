"""Texts and schemas that several benchmarks use."""

from tests.support.json_schemas import array, record

WORDS = "the tide turns at noon and the boats leave before it falls again".split()  # noqa: SIM905
TOPICS = ["tides", "bread", "glaciers", "the postal service"]

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
NESTED_SCHEMA = record(
    harbour=record(name=_TEXT, berths=_NUMBER),
    tides=array(record(kind={"enum": ["high", "low"]}, minute=_NUMBER, note=_TEXT), 1, 8),
)


def long_questions(count: int) -> list[str]:
    """Each asks for a long answer. Their own lengths differ, as in a real batch."""
    return [
        f"List {n + 20} facts about {TOPICS[n % 4]}{', please' * (n % 3)}." for n in range(count)
    ]
