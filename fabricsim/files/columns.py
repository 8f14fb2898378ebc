"""Which of a file's titles is which of a reader's columns, and the account that a reader gives of a file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fabricsim.spec.errors import InputError, suggest

# A title to the reader's name for that column, or to None for one that it does not want.
ColumnOf = Callable[[str], str | None]

NO_COLUMN = "none"
_NAMED_ITEMS = 12


def plain_title(title: str) -> str:
    """'Context Tokens', 'context_tokens' and 'ContextTokens' are all 'contexttokens'."""
    return "".join(filter(str.isalnum, title.lower()))


def some(items: Iterable[object], width: int = 40) -> str:
    """The first few, for a message."""
    texts = [str(item)[:width] for item in items]
    rest = len(texts) - _NAMED_ITEMS
    return ", ".join(texts[:_NAMED_ITEMS]) + (f" and {rest:,} more" if rest > 0 else "")


@dataclass
class Account:
    """What a reader took a file to mean, and what it doubted or did not use."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, other: "Account") -> None:
        self.notes += other.notes
        self.warnings += other.warnings


class Choice(NamedTuple):
    column: str
    # The title that says its unit: the file's, or the one that the user mapped it to.
    title: str


@dataclass(frozen=True)
class Titles:
    column_of: ColumnOf = plain_title
    # Vaguer titles, such as `t` or `in`, which count only where no other gives their column.
    second_choice: ColumnOf = lambda title: None
    # The user's: a title that the reader knows, to the file's title or to NO_COLUMN.
    mapped: Mapping[str, str] = field(default_factory=dict)
    # Where the user writes that, with `{}` for the two titles.
    option: str = "--column {}={}"

    def choose(self, label: str, titles: Sequence[str]) -> list[Choice | None]:
        """One for each title. Two clear titles for one column are both returned, for the caller to refuse."""
        wanted = {plain_title(theirs): self._choice(label, ours) for ours, theirs in self.mapped.items()}
        wanted.pop(NO_COLUMN, None)
        taken = {self._choice(label, ours).column for ours in self.mapped}
        found = [wanted.get(plain_title(title)) if title else None for title in titles]
        for place, title in enumerate(titles):
            if title and not found[place] and (column := self.column_of(title)) and column not in taken:
                found[place] = Choice(column, title)
        taken |= {each.column for each in found if each}
        for place, title in enumerate(titles):
            if title and not found[place] and (column := self.second_choice(title)) and column not in taken:
                found[place] = Choice(column, title)
                taken.add(column)
        return found

    def check_found(self, label: str, titles: Sequence[str]) -> None:
        plain = {NO_COLUMN, *map(plain_title, titles)}
        for ours, theirs in self.mapped.items():
            if plain_title(theirs) not in plain:
                problem = f"there is no column '{theirs[:40]}'; {suggest(theirs, titles)}"
                raise InputError(f"{label}: {self.option.format(ours, theirs)}: {problem}")

    def _choice(self, label: str, ours: str) -> Choice:
        if not (column := self.column_of(ours) or self.second_choice(ours)):
            option = self.option.format(ours, self.mapped[ours])
            raise InputError(f"{label}: {option}: '{ours[:40]}' is not read; write our title first, then the file's")
        return Choice(column, ours)

    @property
    def advice(self) -> str:
        return f"map one with {self.option.format('OURS', 'TITLE')}" if self.option else "retitle one to have it read"
