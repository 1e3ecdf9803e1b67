"""Anonymous users, and the transfer of their sessions when they sign in."""

import ipaddress
from dataclasses import dataclass
from datetime import datetime, timedelta

from chatsvc.auth.tokens import Tokens
from chatsvc.domain.callers import Caller, new_guest_name
from chatsvc.domain.errors import Forbidden, InvalidRequest, Unauthorized
from chatsvc.settings.schema import GuestSettings
from chatsvc.storage.stores import Stores


@dataclass(frozen=True)
class GuestToken:
    """A guest's JWT, with the user name that it holds."""

    token: str
    user: str
    expires_at: datetime


@dataclass(frozen=True)
class Guests:
    """Issues tokens to guests. Both methods raise Forbidden if guests are switched off."""

    settings: GuestSettings
    tokens: Tokens
    stores: Stores

    def issue_token(self, address: str, current_token: str | None) -> GuestToken:
        """Issue a token for a new guest, or a fresh one for the guest whom `current_token` names."""
        self._require_enabled()
        if not current_token:
            self.stores.quotas.count_new_guest(_network(address))
            return self._token_for(new_guest_name())
        if not (caller := self.tokens.verify(current_token)).is_guest:
            raise Forbidden("Only a guest's token can be renewed.")
        return self._token_for(caller.user)

    def transfer_sessions(self, caller: Caller, guest_token: str) -> int:
        """Give a guest's sessions to the signed-in caller, and return how many there were."""
        self._require_enabled()
        if caller.is_guest:
            raise Forbidden("A guest cannot claim sessions; sign in first.")
        try:
            guest = self.tokens.verify(guest_token)
        except Unauthorized as error:
            raise InvalidRequest(f"guest_token: {error.message}") from None
        if not guest.is_guest:
            raise InvalidRequest("guest_token: it is not a guest's token.")
        moved = self.stores.sessions.transfer(guest.user, caller.user)
        self.stores.ledger.move(guest.user, caller.user)
        return moved

    def _require_enabled(self) -> None:
        if not self.settings.enabled:
            raise Forbidden("Guests are switched off; the setting is guests.enabled.")

    def _token_for(self, user: str) -> GuestToken:
        lifetime = timedelta(hours=self.settings.token_hours)
        return GuestToken(self.tokens.issue(user, lifetime=lifetime, guest=True), user, self.stores.clock() + lifetime)


def _network(address: str) -> str:
    """The network that an address is counted under. For IPv6 it is the /64, all of which one subscriber may use."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return "unknown"
    if isinstance(parsed, ipaddress.IPv6Address):
        return str(parsed.ipv4_mapped or ipaddress.ip_network((parsed, 64), strict=False))
    return str(parsed)
