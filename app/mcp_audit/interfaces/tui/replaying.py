"""Sending a call or a session again, and showing how the results differ."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mcp_audit.base.errors import CredentialsNeededError
from mcp_audit.features import replay
from mcp_audit.features.replay import report
from mcp_audit.interfaces.tui import cells
from mcp_audit.interfaces.tui.confirm_screen import ConfirmScreen
from mcp_audit.interfaces.tui.layout import GAP, Block, heading
from mcp_audit.interfaces.tui.paint import Tone
from mcp_audit.interfaces.tui.view import Target, keys

if TYPE_CHECKING:
    from mcp_audit.interfaces.tui.app import Viewer

_TONES: dict[str | None, Tone] = {"red": "bad", "green": "good", "yellow": "warn", "bright_black": "muted"}


class Replay(ConfirmScreen):
    BINDINGS = keys({"enter": "try_again"})

    hints = "esc back,enter try again,j/k scroll,/ search,o open the replay,y copy"

    def __init__(self, viewer: Viewer, about: Target) -> None:
        super().__init__(viewer, about)
        self._original = str(about.call_id or about.session_id)
        self.breadcrumb = f"replay of call {about.call_id}" if about.call_id else f"replay of {self._original}"
        self._typed: dict[str, dict[str, str]] = {"secrets": {}, "headers": {}}
        self._was_refused = False

    async def perform(self) -> None:
        ready = await self._with_typed_secrets(await replay.plan(self.record, self._original, local=True))
        plan = _plan_blocks(ready.plan)
        if ready.plan.missing:
            advice = Block(f"Nothing was sent. Supply it with: mcp-audit replay {self._original}", "strong")
            self.document.show([heading("This cannot be replayed as it stands", "bad"), *plan, GAP, advice])
            return
        question = f"Send {cells.plural(len(ready.plan.steps), 'call')} again? Side effects will be repeated."
        await self.confirm(question, [heading("What will be sent", "key"), *plan])
        await self.log_access("access/replay", self.breadcrumb)
        try:
            outcome = await replay.run(self.record, ready)
        except CredentialsNeededError:
            self._was_refused = True
            raise
        self._was_refused |= outcome.needs_credentials
        self.about = Target(outcome.session_id)
        lines = _blocks(report.outcome_lines(outcome))
        self.document.show([_verdict(outcome), *lines, GAP, heading("What was sent"), *plan])
        self.document.go("top")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return super().check_action(action, parameters) and not (action == "try_again" and self.working)

    def action_try_again(self) -> None:
        self.working = True
        self.start(self._attempt, "operation")

    def action_back(self) -> None:
        if self._prompt.password:  # Without the secret there is nothing left to do here.
            self.finish("Nothing was done.")
        else:
            super().action_back()

    async def _with_typed_secrets(self, ready: replay.Ready) -> replay.Ready:
        if self._was_refused and ready.plan.transport != "stdio":
            ready.plan.withheld_headers = sorted({*ready.plan.withheld_headers, "authorization"})
        if not (wanted := report.wanted_values(ready.plan)):
            return ready
        self.document.show([heading("What will be sent", "key"), *_plan_blocks(ready.plan, asking=True)])
        for each in wanted:
            typed = self._typed[each.option]
            if value := await self._ask_unseen(each.question, typed.pop(each.name, "")):
                typed[each.name] = value
        options = replay.Options(secrets=self._typed["secrets"], headers=self._typed["headers"])
        return await replay.plan(self.record, self._original, options, local=True)

    async def _ask_unseen(self, question: str, last_value: str) -> str:
        answer = asyncio.Queue[str]()
        self._prompt.password = True
        self.ask("Value:", last_value, "", answer.put)
        self.show_notice(question)
        try:
            return await answer.get()
        finally:
            self._prompt.value, self._prompt.password = "", False


def _verdict(outcome: replay.Outcome) -> Block:
    if not outcome.differs:
        return heading("No difference", "good")
    changed = any(each.differs and not report.is_unchecked(each) for each in outcome.calls)
    return heading("The replay differs" if changed else "The replay could not be compared", "bad")


def _plan_blocks(plan: replay.Plan, asking: bool = False) -> list[Block]:
    """Without advice about the command's options for what this screen asks for."""
    return _blocks(report.plan_lines(replace(plan, withheld_headers=[], missing=[] if asking else plan.missing)))


def _blocks(lines: Iterable[tuple[str, str | None]]) -> list[Block]:
    return [Block(words, _TONES.get(colour, "plain")) for words, colour in lines]
