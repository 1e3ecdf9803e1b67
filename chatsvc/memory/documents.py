"""Finds the passages of attached documents that a prompt should quote, when it cannot hold the documents whole."""

from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest

import numpy as np

from chatsvc.concurrency import cooperatively
from chatsvc.domain.files import MAX_ATTACHMENTS, Sections
from chatsvc.domain.parts import files_of
from chatsvc.domain.sessions import Session
from chatsvc.memory.postings import Postings
from chatsvc.memory.query import read_query
from chatsvc.memory.ranking import MIN_SHARE_OF_BEST
from chatsvc.prompts.inputs import Excerpt, ExcerptLabel, PromptInputs
from chatsvc.storage.search.passages import Passages, unpack
from chatsvc.storage.stores import Stores

# These bound the work of one search.
MAX_EARLIER_DOCUMENTS = 8
MAX_PASSAGES = 300
NEWEST_NOTE = "the newest of that name"
OLDER_NOTE = "an older one; another of that name was attached later"


class DocumentRetriever:
    """Ranks the passages of a session's documents against the new message."""

    def __init__(self, stores: Stores) -> None:
        self._files = stores.files

    def search(self, session: Session, inputs: PromptInputs, before: int) -> Iterator[Excerpt]:
        """Yield passages, best first, of the documents of this message and of the turns below number `before`.

        A document's first passage comes before any other of it, since that has its title or its columns' names. More of
        the beginning of those that the prompt names follows the matches, since "summarise it" has none.
        """
        contents = (inputs.content, *(turn.content for turn in reversed(inputs.window)))
        attached = [file.file_id for content in contents for file in reversed(files_of(content))]
        named = [file.file_id for content in contents for file in files_of(content) if file.in_excerpts]
        earlier = self._files.recent_documents(session, before, MAX_EARLIER_DOCUMENTS)
        whole = {file.file_id for file in inputs.whole_files}
        wanted = [it for it in dict.fromkeys([*named[:MAX_ATTACHMENTS], *earlier]) if it not in whole]
        documents = {file_id: self._files.document(file_id) for file_id in cooperatively(wanted)}
        passages = {file_id: unpack([document.passages]) for file_id, document in documents.items()}
        beginnings = ([(it, index) for index in range(len(passages[it].spans))] for it in wanted if it in named)
        in_turn = (place for places in zip_longest(*beginnings) for place in places if place)
        matches = _matches(passages, inputs.message)
        places = [
            *((it, 0) for it in wanted if it in named),
            *(place for match in matches for place in ((match[0], 0), match)),
            *islice(in_turn, MAX_PASSAGES),
        ]
        names = {it.file_id: it.name for it in inputs.whole_files} | {key: it.name for key, it in documents.items()}
        newest_first = [it for it in dict.fromkeys([*attached, *earlier]) if it in names]
        texts: dict[str, tuple[str, Sections]] = {}
        for file_id, index in dict.fromkeys(places):
            if file_id not in texts:
                [text] = self._files.for_model([file_id]).values()
                texts[file_id] = text, Sections(text)
            (text, sections), (_, start, end, _) = texts[file_id], passages[file_id].spans[index].tolist()
            namesakes = [it for it in newest_first if names[it] == names[file_id]]
            note = "" if len(namesakes) < 2 else NEWEST_NOTE if namesakes[0] == file_id else OLDER_NOTE
            label = ExcerptLabel(sections.at(start).heading, -newest_first.index(file_id), note)
            yield Excerpt(file_id, names[file_id], start, end, text[start:end], label)


def _matches(documents: Mapping[str, Passages], message: str) -> list[tuple[str, int]]:
    """The file ID and index of the best passages."""
    if not (query := read_query(message)):
        return []
    postings, places = Postings(), list[tuple[str, int]]()
    for file_id, passages in cooperatively(documents.items()):
        postings = postings.adding(passages)
        places += ((file_id, index) for index in range(len(passages.spans)))
    scores = postings.score(query.words, np.ones(len(places), np.bool_)).values
    best = np.argsort(-scores, kind="stable")[:MAX_PASSAGES]
    return [places[position] for position in best if scores[position] > MIN_SHARE_OF_BEST * scores[best[0]]]
