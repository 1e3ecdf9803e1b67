"""What can be set, and where the values come from."""

from chatsvc.settings.schema import ModelSettings, ProfileSettings, Settings, TemplateSettings
from chatsvc.settings.sources import load_settings

__all__ = ["ModelSettings", "ProfileSettings", "Settings", "TemplateSettings", "load_settings"]
