"""Finds the passages of attached documents that a prompt should quote, when it cannot hold the documents whole."""

from collections.abc import Iterator, Mapping
from itertools import islice, zip_longest

import numpy as np

from chatsvc.concurrency import cooperatively
from chatsvc.domain.files import MAX_ATTACHMENTS
from chatsvc.domain.parts import files_of
from chatsvc.domain.sessions import Session
from chatsvc.memory.postings import Postings
from chatsvc.memory.query import read_query
from chatsvc.memory.ranking import MIN_SHARE_OF_BEST
from chatsvc.prompts.inputs import Excerpt, PromptInputs
from chatsvc.storage.search.passages import Passages, unpack
from chatsvc.storage.stores import Stores

# These bound the work of one search.
MAX_EARLIER_DOCUMENTS = 8
MAX_PASSAGES = 300


class DocumentRetriever:
    """Ranks the passages of a session's documents against the new message."""

    def __init__(self, stores: Stores) -> None:
        self._files = stores.files

    def search(self, session: Session, inputs: PromptInputs, before: int) -> Iterator[Excerpt]:
        """Yield passages, best first, of the documents of this message and of the turns below number `before`.

        Each document that the prompt names gives its first passage before any match, since that has its title or its
        columns' names. More of its beginning follows the matches, since a request such as "summarise it" has none.
        """
        contents = (inputs.content, *(turn.content for turn in reversed(inputs.window)))
        named = [file.file_id for content in contents for file in files_of(content) if file.in_excerpts]
        earlier = self._files.recent_documents(session, before, MAX_EARLIER_DOCUMENTS)
        whole = {file.file_id for file in inputs.whole_files}
        wanted = [it for it in dict.fromkeys([*named[:MAX_ATTACHMENTS], *earlier]) if it not in whole]
        documents = {file_id: self._files.document(file_id) for file_id in cooperatively(wanted)}
        passages = {file_id: unpack([document.passages]) for file_id, document in documents.items()}
        beginnings = ([(it, index) for index in range(len(passages[it].spans))] for it in wanted if it in named)
        in_turn = (place for places in zip_longest(*beginnings) for place in places if place)
        places = [
            *((it, 0) for it in wanted if it in named),
            *_matches(passages, inputs.message),
            *islice(in_turn, MAX_PASSAGES),
        ]
        texts: dict[str, str] = {}
        for file_id, index in dict.fromkeys(places):
            if file_id not in texts:
                texts |= self._files.for_model([file_id])
            _, start, end, _ = passages[file_id].spans[index].tolist()
            yield Excerpt(file_id, documents[file_id].name, start, end, texts[file_id][start:end])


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
