"""Reading JSON as the standard library would, but faster, and without holding up the event loop.

A text of up to `PIECE_BYTES` is parsed at once. A longer one is cut at its commas, and other tasks
get a turn after each piece. Its long lists stay text until they are asked for, so their lengths are
known before they are parsed, and their items never all exist as Python objects.

`NaN` and `Infinity` are read too. They are not standard JSON, so a piece that has them falls back
to the standard library, which takes several times longer.
"""

import asyncio
import codecs
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from guard.errors import GuardError, TooLargeError, one_line, quote
from guard.protocol.infer_types import MAX_REQUEST_ROWS, Reserve, reserve_nothing
from guard.protocol.raw import Bytes

PIECE_BYTES = 1 << 18
MAX_DEPTH = 64
_MAX_MEMBERS = 1 << 16  # Of a long object, or of a long list of tensors.
_MAX_PARSED_BYTES = 512 << 20  # With more, one pass of the garbage collector would take seconds.
KEPT_BYTES = 192  # What Python takes for a key with its value, or for a small record.
_PARSED_BYTES = {b",": 72, b"[": 96, b":": KEPT_BYTES}  # For each value, list and key.
_SMALL_BYTES = 4096  # Not worth counting.
_CONTAINERS = frozenset((dict, list))
_STRING_COPIES = 5  # Its slice, and up to four bytes a character.
_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[-+.\w]{0,4400}")  # Python takes integers of up to 4,300 digits.
_STEPS = bytes(1 if code in b"[{" else 255 if code in b"]}" else 0 for code in range(256))
_QUOTE, _COMMA, _COLON = b'",:'


class _Run(NamedTuple):
    """Neighbouring items of a list or an object, as a span of the text."""

    start: int
    end: int


class LongList:
    """A list whose text is longer than a piece. Its reader gives its items."""

    def __init__(self, parts: list[Any], length: int, text: memoryview) -> None:
        self.parts = parts  # Runs, and the items that are too long for one.
        self._length = length
        self._text = text

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"[{self._length} items]"

    @property
    def starts_with_an_object(self) -> bool:
        return bytes(self._text[1:_SMALL_BYTES]).lstrip().startswith(b"{")

    def as_it_came(self) -> Iterator[Bytes]:
        """The list's own text, in pieces."""
        for start in range(0, len(self._text), PIECE_BYTES):
            yield self._text[start : start + PIECE_BYTES]


