"""The modal-bemps command: arguments, prompts and printing."""
