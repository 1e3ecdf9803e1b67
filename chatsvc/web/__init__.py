"""HTTP: routes, protocols and pages. Each is a thin translation of the layers below."""
