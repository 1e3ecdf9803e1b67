"""Makes a collection equal to a folder."""

import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn
from urllib.parse import quote

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from chatsvc.domain.errors import InvalidFile, InvalidRequest
from chatsvc.domain.files import file_digest
from chatsvc.domain.knowledge import Article, CollectionName
from chatsvc.domain.text import MAX_TITLE_CHARS, digest, repair_text
from chatsvc.domain.validation import SourceUrl, describe_errors
from chatsvc.files.decoder import Decoder, require_charset
from chatsvc.files.readers.reading import Reading
from chatsvc.settings.schema import LimitSettings
from chatsvc.storage.knowledge import ArticleStore, StoredFile
from chatsvc.storage.sql.database import Conflict

# What editors, office programs and file managers leave beside people's files.
_LITTER = re.compile(r"\.|~\$|__MACOSX$|Thumbs\.db$|desktop\.ini$|.*~$", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"---[ \t]*\n((?:.*\n){1,100}?)---[ \t]*(?:\n|\Z)")
_FIRST_HEADING = re.compile(r"\s*#{1,2} +(\S.*)")
_ARTICLE = TypeAdapter(Article)

Result = Literal["added", "changed", "unchanged", "removed", "skipped", "unreadable"]


class _Options(BaseModel):
    name: CollectionName
    url_prefix: SourceUrl | None


@dataclass(frozen=True)
class Outcome:
    """What became of one file. `notes` are its warnings, or else why it could not be read."""

    id: str
    result: Result
    notes: Sequence[str] = ()
    key: int | None = None  # of the article that the collection is to have for it


