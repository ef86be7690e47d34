"""From records to findings: pure rules, one to a file."""
