"""Finds the passages of attached documents that a prompt should quote, when it cannot hold the documents whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest

from chatsvc.concurrency import cooperatively
from chatsvc.domain.files import MAX_ATTACHMENTS
from chatsvc.domain.parts import files_of
from chatsvc.domain.sessions import Session
from chatsvc.memory.ranking import best_matches, query_terms
from chatsvc.prompts.inputs import Excerpt, PromptInputs
from chatsvc.storage.files import Document
from chatsvc.storage.stores import Stores

# These bound the work of one search.
MAX_EARLIER_DOCUMENTS = 8
MAX_PASSAGES = 80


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
        beginnings = ([(it, index) for index in range(len(documents[it].passages))] for it in wanted if it in named)
        in_turn = (place for places in zip_longest(*beginnings) for place in places if place)
        places = [
            *((it, 0) for it in wanted if it in named),
            *_matches(list(documents.values()), query_terms(inputs.message)),
            *islice(in_turn, MAX_PASSAGES),
        ]
        texts: dict[str, str] = {}
        for file_id, index in dict.fromkeys(places):
            if file_id not in texts:
                texts |= self._files.for_model([file_id])
            start, end, _ = documents[file_id].passages[index]
            yield Excerpt(file_id, documents[file_id].name, start, end, texts[file_id][start:end])


def _matches(documents: Sequence[Document], terms: Sequence[str]) -> list[tuple[str, int]]:
    """The file ID and index of the best passages."""
    wanted, found, count = set(terms), dict[tuple[str, int], Counter[str]](), 0
    for document in documents if terms else ():
        for index, (_, _, its_terms) in enumerate(cooperatively(document.passages)):
            count += 1
            if not wanted.isdisjoint(listed := its_terms.split()):
                found[document.file_id, index] = Counter(listed)
    return best_matches(found, wanted, count)[:MAX_PASSAGES]
