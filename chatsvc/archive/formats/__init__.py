"""Reads the conversations that other products export. `read_conversation` tells the formats apart by their fields."""

from dataclasses import replace
from typing import Any

from chatsvc.archive.formats.chatgpt import ChatGptConversation
from chatsvc.archive.formats.claude import ClaudeConversation
from chatsvc.archive.formats.conversation import Conversation
from chatsvc.archive.formats.deepseek import DeepSeekConversation, has_fragments
from chatsvc.archive.formats.librechat import LibreChatConversation
from chatsvc.archive.formats.message_lists import MessageList, is_message
from chatsvc.archive.formats.open_webui import OpenWebUiChat, OpenWebUiRecord

__all__ = ["Conversation", "account_of", "is_message", "read_conversation"]


def read_conversation(document: Any) -> Conversation:
    """Raises ValueError if the document is in no known format, or is faulty."""
    return replace(_read(document), account=account_of(document))


def account_of(document: Any) -> str | None:
    """The ID that the owner of a conversation, or of a single message, has in the product that exported it."""
    match document:
        case {"user_id": str(it) | int(it)} | {"userId": str(it) | int(it)} | {"account": {"uuid": str(it)}} if (
            it != ""
        ):
            return str(it)
        case {"user": str(it)} | {"user": {"id": str(it) | int(it)}} | {"username": str(it)} if it != "":
            return str(it)
        case {"metadata": {"user_id": str(it) | int(it)}} if it != "":
            return str(it)
        case [*messages] | {"messages": [*messages]}:
            asked = (it for it in messages if isinstance(it, dict) and it.get("role", "user") in ("user", "human"))
            return next(filter(None, map(account_of, asked)), None)
    return None


def _read(document: Any) -> Conversation:
    match document:
        case {"mapping": dict(mapping)} if has_fragments(mapping):
            return DeepSeekConversation.model_validate(document).read()
        case {"mapping": dict()}:
            return ChatGptConversation.model_validate(document).read()
        case {"chat_messages": list()}:
            return ClaudeConversation.model_validate(document).read()
        case {"chat": dict()}:
            return OpenWebUiRecord.model_validate(document).read()
        case {"history": {"messages": dict()}}:
            return OpenWebUiChat.model_validate(document).read()
        case {"messagesTree": list()} | {"messages": [{"isCreatedByUser": _}, *_]}:
            return LibreChatConversation.model_validate(document).read()
        case {"messages": list()} | {"conversations": list()}:
            return MessageList.model_validate(document).read()
        case [first, *_] if is_message(first):
            return MessageList(messages=document).read()
        case {"header": str(), "time": str()}:
            raise ValueError(
                "it is from Google's MyActivity.json, which lists Gemini's prompts singly and not as conversations. "
                'Group them into objects with a list of "messages", and import those'
            )
        case {"data_files": list()} | {"export_url": str()}:
            raise ValueError(
                "it is Claude's manifest, which has only links. Download the files that it names, and import the zip "
                "that has the conversations"
            )
    raise ValueError(
        'it is neither an exported session, nor an object with a list of "messages", nor a conversation of ChatGPT, '
        "Claude, DeepSeek, LibreChat or Open WebUI"
    )