class JsonReader:
    """The reader of one JSON text, which counts the memory that it takes through `reserve`.

    `passes_on` says that what is read will be written again, so that an integer past 64 bits must
    not become a float. `unique_keys` refuses an object with the same key twice: parsers differ in
    which value they take, so an upstream could be given a row that the guard has not seen. Each of
    the `row_keys` holds a list of rows, or an object of such lists. Reading stops where one of
    those passes the limit on rows.
    """

    def __init__(
        self,
        text: bytes,
        reserve: Reserve,
        *,
        passes_on: bool,
        unique_keys: bool,
        row_keys: Collection[str] = (),
        piece_bytes: int = PIECE_BYTES,
    ) -> None:
        self.reserve = reserve
        self.is_long = len(text) > piece_bytes
        self._piece_bytes = piece_bytes
        self.is_standard = True  # So far it has no NaN, or anything else that only Python takes.
        self._text = text
        self._fast: Callable[[bytes], Any] = msgspec.json.decode if passes_on else orjson.loads
        self._unique_keys = unique_keys
        self._keeps_all = passes_on or self.is_long
        self._row_keys = row_keys
        self._parsed_bytes = 0
        self._unread: set[LongList] = set()

    async def read(self) -> Any:
        """The text's value, with a `LongList` in place of each list that is longer than a piece."""
        if not self.is_long:
            return self._parse_to_keep(self._text)
        start = len(codecs.BOM_UTF8) * self._text.startswith(codecs.BOM_UTF8)
        value, end = await self._value(start, 0)
        if end != len(self._text):
            raise self._invalid(f"more follows at byte {end}")
        return value

    async def runs(self, values: LongList, *, to_keep: bool = False) -> AsyncIterator[list[Any]]:
        """A long list's items, some at a time. One that is itself long comes alone."""
        parse = self._parse_to_keep if to_keep else self._parse
        for part in values.parts:
            await asyncio.sleep(0)
            yield self._members(parse, b"[%b]", part) if type(part) is _Run else [part]
        self._unread.discard(values)

    async def listed(self, values: LongList) -> list[Any]:
        """All the items of a list that has few, such as a list of tensors."""
        _check_members(len(values))
        return [item async for run in self.runs(values, to_keep=True) for item in run]

    def keep(self, value: dict[str, Any]) -> None:
        """Count the memory of an object that outlives the text, and refuse one that is too deep.

        Python can parse some objects that are too deep for it to print.
        """
        level: list[Any] = list(value.values())
        for _ in range(MAX_DEPTH):
            if not self._keeps_all:
                self.reserve(KEPT_BYTES * len(level))
            if _CONTAINERS.isdisjoint(map(type, level)):
                return
            inner = (each for each in level if type(each) in _CONTAINERS)
            level = [v for each in inner for v in (each.values() if type(each) is dict else each)]
        raise GuardError(f"the JSON is nested too deeply; send at most {MAX_DEPTH} levels")

    async def check_the_rest(self) -> None:
        """Refuse the text if a long list that nobody has read is not JSON."""
        while self._unread:
            async for _ in self.runs(self._unread.pop()):
                pass

    async def _value(self, at: int, depth: int, has_rows: bool = False) -> tuple[Any, int]:
        """The value that starts here, and where the space after it ends."""
        at = await self._skip_space(at)
        first = self._text[at : at + 1]
        if first in (b"[", b"{"):
            value, end = await self._container(at, depth + 1, has_rows)
        elif first == b'"':
            end = await self._string_end(at + 1)
            self.reserve(_STRING_COPIES * (end - at))
            value = self._parse_slowly(self._text[at:end])
        else:
            end = _match_end(_SCALAR, self._text, at)
            value = self._parse(self._text[at:end])
        return value, await self._skip_space(end)

    async def _container(self, start: int, depth: int, has_rows: bool) -> tuple[Any, int]:
        if depth > MAX_DEPTH:
            raise self._invalid("it is nested too deeply")
        text = self._text
        is_list = text.startswith(b"[", start)
        closer = b"]" if is_list else b"}"
        at = await self._skip_space(start + 1)
        if text.startswith(closer, at):
            return [] if is_list else {}, at + 1
        parts: list[Any] = []
        length = 0
        while True:
            await asyncio.sleep(0)
            size, count = _whole_items(text[at : at + self._piece_bytes])
            part: Any = _Run(at, at + size)
            if count:
                at += size
            elif is_list:
                part, at = await self._value(at, depth)
            else:
                part, at = await self._member(at, depth, has_rows)
            parts.append(part)
            length += count or 1
            if has_rows and is_list and length > MAX_REQUEST_ROWS:
                raise GuardError(
                    f"expected at most {MAX_REQUEST_ROWS} rows, got more; split the request"
                )
            if text.startswith(closer, at):
                break
            if not text.startswith(b",", at):
                raise self._invalid(f"a comma or {closer.decode()} is missing at byte {at}")
            at += 1
        if not is_list:
            return await self._object(parts, length), at + 1
        if len(parts) == 1 and type(parts[0]) is _Run:  # Only the space around it was long.
            return self._members(self._parse_to_keep, b"[%b]", parts[0]), at + 1
        self._unread.add(values := LongList(parts, length, memoryview(text)[start : at + 1]))
        return values, at + 1

    async def _member(self, at: int, depth: int, has_rows: bool) -> tuple[dict[str, Any], int]:
        key, at = await self._value(at, depth)
        if type(key) is not str or not self._text.startswith(b":", at):
            raise self._invalid(f"a key and a colon are missing at byte {at}")
        has_rows = has_rows or (depth == 1 and key in self._row_keys)
        value, at = await self._value(at + 1, depth, has_rows)
        return {key: value}, at

    async def _object(self, parts: list[Any], length: int) -> dict[str, Any]:
        _check_members(length)
        whole: dict[str, Any] = {}
        for part in parts:
            await asyncio.sleep(0)
            some = self._members(self._parse_to_keep, b"{%b}", part) if type(part) is _Run else part
            if self._unique_keys and (again := whole.keys() & some.keys()):
                raise _repeated(min(again))
            whole |= some
        return whole

    async def _skip_space(self, at: int) -> int:
        while (end := _match_end(_SPACE, self._text, at)) == at + PIECE_BYTES:
            at = end
            await asyncio.sleep(0)
        return end

    async def _string_end(self, at: int) -> int:
        while piece := _without_escapes(self._text[at : at + self._piece_bytes]):
            if (found := piece.find(b'"')) >= 0:
                return at + found + 1
            at += len(piece) + piece.endswith(b"\\")
            await asyncio.sleep(0)
        raise self._invalid("a string does not end")

    def _members(self, parse: Callable[[bytes], Any], around: bytes, run: _Run) -> Any:
        if not (members := parse(around % self._text[run.start : run.end])):
            raise self._invalid(f"a value is missing at byte {run.start}")
        return members

    def _parse_to_keep(self, piece: bytes) -> Any:
        if self._keeps_all and (self.is_long or len(piece) > _SMALL_BYTES):
            size = sum([each * _count(piece, mark) for mark, each in _PARSED_BYTES.items()])
            self._parsed_bytes += size
            if self._parsed_bytes > _MAX_PARSED_BYTES:
                raise TooLargeError(
                    f"the JSON takes over {_MAX_PARSED_BYTES >> 20} MiB in its short lists and "
                    "objects; split the request"
                )
            self.reserve(size)
        return self._parse(piece)

    def _parse(self, piece: bytes) -> Any:
        try:
            value = self._fast(piece)
        except (ValueError, msgspec.DecodeError, RecursionError):
            self.is_standard = False
            value = self._parse_slowly(piece)
        if self._unique_keys and not _kept_every_key(value, piece):
            self._parse_slowly(piece, object_pairs_hook=_refuse_repeats)
        return value

    def _parse_slowly(self, piece: bytes, **options: Any) -> Any:
        try:
            return json.loads(piece, **options)
        except RecursionError as error:
            raise self._invalid("it is nested too deeply") from error
        except json.JSONDecodeError as error:  # In a piece, its position would mislead.
            raise self._invalid(one_line(error.msg if self.is_long else error)) from error
        except ValueError as error:
            raise self._invalid(one_line(error)) from error

    def _invalid(self, cause: str) -> GuardError:
        return GuardError(f"expected JSON, got {len(self._text)} bytes that are not ({cause})")


