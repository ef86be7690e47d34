"""From findings to what people read and keep."""
