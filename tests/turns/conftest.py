import pytest


@pytest.fixture
def guarded(lite, shop):
    """The shop, whose `refund` needs the approval of staff."""
    lite.base["tools"]["refund"] = lite.base["tools"]["refund"] | {"approval": "agent"}
    return shop
