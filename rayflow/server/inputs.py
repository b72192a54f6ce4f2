"""The types that requests are checked against, and how a list's query becomes a selection."""

from collections.abc import Collection
from datetime import datetime
from typing import Annotated, Any, ClassVar, cast, get_args

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, create_model

from rayflow.model.api.selection import ANY, Comparison, Condition, Selection
from rayflow.model.errors import InvalidError
from rayflow.operations.runs.triggering import in_utc
from rayflow.server.services import Services

LARGEST_INT = 2**31 - 1
MOST_VALUES = 200
LONGEST_PATTERN = 500


def _storable_moment(moment: datetime) -> datetime:
    try:
        return in_utc(moment)
    except InvalidError as error:
        raise ValueError(str(error)) from None


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it cannot contain a NUL character")
    return text


Moment = Annotated[AwareDatetime, AfterValidator(_storable_moment)]
Text = Annotated[str, AfterValidator(_without_nul)]
Pattern = Annotated[
    str, Field(max_length=LONGEST_PATTERN, description="Part of the text. % and _ are wildcards, and | means or.")
]
Number = Annotated[int, Field(ge=0, le=LARGEST_INT)]
Id = Annotated[int, Field(ge=0, le=2**63 - 1)]
MapIndex = Annotated[int, Field(ge=-1, le=LARGEST_INT)]
Words = Annotated[list[str], Field(max_length=MOST_VALUES)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    def changes(self, update_mask: Collection[str] | None, editable: Collection[str]) -> dict[str, Any]:
        """Return what a PATCH sets: the fields that its mask names or, with no mask, those that it gives."""
        names = {name.strip() for entry in update_mask or () for name in entry.split(",")}
        if unknown := names.difference(editable):
            raise InvalidError(f"update_mask names {', '.join(sorted(unknown))}. Choose from {', '.join(editable)}.")
        given = self.model_dump(by_alias=True, exclude_unset=True)
        return {name: given[name] for name in names or editable if name in given}


class Edit(Body):
    version: Annotated[str | None, Field(description="As it was read. If it has changed since, the reply is 409.")] = (
        None
    )


class SecretEdit(Edit):
    """A Variable or a Connection."""

    team_name: Annotated[
        Text | None, Field(description="By default the caller's. Null unsets it only if update_mask names it.")
    ] = None

    def changes(self, update_mask: Collection[str] | None, editable: Collection[str]) -> dict[str, Any]:
        changes = super().changes(update_mask, [*editable, "team_name"])
        # Clients send null for whatever they were not given, which must not make a team's secret everyone's.
        if "team_name" in changes and (changes.pop("team_name") is not None or update_mask):
            changes["team"] = self.team_name
        return changes


class Listing(BaseModel):
    """The query of a list. Each field of a subclass is a filter on the store's field of that name.

    A name may end in _gte, _gt, _lte, _lt or _pattern, and a list matches any of its values. Each
    pattern has a twin that ends in _prefix_pattern.
    """

    # So that a filter which Rayflow lacks is refused. Ignoring it would give a wrong list.
    model_config = ConfigDict(extra="allow")
    # Fields that the route applies itself.
    special: ClassVar[tuple[str, ...]] = ()

    limit: Number = 50
    offset: Number = 0
    order_by: Words = []

    def selection(self, services: Services, *extra: Condition) -> Selection:
        conditions = list(extra)
        for name, value in self:
            if value is None or value == [] or name in Listing.model_fields or name in self.special:
                continue
            field, _, suffix = name.rpartition("_")
            if name not in type(self).model_fields:
                if name.replace("_prefix_pattern", "_pattern") not in type(self).model_fields:
                    raise InvalidError(f"Cannot filter by {name!r}. Choose from {', '.join(type(self).model_fields)}.")
                prefixes = "|".join(value if isinstance(value, list) else [value])[:LONGEST_PATTERN]
                if prefixes != ANY:
                    conditions.append(Condition(field.removesuffix("_prefix"), "prefix", prefixes))
            elif suffix not in get_args(Comparison):
                conditions.append(Condition(name, "in" if isinstance(value, list) else "is", value))
            elif value != ANY:
                conditions.append(Condition(field, cast(Comparison, suffix), value))
        limit = min(self.limit, services.settings.api.maximum_page_limit)
        return Selection(conditions, self.order_by, limit, self.offset)


_bounds: dict[str, Any] = {
    f"{name}_{test}": (Annotated[float, Field(ge=0, le=1e12)] | None if name == "duration" else Moment | None, None)
    for name in ("logical_date", "run_after", "start_date", "end_date", "duration")
    for test in ("gte", "gt", "lte", "lt")
}
Bounds: Any = create_model("Bounds", __base__=Body, **_bounds)
DatedListing: Any = create_model("DatedListing", __base__=Listing, **_bounds)
