"""The interface of a family of candidates.

A candidate is one model that `complete` can give weight to. A family fits related candidates together, so
that they can share work. To add one, subclass `CandidateFamily` or `UntunedFamily` in a new module, and add
a row to ``FAMILY_TABLE`` in registry.py. All values here are in the normalized units of `Problem`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.problem import Problem
from rankfill.auto.validation import ValidationSet


@dataclass(frozen=True)
class CandidateKey:
    """The identity of a candidate: its `family` and its `variant` within that family.

    `label` is the text in the report, and can include the chosen settings. Equality and hashing ignore it.
    """

    family: str
    variant: str
    label: str = field(compare=False)


type KeyedMembers = Iterator[tuple[CandidateKey, EnsembleMember]]


class SearchResult[SettingsT](NamedTuple):
    """The immutable `settings` that a search chose, and each candidate's validation `residuals`."""

    settings: SettingsT
    residuals: dict[CandidateKey, Array]


def compute_member_residuals(
    members: Iterable[tuple[CandidateKey, EnsembleMember]], validation: ValidationSet
) -> dict[CandidateKey, Array]:
    """Return the validation residuals of each of `members`."""
    return {key: validation.compute_residuals(member) for key, member in members}


class CandidateFamily[SettingsT](ABC):
    """A group of candidates with a common search for their settings.

    An instance is immutable and picklable, since its methods can run in other processes. Everything that
    `search` learns is in the settings that it returns.
    """

    # Whether the candidates can fill rows that were not in the training data.
    supports_new_rows: ClassVar[bool] = True
    # The candidate, if any, that can estimate a row with no observed entry. It replaces mean filling as the
    # choice for a group of rows that has no validation entry.
    empty_row_key: ClassVar[CandidateKey | None] = None

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        """Return the family for `problem`. Override this to read anything besides the training entries."""
        return cls()

    @abstractmethod
    def search(
        self, training: Observed, validation: ValidationSet, rng: Generator
    ) -> SearchResult[SettingsT]:
        """Fit the candidates to `training`, and choose their settings by the error on `validation`."""

    @abstractmethod
    def refit(
        self,
        training: Observed,
        settings: SettingsT,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        """Fit at least the candidates in `keys` to `training`, with the `settings` from `search`.

        If `warm_start` is True, a fit can start from a model in `settings`. It is False on further validation
        splits, whose held-out entries were in the training data of that model.
        """

    def get_scoring_member(self, settings: SettingsT) -> EnsembleMember | None:
        """Return a model from `settings` whose residuals reveal outliers; see `compute_entry_residuals`."""
        return None

    def get_default_weights(self, keys: Collection[CandidateKey]) -> dict[CandidateKey, float]:
        """Return weights for some of `keys` that apply unless fitted weights are significantly better."""
        return {}


class UntunedFamily(CandidateFamily[None]):
    """A family with no settings to search for. A subclass implements only `fit_members`."""

    @abstractmethod
    def fit_members(self, training: Observed, rng: Generator) -> KeyedMembers:
        """Fit every candidate to `training`."""

    def search(self, training: Observed, validation: ValidationSet, rng: Generator) -> SearchResult[None]:
        return SearchResult(None, compute_member_residuals(self.fit_members(training, rng), validation))

    def refit(
        self,
        training: Observed,
        settings: None,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        return self.fit_members(training, rng)
