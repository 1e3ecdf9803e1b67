"""Takes stored turns again under other settings, and reports what changes."""
