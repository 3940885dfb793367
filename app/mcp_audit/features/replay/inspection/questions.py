"""Answers a server's questions with what the command line gave. Consent is never made up."""

from collections.abc import Sequence

from msgspec import Struct

from mcp_audit.base.errors import AuditError
from mcp_audit.features.replay.conversation import Conversation, NoAnswerError
from mcp_audit.features.replay.inspection import arguments
from mcp_audit.features.replay.link import ServerLink
from mcp_audit.features.replay.recording import Object, object_at


class Answers(Struct):
    words: Sequence[str] = ()
    """Each is `NAME=VALUE`, for a field of a form."""
    accept: bool = False
    """Also accept a question to which none of the words applies."""
    unanswered: list[str] = []

    def reply_to(self, question: Object) -> Object:
        schema = object_at(question, "requestedSchema")
        fields = object_at(schema, "properties")
        words = [word for word in self.words if arguments.split(word)[0] in fields]
        if words or self.accept:
            defaults = {name: field["default"] for name, field in fields.items() if "default" in object_at(field)}
            try:
                content = arguments.typed(schema, words, defaults)
                return {"action": "accept", "content": content} if schema else {"action": "accept"}
            except AuditError as error:
                advice = str(error)
        else:
            wanted = arguments.Shape.of(schema).required or fields
            options = " ".join(f"--answer {name}=VALUE" for name in wanted) or "--accept"
            advice = f"To answer, add {options} to the command."
        asked = " ".join(str(question[part]) for part in ("message", "url") if part in question)
        self.give_up(f'The server asked "{asked}", and that was cancelled. {advice}')
        return {"action": "cancel"}

    def give_up(self, note: str) -> None:
        if note in self.unanswered:
            raise NoAnswerError("The server keeps asking.")
        self.unanswered.append(note)


class AnsweringConversation(Conversation):
    def __init__(self, link: ServerLink, answers: Answers) -> None:
        super().__init__(link, None)
        self._answers = answers

    def _responses(self, result: Object) -> Object:
        try:
            return super()._responses(result)
        except NoAnswerError:
            raise NoAnswerError("The call cannot go on without an answer.") from None

    def _reply(self, method: str, params: Object) -> Object:
        if method == "elicitation/create":
            return {"result": self._answers.reply_to(params)}
        if method in ("ping", "roots/list"):
            return super()._reply(method, params)
        self._answers.give_up(f"The server asked for {method}, which this client does not offer.")
        return {"error": {"code": -32601, "message": "This client does not offer that."}}
