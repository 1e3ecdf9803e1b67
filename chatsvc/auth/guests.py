"""Anonymous users, and the handing over of their sessions when they sign in."""

import ipaddress
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

from chatsvc.auth.tokens import Tokens
from chatsvc.domain import Caller
from chatsvc.errors import Forbidden, InvalidRequest, RateLimited, Unauthorized
from chatsvc.settings.schema import GuestSettings
from chatsvc.storage.allowances import Allowance
from chatsvc.storage.stores import Stores

PREFIX = "guest-"


@dataclass(frozen=True)
class GuestToken:
    token: str
    user: str
    expires_at: datetime


@dataclass(frozen=True)
class Guests:
    settings: GuestSettings
    tokens: Tokens
    stores: Stores

    def admit(self, address: str, current_token: str | None) -> GuestToken:
        """A token for a new guest, or a fresh one for the guest whom `current_token` names."""
        self._require_enabled()
        if not current_token:
            self._count_arrival(address)
            return self._token_for(PREFIX + secrets.token_hex(12))
        if not _is_guest(caller := self.tokens.verify(current_token)):
            raise Forbidden("Only a guest's token can be renewed.")
        return self._token_for(caller.user)

    def claim(self, caller: Caller, guest_token: str) -> int:
        """Returns how many sessions became the caller's."""
        self._require_enabled()
        if _is_guest(caller):
            raise Forbidden("A guest cannot claim sessions; sign in first.")
        try:
            guest = self.tokens.verify(guest_token)
        except Unauthorized as error:
            raise InvalidRequest(f"guest_token: {error.message}") from None
        if not _is_guest(guest):
            raise InvalidRequest("guest_token: it is not a guest's token.")
        return self.stores.sessions.transfer(guest.user, caller.user)

    def _require_enabled(self) -> None:
        if not self.settings.enabled:
            raise Forbidden("Guests are switched off; the setting is guests.enabled.")

    def _count_arrival(self, address: str) -> None:
        if limit := self.settings.per_address_per_hour:
            now, holder = self.stores.clock(), f"guests {_network(address)}"
            allowance = Allowance(holder, limit, now, now + timedelta(hours=1), RateLimited, "new guests an hour")
            with self.stores.database.write() as connection:
                allowance.draw(connection, 1)

    def _token_for(self, user: str) -> GuestToken:
        lasting = timedelta(hours=self.settings.token_hours)
        return GuestToken(self.tokens.issue(user, lasting=lasting, guest=True), user, self.stores.clock() + lasting)


def _is_guest(caller: Caller) -> bool:
    return caller.claims.get("guest") is True and caller.user.startswith(PREFIX)


def _network(address: str) -> str:
    """One IPv6 subscriber has a whole /64."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return "unknown"
    if isinstance(parsed, ipaddress.IPv6Address):
        return str(parsed.ipv4_mapped or ipaddress.ip_network((parsed, 64), strict=False))
    return str(parsed)