@dataclass
class FolderSync:
    """One run. `charset` is for the text files, and a file's URL is `url_prefix` and its path."""

    store: ArticleStore
    limits: LimitSettings
    name: str
    folder: Path
    url_prefix: str | None = None
    charset: str | None = None
    paths: list[Path] = field(init=False)

    def __post_init__(self) -> None:
        try:
            _Options(name=self.name, url_prefix=self.url_prefix)
        except ValidationError as error:
            raise InvalidRequest(describe_errors(error)) from None
        if self.charset:
            require_charset(self.charset)
        self.paths = sorted(_files_in(self.folder))
        if all(map(_is_media, self.paths)):
            raise InvalidRequest(
                f"{self.folder} has no files to read. To delete the collection, use `knowledge remove`."
            )

    def run(self) -> Iterator[Outcome]:
        """Yield the outcome of each file and then of each article that is removed. Readers see all of it or none."""
        stored, keys = defaultdict[str, list[StoredFile]](list), []
        for file in self.store.files(self.name):
            stored[file.id].append(file)
        before = {it.id: it.key for files in stored.values() for it in files if it.is_published}
        gone = set(before)
        with closing(Decoder(self.limits)) as decoder:
            for path in self.paths:
                article_id = path.relative_to(self.folder).as_posix()
                outcome = self._sync_file(decoder, path, article_id, stored[article_id], before.get(article_id))
                if outcome.key is not None:
                    keys.append(outcome.key)
                    gone.discard(article_id)
                elif outcome.result == "unreadable":  # it may be a link to a folder that is not there now
                    keys += (before[it] for it in gone if it.startswith(f"{article_id}/"))
                    gone = {it for it in gone if not it.startswith(f"{article_id}/")}
                yield outcome
        if not keys:
            raise InvalidRequest(f"No file in {self.folder} could be read. Nothing was changed.")
        if set(keys) != set(before.values()):
            try:
                self.store.publish(self.name, keys)
            except Conflict:
                raise InvalidRequest(f"Something else changed '{self.name}' meanwhile. Run the sync again.") from None
        yield from (Outcome(it, "removed") for it in sorted(gone))

    def _sync_file(
        self, decoder: Decoder, path: Path, article_id: str, stored: Sequence[StoredFile], published: int | None
    ) -> Outcome:
        """An article whose file can no longer be read stays as it was."""
        if _is_media(path):
            return Outcome(article_id, "skipped")
        try:
            key, warnings = self._store_file(decoder, path, article_id, stored)
        except OSError as error:
            cause = f"{error.strerror}."
        except InvalidFile as error:
            cause = error.message.removeprefix("file: ")
        except ValidationError as error:
            cause = describe_errors(error)
        else:
            result: Result = "unchanged" if key == published else "added" if published is None else "changed"
            return Outcome(article_id, result, warnings, key)
        return Outcome(repair_text(article_id), "unreadable", [cause], published)

    def _store_file(
        self, decoder: Decoder, path: Path, article_id: str, stored: Sequence[StoredFile]
    ) -> tuple[int, Sequence[str]]:
        options, status = digest(f"{self.url_prefix} {self.charset}"), path.stat()
        # Unlike the time of modification, `st_ctime` cannot be set back by a copy or an archive.
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {options}"
        if same := next((it for it in stored if it.file_stamp == stamp), None):
            return same.key, ()
        if repair_text(article_id) != article_id:
            raise InvalidFile("its name is not UTF-8.")
        if not path.is_file():
            raise InvalidFile("it is not a regular file.")
        if status.st_size > self.limits.file_bytes:
            raise InvalidFile(f"it has {status.st_size} bytes; limits.file_bytes is {self.limits.file_bytes}.")
        content = file_digest(options, data := path.read_bytes())
        if same := next((it for it in stored if it.file_digest == content), None):
            self.store.restamp(same.key, stamp)
            return same.key, ()
        article = self._article(article_id, decoder.read(path.name, data, charset=self.charset))
        return self.store.stage(self.name, article, stamp, content), article.warnings

    def _article(self, article_id: str, reading: Reading) -> Article:
        text, fields = _without_front_matter(reading.text)
        if reading.picture or not (reading.has_text and text.strip()):
            raise InvalidFile("it has no text. A scan needs text recognition (OCR) first.")
        heading = _FIRST_HEADING.match(text)
        title = fields.get("title") or (heading and heading[1].strip()) or reading.title or Path(article_id).stem
        url = fields.get("url", "")
        if not url.startswith(("http://", "https://")):  # site generators also put a mere path there
            url = _joined(self.url_prefix, quote(article_id)) if self.url_prefix else ""
        return _ARTICLE.validate_python(
            {
                "id": article_id,
                "title": title[:MAX_TITLE_CHARS],
                "text": text,
                "url": url or None,
                "warnings": reading.warnings,
            }
        )


def _without_front_matter(text: str) -> tuple[str, dict[str, str]]:
    """A block is front matter if it is a YAML mapping with a key in lower case. Its description stays in the text."""
    with suppress(yaml.YAMLError):
        fields = (front := _FRONT_MATTER.match(text)) and yaml.load(front[1], yaml.BaseLoader)
        if front and isinstance(fields, dict) and any(re.fullmatch(r"[a-z][\w-]*", it) for it in fields):
            texts = {name: value.strip() for name, value in fields.items() if isinstance(value, str)}
            return "\n\n".join(filter(None, [text[front.end() :], texts.get("description")])), texts
    return text, {}


def _joined(prefix: str, path: str) -> str:
    return prefix + path if prefix.endswith(("/", "=", "#")) else f"{prefix}/{path}"


def _is_media(path: Path) -> bool:
    return (mimetypes.guess_type(path.as_posix())[0] or "").startswith(("image/", "audio/", "video/", "font/"))


def _files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        """To go on would remove that folder's articles."""
        raise InvalidRequest(repair_text(f"Cannot list {error.filename}: {error.strerror}. Nothing was changed."))

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        above = {it.resolve() for it in (Path(parent), *Path(parent).parents)}  # a link to one of these is a loop
        folders[:] = [it for it in folders if not (_LITTER.match(it) or Path(parent, it).resolve() in above)]
        yield from (Path(parent, it) for it in names if not _LITTER.match(it))
