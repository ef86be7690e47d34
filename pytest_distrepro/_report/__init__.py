"""Turns findings into what people read: text, JSON, an HTML page, and a trace for Perfetto."""