def parse_json(text: bytes) -> Any:
    """Parse a text that holds no tensors, all at once."""
    return JsonReader(text, reserve_nothing, passes_on=True, unique_keys=False)._parse(text)


def _whole_items(piece: bytes) -> tuple[int, int]:
    """The size in bytes and the number of the whole items at the start of a piece."""
    codes = np.frombuffer(_without_escapes(piece), np.uint8)
    folded = codes | 0x20  # Square brackets become braces.
    is_mark = (folded == ord("{")) | (folded == ord("}")) | (codes == _COMMA) | (codes == _QUOTE)
    places = np.flatnonzero(is_mark)
    marks = codes.take(places)
    if b'"' in piece:
        marks *= ~np.logical_xor.accumulate(marks == _QUOTE)
    depths = np.frombuffer(marks.tobytes().translate(_STEPS), np.int8).cumsum(dtype=np.int32)
    ends = (marks == _COMMA) & (depths == 0)
    if depths.min(initial=0) < 0:
        closer = int((depths < 0).argmax())
        return int(places[closer]), int(np.count_nonzero(ends[:closer])) + 1
    commas = np.flatnonzero(ends)
    return int(places[commas[-1]]) if len(commas) else 0, len(commas)


def _without_escapes(piece: bytes) -> bytes:
    """A piece with its escaped quotes blanked out, so that each quote starts or ends a string."""
    return piece.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in piece else piece


def _match_end(pattern: re.Pattern[bytes], text: bytes, at: int) -> int:
    found = pattern.match(text, at, at + PIECE_BYTES)
    return at if found is None else found.end()


def _count(piece: bytes, mark: bytes) -> int:
    if len(piece) <= _SMALL_BYTES:
        return piece.count(mark)
    return int(np.count_nonzero(np.frombuffer(piece, np.uint8) == mark[0]))


def _kept_every_key(value: Any, piece: bytes) -> bool:
    """Whether the value has a key for each colon, which shows that none came twice."""
    colons = _count(piece, b":")
    keys = 0
    values = [value]
    for each in values:
        if keys == colons:
            return True
        if type(each) is dict:
            keys += len(each)
            values += each.values()
        elif type(each) is list and each and type(each[0]) is dict:
            values += each
    codes = np.frombuffer(piece, np.uint8)  # A key's colon follows a quote or a space.
    return keys == int(np.count_nonzero((codes[1:] == _COLON) & (codes[:-1] <= _QUOTE)))


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise _repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])


def _repeated(key: str) -> GuardError:
    return GuardError(f"the JSON has the key {quote(key)} twice in one object; send it once")


def _check_members(count: int) -> None:
    if count > _MAX_MEMBERS:
        raise GuardError(f"expected at most {_MAX_MEMBERS} tensors or keys, got {count}")
