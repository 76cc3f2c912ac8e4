"""Any input gives each of our parsers a result or its own error. docs/fuzzing.md says how to run this."""
